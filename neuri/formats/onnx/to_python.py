"""Writing a Graph as Python source that builds its ONNX model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper, printer

from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Graph, Node, Scalar
from neuri.abstract.onnx_schema import ELEMENT_TYPES, ir_version
from neuri.formats.onnx.subgraphs import with_subgraphs
from neuri.formats.onnx.to_text import is_readable, to_text
from neuri.formats.onnx.writer import declared_shape, to_onnx
from neuri.formats.python.literals import literal, quoted
from neuri.ops import get_op
from neuri.ops.opaque import opaque_types

_CHECK = "onnx.checker.check_model(model, full_check=True)\n"


def _listed(names: Iterable[str | None]) -> str:
    return f"[{', '.join(quoted(name or '') for name in names)}]"


def _value(value: Any) -> str:
    if isinstance(value, DType):
        return f"TensorProto.{TensorProto.DataType.Name(ELEMENT_TYPES[value])}"
    if isinstance(value, Scalar):
        return f"numpy_helper.from_array({literal(np.array([value.value], value.dtype.numpy))})"
    if isinstance(value, Graph):
        nodes, *rest = (f"[{', '.join(items)}]" for items in _parts(value).values())
        return f'helper.make_graph(\n        {nodes},\n        "body",\n        {", ".join(rest)})'
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float):
        return str(np.float32(value)) if np.isfinite(value) else f'float("{value}")'
    return ascii(list(value) if isinstance(value, tuple) else value)


def _node(node: Node) -> str:
    op = get_op(node.op)
    # Only the op def's own attribute names become code.
    attributes = [f", {name}={_value(node.attrs[name])}" for name in op.attrs if name in node.attrs]
    operands = f"{_listed(node.inputs)}, {_listed(node.outputs)}"
    return f"helper.make_node({quoted(op.onnx)}, {operands}{''.join(attributes)})"


def _assigned(name: str, items: Iterable[str]) -> str:
    lines = "".join(f"    {item},\n" for item in items)
    return f"{name} = [\n{lines}]\n" if lines else f"{name} = []\n"


def _parts(graph: Graph) -> dict[str, Iterable[str]]:
    def declared(name: str) -> str:
        dtype, shape = graph.types[name].dtype, list(declared_shape(graph, name))
        return f"helper.make_tensor_value_info({quoted(name)}, {_value(dtype)}, {shape!a})"

    return {
        "nodes": (_node(with_subgraphs(node, graph)) for node in graph.nodes),
        "graph_inputs": map(declared, graph.inputs),
        "graph_outputs": map(declared, graph.outputs),
        "constants": (
            f"numpy_helper.from_array({literal(data)}, {quoted(name)})"
            for name, data in graph.constants.items()
        ),
    }


def _parsed(graph: Graph) -> str | None:
    """Return statements that parse the model from its text, if it has an exact one."""
    model, added = to_onnx(graph), ""
    constants = model.graph.initializer
    for tensor in [tensor for tensor in constants if not is_readable(tensor)]:
        added += f"data = {literal(numpy_helper.to_array(tensor))}\n"
        made = f"onnx.numpy_helper.from_array(data, {quoted(tensor.name)})"
        added += f"model.graph.initializer.append({made})\n"
        constants.remove(tensor)
    text = to_text(model)
    return text and f'model = onnx.parser.parse_model("""\n{text}\n""")\n{added}'


def _printed(graph: Graph) -> str:
    (model := to_onnx(graph)).ClearField("producer_name")
    lines = printer.to_text(model).splitlines(keepends=True)
    text = "".join(f"    {quoted(line)}\n" for line in lines)
    return f"model = onnx.parser.parse_model(\n{text})\n"


def _built(graph: Graph) -> str:
    version = ir_version(graph.opset)
    return (
        "".join(_assigned(name, items) for name, items in _parts(graph).items())
        + 'graph = helper.make_graph(nodes, "repro", graph_inputs, graph_outputs, constants)\n'
        + f'opsets = [helper.make_opsetid("", {graph.opset})]\n'
        + f"model = helper.make_model(graph, opset_imports=opsets, ir_version={version})\n"
    )


def onnx_source(graph: Graph) -> tuple[str, str]:
    """Return the imports, and the statements that set `model`."""
    if parsed := _parsed(graph):
        return "import onnx", parsed + _CHECK
    if opaque_types(graph):
        return "import onnx", _printed(graph) + _CHECK
    return "import onnx\nfrom onnx import TensorProto, helper, numpy_helper", _built(graph) + _CHECK
