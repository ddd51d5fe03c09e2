"""Writing a Graph as Python source that builds its ONNX model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
    printer,
)

from neuri.abstract.graph import Graph
from neuri.formats.onnx.to_text import is_readable, to_text
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.python.literals import literal, quoted
from neuri.ops import CATALOGUE
from neuri.ops.opaque import opaque_types

_CHECK = "onnx.checker.check_model(model, full_check=True)\n"
# Only these names of attributes become code, since a graph may be anyone's.
_ATTRIBUTES = {"value", *[name for op in CATALOGUE.values() for name in op.attrs]}


def _listed(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def _element_type(number: int, module: str = "") -> str:
    return f"{module}TensorProto.{TensorProto.DataType.Name(number)}"


def _tensor(tensor: TensorProto, module: str = "") -> tuple[str, str]:
    """Return an expression for the data, and one for the tensor that has `{}` for the data."""
    data, name = numpy_helper.to_array(tensor), quoted(tensor.name)
    name = name.replace("{", "{{").replace("}", "}}")
    if data.dtype.isbuiltin == 1:
        return literal(data), f"{module}numpy_helper.from_array({{}}, {name})"
    # NumPy has no bfloat16 and no 4-bit integers.
    dtype = _element_type(tensor.data_type, module)
    made = f"{module}helper.make_tensor({name}, {dtype}, {list(tensor.dims)}, {{}})"
    return literal(data.astype(np.float32).ravel()), made


def _value(value: Any) -> str:
    if isinstance(value, TensorProto):
        data, made = _tensor(value)
        return made.format(data)
    if isinstance(value, GraphProto):
        nodes, *rest = map(_listed, _parts(value).values())
        return f'helper.make_graph(\n        {nodes},\n        "body",\n        {", ".join(rest)})'
    if isinstance(value, bytes):
        return quoted(value.decode())
    if isinstance(value, float):
        return str(np.float32(value)) if np.isfinite(value) else f'float("{value}")'
    return _listed(map(_value, value)) if isinstance(value, list) else ascii(value)


def _node(node: NodeProto) -> str:
    given = [each for each in node.attribute if each.name in _ATTRIBUTES]
    words = [quoted(node.op_type), *[_listed(map(quoted, x)) for x in (node.input, node.output)]]
    words += [f"domain={quoted(node.domain)}"] if node.domain else []
    words += [f"{each.name}={_value(helper.get_attribute_value(each))}" for each in given]
    return f"helper.make_node({', '.join(words)})"


def _declared(info: Any) -> str:
    tensor = info.type.tensor_type
    dims = tensor.shape.dim
    shape = [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims]
    dtype = _element_type(tensor.elem_type)
    return f"helper.make_tensor_value_info({quoted(info.name)}, {dtype}, {shape!a})"


def _function(function: FunctionProto) -> str:
    names = [_listed(map(quoted, side)) for side in (function.input, function.output)]
    words = [quoted(function.domain), quoted(function.name), *names]
    return f"helper.make_function({', '.join(words)}, {_listed(map(_node, function.node))}, opsets)"


def _assigned(name: str, items: Iterable[str]) -> str:
    lines = "".join(f"    {item},\n" for item in items)
    return f"{name} = [\n{lines}]\n" if lines else f"{name} = []\n"


def _parts(graph: GraphProto) -> dict[str, Iterable[str]]:
    return {
        "nodes": map(_node, graph.node),
        "graph_inputs": map(_declared, graph.input),
        "graph_outputs": map(_declared, graph.output),
        "constants": map(_value, graph.initializer),
    }


def _parsed(graph: Graph) -> str | None:
    """Return statements that parse the model from its text, if it has an exact one."""
    model, added = to_onnx(graph), ""
    constants = model.graph.initializer
    for tensor in [tensor for tensor in constants if not is_readable(tensor)]:
        data, made = _tensor(tensor, "onnx.")
        added += f"data = {data}\nmodel.graph.initializer.append({made.format('data')})\n"
        constants.remove(tensor)
    text = to_text(model)
    return text and f'model = onnx.parser.parse_model("""\n{text}\n""")\n{added}'


def _printed(model: ModelProto) -> str:
    model.ClearField("producer_name")
    lines = printer.to_text(model).splitlines(keepends=True)
    text = "".join(f"    {quoted(line)}\n" for line in lines)
    return f"model = onnx.parser.parse_model(\n{text})\n"


def _built(model: ModelProto) -> str:
    opsets = [f"helper.make_opsetid({quoted(x.domain)}, {x.version})" for x in model.opset_import]
    added = [f"model.graph.value_info.append({_declared(x)})\n" for x in model.graph.value_info]
    added += [f"model.functions.append({_function(each)})\n" for each in model.functions]
    return (
        "".join(_assigned(name, items) for name, items in _parts(model.graph).items())
        + 'graph = helper.make_graph(nodes, "repro", graph_inputs, graph_outputs, constants)\n'
        + f"opsets = {_listed(opsets)}\n"
        + f"model = helper.make_model(graph, opset_imports=opsets, ir_version={model.ir_version})\n"
        + "".join(added)
    )


def onnx_source(graph: Graph) -> tuple[str, str]:
    """Return the imports, and the statements that set `model`."""
    if parsed := _parsed(graph):
        return "import onnx", parsed + _CHECK
    if opaque_types(graph):
        return "import onnx", _printed(to_onnx(graph)) + _CHECK
    imports = "import onnx\nfrom onnx import TensorProto, helper, numpy_helper"
    return imports, _built(to_onnx(graph)) + _CHECK
