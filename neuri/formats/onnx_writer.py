"""Writing a Graph as an ONNX model, with no exporter in between."""

import json
from functools import cache
from typing import Any

from onnx import AttributeProto, ModelProto, TensorShapeProto, helper

from neuri.abstract.dtypes import BF16, DType
from neuri.abstract.graph import Graph, InvalidGraph
from neuri.ops import record

PRODUCER = "neuri"
# The key of the metadata entry that holds the values of the inputs that decide shapes.
PINNED_KEY = "neuri.pinned"
ELEMENT_TYPES = {
    dtype: helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType if dtype is not BF16
}
IR_VERSION = 10


def _add_attribute(node: Any, name: str, value: Any) -> None:
    add = node.attribute.add
    if isinstance(value, DType):
        add(name=name, type=AttributeProto.INT, i=ELEMENT_TYPES[value])
    elif isinstance(value, str):
        add(name=name, type=AttributeProto.STRING, s=value.encode())
    elif isinstance(value, float):
        add(name=name, type=AttributeProto.FLOAT, f=value)
    elif isinstance(value, tuple):
        add(name=name, type=AttributeProto.INTS, ints=value)
    else:
        add(name=name, type=AttributeProto.INT, i=value)


@cache
def _dimension(size: int) -> bytes:
    """Shapes that are joined as bytes have their dimensions joined."""
    return TensorShapeProto(dim=[TensorShapeProto.Dimension(dim_value=size)]).SerializeToString()


def to_onnx(graph: Graph) -> ModelProto:
    if any(dtype is BF16 for dtype, _ in graph.types.values()):
        raise InvalidGraph("only PyTorch models have bfloat16")
    # The messages are filled in place: onnx.helper copies each one, which triples the time.
    model = ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER)
    model.opset_import.add(domain="", version=graph.opset)
    body = model.graph
    body.name = "test"
    for infos, names in ((body.input, graph.inputs), (body.output, graph.outputs)):
        for name in names:
            dtype, shape = graph.types[name]
            tensor = infos.add(name=name).type.tensor_type
            tensor.elem_type = ELEMENT_TYPES[dtype]
            tensor.shape.MergeFromString(b"".join(map(_dimension, shape)))
    for name, data in graph.constants.items():
        element_type = ELEMENT_TYPES[graph.types[name].dtype]
        body.initializer.add(
            name=name, dims=data.shape, data_type=element_type, raw_data=data.tobytes()
        )
    for index, node in enumerate(graph.nodes):
        added = body.node.add(
            name=f"n{index}",
            op_type=record(node.op).onnx,
            input=[name or "" for name in node.inputs],
            output=node.outputs,
        )
        for key, value in node.attrs.items():
            _add_attribute(added, key, value)
    if graph.pinned:
        pinned = {name: data.tolist() for name, data in graph.pinned.items()}
        model.metadata_props.add(key=PINNED_KEY, value=json.dumps(pinned))
    return model
