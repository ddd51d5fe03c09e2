"""Writing an ONNX model in ONNX's text syntax, more briefly than `onnx.printer` does."""

import re
import textwrap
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
    parser,
)

_WIDTH = 100
_INDENT = "    "
_NO_BREAK = "\N{NO-BREAK SPACE}"
_MOST_WRITTEN_OUT = 24
# The text goes between triple quotes, and a name must not be able to end them.
_HARMLESS = re.compile(r'(?!.*""")[\n -\[\]-~]*', re.S)


def is_readable(tensor: TensorProto) -> bool:
    """Whether the syntax has plain numbers for a constant. It gives float16 as bit patterns."""
    data = numpy_helper.to_array(tensor)
    if not 0 < data.size <= _MOST_WRITTEN_OUT or data.dtype == np.float16:
        return False
    if data.dtype.kind != "f":
        return data.dtype.kind in "biu"
    return bool(
        (np.isfinite(data) & ((data == 0) | (abs(data) >= np.finfo(data.dtype).tiny))).all()
    )


def _type(element: int, sizes: Iterable[object]) -> str:
    shape = ",".join(map(str, sizes))
    return TensorProto.DataType.Name(element).lower() + (f"[{shape}]" if shape else "")


def _declared(infos: Iterable[Any]) -> list[str]:
    def one(name: str, tensor: Any) -> str:
        dims = tensor.shape.dim
        sizes = [d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in dims]
        return f"{_type(tensor.elem_type, sizes)} {name}"

    return [one(info.name, info.type.tensor_type) for info in infos]


def _tensor(tensor: TensorProto) -> str:
    data = numpy_helper.to_array(tensor)
    numbers = ", ".join(map(str, (data.astype(int) if data.dtype == bool else data).flat))
    name = f" {tensor.name} =" if tensor.name else ""
    text = f"{_type(tensor.data_type, tensor.dims)}{name} {{{numbers}}}"
    return text.replace(" ", _NO_BREAK) if len(text) < _WIDTH - 20 else text


def _value(value: Any) -> str:
    if isinstance(value, GraphProto):
        return _graph(value, "body")
    if isinstance(value, TensorProto):
        return _tensor(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, bytes):
        return f'"{value.decode(errors="replace")}"'
    return str(np.float32(value) if isinstance(value, float) else value)


def _node(node: NodeProto) -> str:
    pairs = [f"{each.name}={_value(helper.get_attribute_value(each))}" for each in node.attribute]
    attributes = f"<{', '.join(pairs)}>" if pairs else ""
    kind = ".".join(filter(None, (node.domain, node.op_type)))
    return f"{', '.join(node.output)} = {kind}{attributes}({', '.join(node.input)})"


def _wrapped(text: str) -> str:
    """Break each long line at its spaces."""
    lines = []
    for line in text.split("\n"):
        indent = line[: len(line) - len(line.lstrip())] + _INDENT
        lines += textwrap.wrap(
            line, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    return "\n".join(lines).replace(_NO_BREAK, " ")


def _signature(name: str, inputs: Iterable[str], outputs: Iterable[str]) -> str:
    return f"{name} ({', '.join(inputs)}) => ({', '.join(outputs)})"


def _block(nodes: Iterable[NodeProto]) -> str:
    lines = "".join(f"{_node(node)}\n" for node in nodes)
    return f"{{\n{textwrap.indent(lines, _INDENT)}}}"


def _graph(graph: GraphProto, name: str) -> str:
    head = _signature(name, _declared(graph.input), _declared(graph.output))
    if inner := [*map(_tensor, graph.initializer), *_declared(graph.value_info)]:
        listed = f"<{', '.join(inner)}>"
        head += (" " if len(f"{head} {listed} {{") <= _WIDTH else "\n") + listed
    return f"{head} {_block(graph.node)}"


def _opsets(holder: ModelProto | FunctionProto) -> str:
    pairs = [f'"{each.domain}": {each.version}' for each in holder.opset_import]
    return f"opset_import: [{', '.join(pairs)}]"


def _function(function: FunctionProto) -> str:
    head = _signature(function.name, function.input, function.output)
    return f'<domain: "{function.domain}", {_opsets(function)}>\n{head} {_block(function.node)}'


def _normalise(graph: GraphProto) -> None:
    """Remove what two writings of one graph may differ in: labels, and how data is stored."""
    tensors = list(graph.initializer)
    graph.ClearField("name")
    for node in graph.node:
        node.ClearField("name")
        node.domain = node.domain
        for attribute in node.attribute:
            tensors += [attribute.t] if attribute.HasField("t") else []
            if attribute.HasField("g"):
                _normalise(attribute.g)
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))


def _content(model: ModelProto) -> tuple[object, ...]:
    graphs = [GraphProto(), *[GraphProto(node=function.node) for function in model.functions]]
    graphs[0].CopyFrom(model.graph)
    for graph in graphs:
        _normalise(graph)
    return [graph.SerializeToString() for graph in graphs], _opsets(model)


def to_text(model: ModelProto) -> str | None:
    """Return the model's text, or None unless that reads back exactly and needs no escapes."""
    # A function of a user's model may have attributes, which are not written here.
    if any(function.attribute or function.attribute_proto for function in model.functions):
        return None
    head = f"<ir_version: {model.ir_version}, {_opsets(model)}>"
    try:
        parts = [head, _graph(model.graph, "repro"), *map(_function, model.functions)]
        text = _wrapped("\n".join(parts))
        is_exact = _HARMLESS.fullmatch(text) and _content(parser.parse_model(text)) == _content(
            model
        )
    except (parser.ParseError, ValueError, TypeError, IndexError, RuntimeError):
        return None
    return text if is_exact else None
