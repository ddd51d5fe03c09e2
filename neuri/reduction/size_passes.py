"""Smaller dimensions for a draft, with z3 keeping them consistent."""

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


def _resized(leaf: Leaf, shape: tuple[int, ...]) -> Leaf:
    data = leaf.data
    for axis, size in enumerate(shape):
        data = data.take(np.arange(size), axis, mode="wrap")
    return leaf.holding(data)


def _sketch(draft: EditableGraph) -> ShapeGraph:
    return ShapeGraph({name: leaf.type for name, leaf in draft.leaves.items()}, draft.steps)


def _following(draft: EditableGraph, sketch: ShapeGraph) -> EditableGraph:
    leaves = {n: _resized(draft.leaves[n], tensor.shape) for n, tensor in sketch.leaves.items()}
    return replace(draft, leaves=leaves, steps=sketch.steps)


class Sizes:
    def __init__(self, format_name: str) -> None:
        settings = Settings(
            dtype_choices=ALL, max_elem_per_tensor=_ANY_SIZE, opsets=OPSETS, formats=(format_name,)
        )
        space = Space(settings)
        self._draw = space.new_draw(0)
        self._kept = Solver(space, self._draw)

    def _solver(self, draft: EditableGraph) -> Solver:
        self._draw.opset = draft.opset
        return self._kept

    def refitted(self, draft: EditableGraph) -> EditableGraph | None:
        """After an edit that changed a shape, the leaves further on may need other sizes."""
        draft = draft.pruned()
        sketch = self._solver(draft).repair(_sketch(draft))
        return sketch and _following(draft, sketch)

    def smaller(self, draft: EditableGraph) -> Iterator[EditableGraph]:
        """All sizes at once, then each alone. Two is as small as keeps most faults visible."""
        sketch, solver = _sketch(draft), self._solver(draft)
        sizes = solver.sizes(sketch)
        wishes: list[tuple[list[int], int | None]] = [
            ([min(size, most) for size in sizes], None) for most in (2, 3, 8)
        ]
        for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
            size = sizes[at]
            # A fault in vector code needs a whole vector, and perhaps a tail.
            lower = {1, 2, 17, 33, 65, size // 2} if size > 2 else {size - 1}
            for wish in sorted(wish for wish in lower if 0 <= wish < size):
                wishes.append(([*sizes[:at], wish, *sizes[at + 1 :]], at))
        for wished, firm in wishes:
            if wished != sizes and (shrunk := solver.shrink(sketch, wished, firm)):
                yield _following(draft, shrunk)
