"""Edits that do what a pass does. If the result fails without the pass, that only exposed it."""

from dataclasses import replace

from neuri.abstract.dtypes import F16, F32
from neuri.generators.shape_graph import ShapeNode
from neuri.ops import get_op
from neuri.oracles.base import Values
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.passes import Edits, folds, rewired


def _shared_constants(graph: EditableGraph) -> Edits:
    first: dict[object, str] = {}
    shared = graph
    for name, leaf in graph.leaves.items():
        if not leaf.is_input:
            shared = rewired(shared, name, first.setdefault((leaf.type, leaf.data.tobytes()), name))
    if shared.steps != graph.steps:
        yield shared


def _widened_tails(graph: EditableGraph) -> Edits:
    """Cast a float16 result to float32, and compute the rest of the graph in that."""
    for count, (step, call) in enumerate(graph.calls(), 1):
        if call.outputs[0].dtype is F16 and count < len(graph.steps):
            (result, rank), *_ = step.results.items()
            wide, head = f"{result} widened", graph.steps[:count]
            cast = ShapeNode(get_op("core.Cast"), {"to": F32}, (result,), {wide: rank})
            read = {name for each in head for name in each.operands}
            leaves = {
                name: leaf._replace(dtype=F32).holding(leaf.data)
                for name, leaf in graph.leaves.items()
                if leaf.dtype is F16 and name not in read
            }
            tail = rewired(graph, result, wide).steps[count:]
            yield replace(graph.with_leaves(leaves), steps=(*head, cast, *tail))


def imitations(graph: EditableGraph, values: Values) -> Edits:
    """Share equal constants, fold constants, or widen float16."""
    yield from _shared_constants(graph)
    yield from folds(graph, values)
    yield from _widened_tails(graph)
