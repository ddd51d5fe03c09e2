"""Models that hold one node of another ONNX model."""

from collections.abc import Mapping

import onnx
from onnx import helper

from neuri.formats.onnx.node_reader import captured


def operands_of(proto: onnx.NodeProto) -> list[str]:
    """Return a node's distinct inputs, including what its subgraphs capture."""
    return list(dict.fromkeys(filter(None, (*proto.input, *captured(proto)))))


def node_model(
    model: onnx.ModelProto,
    proto: onnx.NodeProto,
    types: Mapping[str, onnx.TypeProto],
    constants: Mapping[str, onnx.TensorProto],
) -> onnx.ModelProto:
    """Build a model with only this node.

    An operand that is not in `constants` becomes an input. A result may have no type.
    """
    names, untyped = operands_of(proto), onnx.TypeProto()
    graph = helper.make_graph(
        [proto],
        "node",
        [helper.make_value_info(name, types[name]) for name in names if name not in constants],
        [helper.make_value_info(name, types.get(name, untyped)) for name in proto.output if name],
        [constants[name] for name in names if name in constants],
    )
    return onnx.ModelProto(
        # Before version 4, each constant had to be an input too.
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )
