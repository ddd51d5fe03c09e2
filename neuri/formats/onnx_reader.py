"""Reading ONNX files, and turning a model that the catalogue can express into a Graph."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from neuri.abstract.binding import bind
from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Graph, InvalidGraph, Node
from neuri.abstract.op import Op
from neuri.abstract.tensor import Arrays, TensorType
from neuri.errors import UsageError
from neuri.formats.onnx_writer import ELEMENT_TYPES, PINNED_KEY
from neuri.ops import CATALOGUE

_DTYPES: dict[int, DType] = {number: dtype for dtype, number in ELEMENT_TYPES.items()}


def load_onnx(path: Path) -> onnx.ModelProto:
    """Read a model that passes ONNX's checker, since an invalid one proves nothing."""
    try:
        text = path.suffix.lower() in (".onnxtxt", ".onnxtext")
        model = onnx.parser.parse_model(path.read_text("utf-8-sig")) if text else onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise UsageError(f"{path} is not a valid ONNX model: {str(error).strip()}") from error
    return model


def declared_inputs(model: onnx.ModelProto) -> dict[str, tuple[Any, tuple[int | None, ...]]]:
    """Each input's NumPy dtype and shape, with None for a dimension that is left open."""
    constants = {tensor.name for tensor in model.graph.initializer}
    declared = {}
    for info in model.graph.input:
        if info.name not in constants:
            if not info.type.HasField("tensor_type"):
                raise UsageError(f"the model's input {info.name} is not a tensor")
            tensor = info.type.tensor_type
            shape = tuple(
                d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim
            )
            declared[info.name] = helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape
    return declared


def _dtype(number: int) -> DType:
    if number not in _DTYPES:
        raise InvalidGraph(f"{helper.tensor_dtype_to_string(number)} is not in the catalogue")
    return _DTYPES[number]


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(proto)
    if proto.name == "to":
        return _dtype(value)
    if isinstance(value, bytes):
        return value.decode()
    return tuple(value) if isinstance(value, list) else value


def _record(proto: onnx.NodeProto, types: dict[str, TensorType], opset: int) -> Op:
    for op in CATALOGUE.values():
        named = op.onnx == proto.op_type and not proto.domain and op.since <= opset
        if named and types[proto.input[op.lead]].rank in op.ranks:
            return op
    raise InvalidGraph(f"this use of {proto.op_type} is not in the catalogue")


def from_onnx(model: onnx.ModelProto, inputs: Arrays | None = None) -> Graph:
    """`inputs` gives the values of the inputs that decide shapes, where the model does not."""
    body = model.graph
    opset = max((entry.version for entry in model.opset_import if not entry.domain), default=0)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer}
    types = {t.name: TensorType(_dtype(t.data_type), tuple(t.dims)) for t in body.initializer}
    declared = declared_inputs(model)
    for name, (dtype, shape) in declared.items():
        if None in shape:
            raise InvalidGraph(f"input {name} has a dynamic shape")
        types[name] = TensorType(_dtype(helper.np_dtype_to_tensor_dtype(dtype)), shape)
    stored = {entry.key: entry.value for entry in model.metadata_props}
    pinned = {
        name: np.array(value, declared[name][0])
        for name, value in json.loads(stored.get(PINNED_KEY, "{}")).items()
        if name in declared
    }
    known = constants | pinned | (inputs or {})
    outputs = tuple(info.name for info in body.output)
    partial = Graph(tuple(declared), constants, (), outputs, types, opset)
    nodes = []
    for proto in body.node:
        op = _record(proto, types, opset)
        attrs = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
        node = Node(
            op.name, tuple(name or None for name in proto.input), tuple(proto.output), attrs
        )
        call, data = bind(op, node, partial, known)
        call.validate()
        if len(call.outputs) != len(node.outputs):
            raise InvalidGraph(f"{op.name} has no {len(node.outputs)}-output form in the catalogue")
        types.update(zip(node.outputs, call.outputs, strict=True))
        pinned |= {n: known[n] for n in node.inputs if n and n in declared and n not in data}
        nodes.append(node)
    return Graph(tuple(declared), constants, tuple(nodes), outputs, types, opset, pinned)
