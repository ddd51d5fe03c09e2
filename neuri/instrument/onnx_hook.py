"""Instrumenting ONNX. ONNX Runtime has no hook, so it is given one node at a time."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from neuri.abstract.tensor import Arrays
from neuri.backends.base import BackendSpec, Compiled
from neuri.backends.registry import create
from neuri.formats.onnx.extract import node_model, operands_of
from neuri.formats.onnx.node_reader import constant_of
from neuri.formats.onnx.reader import declared_inputs, load_onnx
from neuri.instrument.core import Context, Tensor, announce, run_with_hooks

_REARRANGING = ("Identity", "Transpose", "Reshape", "Cast", "Squeeze", "Unsqueeze")


class _Call:
    def __init__(self, model: onnx.ModelProto, proto: onnx.NodeProto, tensors: Arrays) -> None:
        self.names = [name for name in proto.input if name]
        self.operands = [tensors[name] for name in self.names]
        # Name operands apart, so that a hook can change one use of a tensor.
        self._proto = onnx.NodeProto()
        self._proto.CopyFrom(proto)
        self._proto.input[:] = [name and f"{name}/{at}" for at, name in enumerate(proto.input)]
        self._own = [name for name in self._proto.input if name]
        self._captured = {n: tensors[n] for n in operands_of(self._proto) if n not in self._own}
        self._model = model
        # Compile before any hook runs, as one may be timing the run.
        self._shapes, self._compiled = self._compile(self.operands)
        self.given = self.operands

    def _feed(self, operands: list[Any]) -> Arrays:
        return dict(zip(self._own, operands, strict=True)) | self._captured

    def _compile(self, operands: list[Any]) -> tuple[list[Any], Compiled | Exception]:
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self._feed(operands).items()
        }
        model = node_model(self._model, self._proto, types, {}).SerializeToString()
        shapes = [x.shape for x in operands]
        try:
            return shapes, create(BackendSpec("onnxruntime")).compile(model, "none", lambda _: None)
        except Exception as error:
            # A tool may yet replace the node.
            return shapes, error

    def to_numpy(self, tensor: Any) -> Any:
        return tensor

    def from_numpy(self, data: Any, like: Any) -> Any:
        if like is None and self.operands and data.dtype.kind == self.operands[0].dtype.kind:
            like = self.operands[0]
        return np.array(data, None if like is None else like.dtype, order="C")

    def run(self, operands: list[Any]) -> list[Any]:
        if [x.shape for x in operands] != self._shapes:
            self._shapes, self._compiled = self._compile(operands)
        if isinstance(self._compiled, Exception):
            raise self._compiled
        self.given = operands
        return self._compiled(self._feed(operands))


def run_nodes(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
    """Return the outputs, and each initialiser that a tool has changed."""
    if missing := declared_inputs(model).keys() - inputs.keys():
        raise ValueError(f"there is no value for the model's input {min(missing)}")
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    stored, changed = set(tensors) - set(inputs), dict[str, Any]()
    weights = set(stored)
    tensors |= {name: np.asarray(data) for name, data in inputs.items()}
    for proto in model.graph.node:
        if (data := constant_of(proto)) is not None:
            tensors[proto.output[0]] = data
            weights.add(proto.output[0])
            continue
        call = _Call(model, proto, tensors)
        pairs = zip(call.names, call.operands, strict=True)
        operands = tuple(Tensor(x.dtype.name, x.shape, name in weights) for name, x in pairs)
        attrs = {item.name: helper.get_attribute_value(item) for item in proto.attribute}
        context = Context(proto.op_type, proto.op_type, "onnx", operands, attrs)
        announce(context)
        results = run_with_hooks(context, call.operands, call)
        tensors.update(zip(filter(None, proto.output), results, strict=True))
        for name, old, new in zip(call.names, call.operands, call.given, strict=True):
            changed |= {name: new} if new is not old and name in stored else {}
        if proto.op_type in _REARRANGING and proto.input[0] in weights:
            weights.update(proto.output)
    return {info.name: tensors[info.name] for info in model.graph.output}, changed


def run_onnx(model: onnx.ModelProto | str | os.PathLike[str], inputs: Mapping[str, Any]) -> Arrays:
    """Run a model or a file under the tools that are applied. Returns the outputs by name."""
    proto = model if isinstance(model, onnx.ModelProto) else load_onnx(Path(model))
    return run_nodes(proto, inputs)[0]
