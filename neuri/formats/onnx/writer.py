"""Writing a Graph as an ONNX model, with no exporter in between."""

import json
from functools import cache
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, TensorShapeProto, numpy_helper

from neuri.abstract.dtypes import BF16, DType
from neuri.abstract.graph import Graph, InvalidGraph, Node, Scalar
from neuri.abstract.onnx_schema import ELEMENT_TYPES, ir_version
from neuri.abstract.tensor import Shape
from neuri.formats.onnx.node_reader import STANDARD, restored
from neuri.formats.onnx.subgraphs import with_subgraphs
from neuri.ops import get_op
from neuri.ops.opaque import PREFIX

PRODUCER = "neuri"
# The key of the metadata entry that holds the values of the inputs that decide shapes.
PINNED_KEY = "neuri.pinned"


def _add_attribute(node: Any, name: str, value: Any) -> None:
    add = node.attribute.add
    if isinstance(value, DType):
        add(name=name, type=AttributeProto.INT, i=ELEMENT_TYPES[value])
    elif isinstance(value, Scalar):
        data = numpy_helper.from_array(np.array([value.value], value.dtype.numpy))
        add(name=name, type=AttributeProto.TENSOR, t=data)
    elif isinstance(value, Graph):
        _fill(add(name=name, type=AttributeProto.GRAPH).g, value, f"{node.name}_{name}_")
    elif isinstance(value, str):
        add(name=name, type=AttributeProto.STRING, s=value.encode())
    elif isinstance(value, float):
        add(name=name, type=AttributeProto.FLOAT, f=value)
    elif isinstance(value, tuple) and value and isinstance(value[0], str):
        add(name=name, type=AttributeProto.STRINGS, strings=[text.encode() for text in value])
    elif isinstance(value, tuple) and value and isinstance(value[0], float):
        add(name=name, type=AttributeProto.FLOATS, floats=value)
    elif isinstance(value, tuple):
        add(name=name, type=AttributeProto.INTS, ints=value)
    else:
        add(name=name, type=AttributeProto.INT, i=value)


@cache
def _dimension(size: int | str | None) -> bytes:
    """Serialise a one-dimension shape. Joining such bytes joins the dimensions."""
    field = "dim_param" if isinstance(size, str) else "dim_value"
    named: dict[str, Any] = {} if size is None else {field: size}
    return TensorShapeProto(dim=[TensorShapeProto.Dimension(**named)]).SerializeToString()


def declared_shape(graph: Graph, name: str) -> Shape:
    """Return the shape to declare for an input or an output.

    In a dynamic graph, an input's open dimensions are names, and all of an output's are None.
    """
    shape = graph.types[name].shape
    if not graph.is_dynamic:
        return shape
    if name not in graph.inputs:
        return (None,) * len(shape)
    labels = graph.dynamic.get(name, (None,) * len(shape))
    return tuple(label or size for label, size in zip(labels, shape, strict=True))


def as_observed(node: Node) -> ModelProto:
    """A model with only this opaque node."""
    return restored(node.attrs["observed"].model, node, node.attrs["observed"].captured)


def _fill(body: GraphProto, graph: Graph, prefix: str = "") -> None:
    body.name = prefix.rstrip("_") or "test"
    for infos, names in ((body.input, graph.inputs), (body.output, graph.outputs)):
        for name in names:
            tensor = infos.add(name=name).type.tensor_type
            tensor.elem_type = ELEMENT_TYPES[graph.types[name].dtype]
            tensor.shape.MergeFromString(b"".join(map(_dimension, declared_shape(graph, name))))
    for name, data in graph.constants.items():
        dtype = ELEMENT_TYPES[graph.types[name].dtype]
        body.initializer.add(name=name, dims=data.shape, data_type=dtype, raw_data=data.tobytes())
    for index, node in enumerate(graph.nodes):
        if node.op.startswith(PREFIX):
            body.node.extend(as_observed(node).graph.node)
            continue
        node = with_subgraphs(node, graph)
        added = body.node.add(
            name=f"{prefix}n{index}",
            op_type=get_op(node.op).onnx,
            input=[name or "" for name in node.inputs],
            output=node.outputs,
        )
        for key, value in node.attrs.items():
            _add_attribute(added, key, value)


def to_onnx(graph: Graph) -> ModelProto:
    if graph.is_program:
        raise InvalidGraph("only PyTorch models have recorded calls")
    if any(dtype is BF16 for dtype, _ in graph.types.values()):
        raise InvalidGraph("only PyTorch models have bfloat16")
    # The messages are filled in place: onnx.helper copies each one, which triples the time.
    model = ModelProto(ir_version=ir_version(graph.opset), producer_name=PRODUCER)
    model.opset_import.add(domain="", version=graph.opset)
    _fill(model.graph, graph)
    for shell in [as_observed(node) for node in graph.nodes if node.op.startswith(PREFIX)][:1]:
        others = [item for item in shell.opset_import if item.domain not in STANDARD]
        model.opset_import.extend(others)
        model.functions.extend(shell.functions)
    if pinned := {n: data.tolist() for n, data in graph.pinned.items() if n in graph.inputs}:
        model.metadata_props.add(key=PINNED_KEY, value=json.dumps(pinned))
    return model
