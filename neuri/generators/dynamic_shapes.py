"""Leaving a graph's dimensions open, and finding other sizes at which it is valid."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neuri.abstract.binding import bind, static_names
from neuri.abstract.graph import Case, Graph, InvalidGraph
from neuri.abstract.intervals import Undefined
from neuri.abstract.tensor import Arrays, TensorType
from neuri.generators.builder import Generated
from neuri.generators.context import GenContext
from neuri.generators.shape_graph import ShapeGraph, ShapeNode
from neuri.generators.values.arrays import random_array
from neuri.generators.values.model_inputs import domains_of
from neuri.generators.values.quality import CONSTANT, reject_reason
from neuri.ops import get_op
from neuri.oracles.reference import at_sizes_of

_OTHER_SIZES, _TRIES = 2, 5


def _shape_graph(graph: Graph) -> ShapeGraph:
    """Convert a graph, leaving only input dimensions and computed static operands free."""
    steps, known = [], graph.constants | graph.pinned
    for node in graph.nodes:
        call, operands = bind(op := get_op(node.op), node, graph, known)
        params = static_names(op, node, graph.opset).items()
        free = frozenset(param for param, name in params if graph.producer(name))
        ranks = {name: graph.types[name].rank for name in node.outputs}
        steps.append(ShapeNode(op, call.attrs, tuple(operands), ranks, free))
    read = {name for step in steps for name in step.operands}
    leaves = {name: graph.types[name] for name in (*graph.inputs, *graph.constants) if name in read}
    return ShapeGraph(leaves, tuple(steps), frozenset(known))


def _moved_together(shapes: ShapeGraph, old: int, new: int) -> ShapeGraph:
    """Change every free dimension of size `old` to `new`, which is usually valid."""

    def moved(tensor: TensorType) -> TensorType:
        return tensor.with_shape([new if dim == old else dim for dim in tensor.shape])

    return shapes._replace(
        leaves={name: t if name in shapes.fixed else moved(t) for name, t in shapes.leaves.items()}
    )


def _resized(context: GenContext, graph: Graph) -> Iterator[ShapeGraph]:
    shapes, draw = _shape_graph(graph), context.draw
    axes = [
        (n, a) for n, t in shapes.leaves.items() if n not in shapes.fixed for a in range(t.rank)
    ]
    # z3 costs as much as several tests on a quick compiler, so a campaign asks it for only some.
    may_solve = draw.chance(context.space.settings.dynamic_share)
    for _ in range(_TRIES if axes else 0):
        name, axis = draw.pick(axes)
        old = shapes.leaves[name].shape[axis]
        if (new := draw.pick((1, draw.dim(), draw.dim(), old + 1, 2 * old))) == old:
            continue
        moved = _moved_together(shapes, old, new)
        if not isinstance(moved.check(context.space, graph.opset), str):
            yield moved
        elif may_solve and (solved := context.solver.move(shapes, name, axis, new)):
            yield solved
        else:
            # If z3 fails once, the constants usually fix the sizes, so do not ask again.
            may_solve = False


def _filled(context: GenContext, case: Case, shapes: ShapeGraph) -> Generated | None:
    graph, inputs = case.graph, dict(case.inputs)
    types = shapes.check(context.space, graph.opset)
    assert not isinstance(types, str)
    try:
        domains = domains_of(replace(graph, types={**graph.types, **types}))
    except InvalidGraph:
        # A computed static operand is known only once the graph is evaluated.
        domains = domains_of(graph)
    for name in [n for n in inputs if n in shapes.leaves and n not in shapes.fixed]:
        inputs[name] = random_array(types[name], domains.get(name), context.draw, context.rng)
    # The shape check did not see the new values of computed static operands.
    return _evaluated(context, graph, inputs)


def _all_larger(context: GenContext, case: Case) -> Generated | None:
    """Return the test with every dimension of its inputs one larger, as far as that is valid."""
    (graph, inputs), found = case, None
    free = [name for name in inputs if name not in graph.pinned]
    for size in sorted({size for name in free for size in inputs[name].shape}, reverse=True):
        larger = {
            name: np.resize(inputs[name], [dim + (dim == size) for dim in inputs[name].shape])
            for name in free
        }
        if test := _evaluated(context, graph, inputs | larger):
            found, inputs = test, test.case.inputs
    return found


def _evaluated(context: GenContext, graph: Graph, inputs: Arrays) -> Generated | None:
    try:
        resized, values = at_sizes_of(graph, inputs, context.space.max_size)
    except (InvalidGraph, Undefined):
        return None
    same_ranks = all(
        t.rank == graph.types[n].rank and t.size for n, t in resized.graph.types.items()
    )
    is_judged = all(
        reject_reason(values[n]) in (None, CONSTANT) for node in graph.nodes for n in node.outputs
    )
    return Generated(resized, values) if same_ranks and is_judged else None


def with_open_dimensions(
    context: GenContext, generated: Generated, opens_all: bool = False
) -> Generated:
    """Return the test with open dimensions, or unchanged if no size can change.

    Dimensions that change together share a name.
    """
    tests = [generated]
    if opens_all:
        tests += filter(None, [_all_larger(context, generated.case)])
    for shapes in () if opens_all else _resized(context, generated.case.graph):
        tests += filter(None, [_filled(context, generated.case, shapes)])
        if len(tests) > _OTHER_SIZES:
            break
    labels: dict[tuple[int, ...], str] = {}
    dynamic = {}
    for name in generated.case.graph.types:
        axes = list(zip(*[test.case.graph.types[name].shape for test in tests], strict=True))
        if any(len(set(sizes)) > 1 for sizes in axes):
            dynamic[name] = tuple(
                labels.setdefault(sizes, f"N{len(labels)}") if len(set(sizes)) > 1 else None
                for sizes in axes
            )
    first, *others = (
        Generated(Case(replace(case.graph, dynamic=dynamic), case.inputs), values)
        for case, values, *_ in tests
    )
    return first._replace(resized=tuple(others), motifs=generated.motifs)
