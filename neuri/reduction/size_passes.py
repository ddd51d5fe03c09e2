"""The pass that shrinks dimensions, with z3 keeping them consistent."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neuri.abstract.dtypes import ALL
from neuri.abstract.onnx_schema import OPSETS
from neuri.generators.settings import Settings
from neuri.generators.shape_graph import ShapeGraph
from neuri.generators.solver import Solver
from neuri.generators.space import Space
from neuri.reduction.editable_graph import EditableGraph, Leaf

_ANY_SIZE = 1 << 31
# A failure that needs more nodes is one of a whole layer, where z3 is slow and seldom helps.
_MOST_NODES = 24


def _resized(leaf: Leaf, shape: tuple[int, ...]) -> Leaf:
    data = leaf.data
    for axis, size in enumerate(shape):
        data = data.take(np.arange(size), axis, mode="wrap")
    return leaf.holding(data)


def _shape_graph(graph: EditableGraph) -> ShapeGraph:
    return ShapeGraph({name: leaf.type for name, leaf in graph.leaves.items()}, graph.steps)


def _with_shapes(graph: EditableGraph, shapes: ShapeGraph) -> EditableGraph:
    leaves = {n: _resized(graph.leaves[n], tensor.shape) for n, tensor in shapes.leaves.items()}
    return replace(graph, leaves=leaves, steps=shapes.steps)


class Sizes:
    def __init__(self, format_name: str) -> None:
        settings = Settings(
            dtype_choices=ALL, max_elem_per_tensor=_ANY_SIZE, opsets=OPSETS, formats=(format_name,)
        )
        space = Space(settings)
        self._draw = space.new_draw(0)
        self._shared_solver = Solver(space, self._draw)

    def _solver(self, graph: EditableGraph) -> Solver:
        self._draw.opset = graph.opset
        return self._shared_solver

    def refitted(self, graph: EditableGraph) -> EditableGraph | None:
        """Resize the leaves so that the graph is valid again after an edit changed a shape."""
        graph = graph.pruned()
        if len(graph.steps) > _MOST_NODES:
            return None
        shapes = self._solver(graph).repair(_shape_graph(graph))
        return shapes and _with_shapes(graph, shapes)

    def smaller(self, graph: EditableGraph) -> Iterator[EditableGraph]:
        """Shrink all sizes at once, then each alone. Most faults still show at 2, but no lower."""
        shapes, solver = _shape_graph(graph), self._solver(graph)
        sizes = solver.sizes(shapes)
        targets: list[tuple[list[int], int | None]] = [
            ([min(size, most) for size in sizes], None) for most in (2, 3, 8)
        ]
        singly = range(len(sizes) if len(graph.steps) <= _MOST_NODES else 0)
        for at in sorted(singly, key=lambda at: -sizes[at]):
            size = sizes[at]
            # A fault in vector code needs a whole vector, and perhaps a tail.
            lower = {1, 2, 17, 33, 65, size // 2} if size > 2 else {size - 1}
            for target in sorted(target for target in lower if 0 <= target < size):
                targets.append(([*sizes[:at], target, *sizes[at + 1 :]], at))
        for wanted, firm in targets:
            if wanted != sizes and (shrunk := solver.shrink(shapes, wanted, firm)):
                yield _with_shapes(graph, shrunk)
