"""Passing bfloat16 in and out of an ONNX model as float32, since NumPy has no such type."""

from dataclasses import replace

from neuri.abstract.dtypes import BF16, F32
from neuri.abstract.graph import Graph, Node


def widened(graph: Graph, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if graph.types[name].dtype is BF16]


def with_float32_ends(graph: Graph) -> Graph:
    """Return the graph with a Cast after each bfloat16 input, and before each such output."""
    inputs, outputs = widened(graph, graph.inputs), widened(graph, graph.outputs)
    if not (inputs or outputs):
        return graph
    inner = {name: f"{name}_bf16" for name in (*inputs, *outputs)}
    renamed = graph.renamed(inner)
    first = [Node("core.Cast", (name,), (inner[name],), {"to": BF16}) for name in inputs]
    last = [Node("core.Cast", (inner[name],), (name,), {"to": F32}) for name in outputs]
    return replace(
        renamed,
        inputs=graph.inputs,
        nodes=(*first, *renamed.nodes, *last),
        outputs=graph.outputs,
        types={**renamed.types, **{name: graph.types[name]._replace(dtype=F32) for name in inner}},
        pinned=renamed.pinned | graph.pinned,
        dynamic={**renamed.dynamic, **graph.dynamic},
    )
