"""Drawing a Graph with Graphviz."""

import re

import graphviz

from neuri.abstract.body import Body
from neuri.abstract.graph import Graph, Node, Scalar
from neuri.formats.onnx.writer import declared_shape
from neuri.ops import get_op
from neuri.ops.opaque import Observed
from neuri.ops.recorded import CALL

FORMATS = ("png", "svg")
INSTALL_HINT = (
    "Graphviz's `dot` program is missing, so graph.dot was written in place of a picture. "
    "Install it with `apt install graphviz` or `brew install graphviz`."
)


def _label(*lines: str) -> str:
    """Join lines, escaping the backslashes and HTML entities that Graphviz interprets."""
    escaped = (line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
    return graphviz.nohtml("\\n".join(escaped))


def node_lines(node: Node) -> list[str]:
    def show(value: object) -> str:
        if isinstance(value, Body):
            return ", ".join(get_op(statement.op).kind for statement in value.statements)
        if isinstance(value, Observed):
            return "opaque"
        if isinstance(value, Scalar):
            return show(value.value)
        if isinstance(value, float):
            return f"{value:.4g}"
        return str(list(value) if isinstance(value, tuple) else value)

    if CALL in node.attrs:
        return [re.sub(r"\b_(\d+)\b", r"#\1", str(node.attrs[CALL]))]
    return [get_op(node.op).kind, *[f"{key}={show(value)}" for key, value in node.attrs.items()]]


def leaf_lines(graph: Graph, name: str) -> list[str]:
    shape = declared_shape(graph, name) if name in graph.inputs else graph.types[name].shape
    lines = [f"{name}: {graph.types[name]}"]
    if shape != graph.types[name].shape:
        lines.append(f"declared as [{', '.join(map(str, shape))}]")
    data = graph.constants.get(name, graph.pinned.get(name))
    if data is not None and 0 < data.size <= (4 if data.dtype.kind == "f" else 10):
        numbers = data.ravel().tolist()
        lines.append(", ".join(f"{n:.3g}" if isinstance(n, float) else str(n) for n in numbers))
    lines += dict.fromkeys(given[name] for given in graph.arguments if name in given)
    return [*lines, str(graph.idioms[name])] if name in graph.idioms else lines


def draw(graph: Graph, file_format: str, marked: Node | None = None) -> tuple[str, bytes]:
    """Return a file's name and content: the picture, or its source if `dot` is not installed."""
    font = {"fontname": "Helvetica", "fontsize": "11"}
    picture = graphviz.Digraph(node_attr=font | {"style": "filled"}, edge_attr=font)
    ids = {name: f"t{index}" for index, name in enumerate((*graph.inputs, *graph.constants))}
    for name, identifier in ids.items():
        lines = leaf_lines(graph, name)
        colour = "#eeeeee" if name in graph.constants else "#d5e8d4"
        picture.node(identifier, _label(*lines), shape="box", fillcolor=colour, color="#999999")
    leaves = set(ids)
    for index, node in enumerate(graph.nodes):
        identifier = f"n{index}"
        picture.node(
            identifier,
            _label(*node_lines(node), *(["first to diverge"] if node is marked else [])),
            shape="box",
            style="filled,rounded",
            fillcolor="#ff9999" if node is marked else "#dae8fc",
        )
        for position, operand in enumerate(node.inputs):
            if operand is not None:
                text = "" if operand in leaves else f" {graph.types[operand]}"
                text = f" #{position}{text}" if len(node.inputs) > 1 else text
                picture.edge(ids[operand], identifier, _label(text))
        ids.update(dict.fromkeys(node.outputs, identifier))
    for index, name in enumerate(graph.outputs):
        picture.node(f"o{index}", _label(f"{name}: {graph.types[name]}"), fillcolor="#ffe6cc")
        picture.edge(ids[name], f"o{index}")
    try:
        return f"graph.{file_format}", picture.pipe(file_format, quiet=True)
    except graphviz.ExecutableNotFound:
        return "graph.dot", picture.source.encode()
