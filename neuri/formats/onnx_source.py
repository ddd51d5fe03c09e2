"""Writing a Graph as Python source that builds its ONNX model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto

from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Graph, Node
from neuri.formats.literals import literal, quoted
from neuri.formats.onnx_writer import ELEMENT_TYPES, IR_VERSION
from neuri.ops import record

IMPORTS = "from onnx import TensorProto, checker, helper, numpy_helper"


def _listed(names: Iterable[str | None]) -> str:
    return f"[{', '.join(quoted(name or '') for name in names)}]"


def _value(value: Any) -> str:
    if isinstance(value, DType):
        return f"TensorProto.{TensorProto.DataType.Name(ELEMENT_TYPES[value])}"
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float):
        return str(np.float32(value)) if np.isfinite(value) else f'float("{value}")'
    return ascii(list(value) if isinstance(value, tuple) else value)


def _node(node: Node) -> str:
    op = record(node.op)
    # Only the record's own names become code.
    attributes = [f", {name}={_value(node.attrs[name])}" for name in op.attrs if name in node.attrs]
    operands = f"{_listed(node.inputs)}, {_listed(node.outputs)}"
    return f'helper.make_node("{op.onnx}", {operands}{"".join(attributes)})'


def _assigned(name: str, items: Iterable[str]) -> str:
    lines = "".join(f"    {item},\n" for item in items)
    return f"{name} = [\n{lines}]\n" if lines else f"{name} = []\n"


def onnx_source(graph: Graph) -> str:
    """Statements that set `model`."""

    def declared(name: str) -> str:
        dtype, shape = graph.types[name]
        return f"helper.make_tensor_value_info({quoted(name)}, {_value(dtype)}, {list(shape)})"

    constants = (
        f"numpy_helper.from_array({literal(data)}, {quoted(name)})"
        for name, data in graph.constants.items()
    )
    return (
        _assigned("nodes", map(_node, graph.nodes))
        + _assigned("graph_inputs", map(declared, graph.inputs))
        + _assigned("graph_outputs", map(declared, graph.outputs))
        + _assigned("constants", constants)
        + 'graph = helper.make_graph(nodes, "repro", graph_inputs, graph_outputs, constants)\n'
        + f'opsets = [helper.make_opsetid("", {graph.opset})]\n'
        + f"model = helper.make_model(graph, opset_imports=opsets, ir_version={IR_VERSION})\n"
        + "checker.check_model(model, full_check=True)\n"
    )
