"""Taking an axis out of a draft's tensors, and out of the attributes that count axes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from neuri.abstract.op import Attrs, Op
from neuri.ops import CATALOGUE
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.passes import without_entry

_SPATIAL = ("kernel_shape", "strides", "dilations", "output_padding", "output_shape")
_FOR_EVERY_AXIS = ("repeats", "scales", "sizes", "shape", "starts", "ends", "steps", "roi")


def _dropping(items: tuple[Any, ...], position: int, period: int) -> tuple[Any, ...]:
    return tuple(item for at, item in enumerate(items) if at % period != position)


def _attributes(op: Op, attrs: Attrs, axis: int, rank: int) -> Attrs:
    """A guess from ONNX's naming habits. The result is validated like any other."""

    def shifted(other: int) -> int:
        return other % rank - (other % rank > axis)

    if "axes" in attrs:
        positions = [at for at, other in enumerate(attrs["axes"]) if other % rank == axis]
        attrs = without_entry(attrs, positions[0]) if positions else attrs
        return attrs | {"axes": tuple(map(shifted, attrs["axes"]))}
    changed, is_window = dict(attrs), "kernel_shape" in op.attrs
    for name, value in attrs.items():
        if name == "axis":
            changed[name] = shifted(value)
        elif name == "perm":
            changed[name] = tuple(shifted(other) for other in value if other != axis)
        elif is_window and name in (*_SPATIAL, "pads"):
            changed[name] = _dropping(value, axis - 2, max(rank - 2, 1))
        elif name in (*_FOR_EVERY_AXIS, "pads"):
            changed[name] = _dropping(value, axis, rank)
    return changed


def _for_rank(op: Op, rank: int) -> Op:
    """Conv2d for Conv3d, say."""
    siblings = (other for other in CATALOGUE.values() if other.kind == op.kind)
    return op if rank in op.ranks else next((o for o in siblings if rank in o.ranks), op)


def _without_axis(draft: EditableGraph, axis: int, least_rank: int) -> EditableGraph:
    """In every tensor of at least that rank. The axis counts from the end if it is negative."""
    leaves = {
        name: leaf.holding(leaf.data.take(0, axis))
        for name, leaf in draft.leaves.items()
        if leaf.data.ndim >= least_rank
    }
    steps = []
    for step, call in draft.calls():
        rank = call.x.rank
        if rank >= least_rank:
            attrs = _attributes(step.op, step.attrs, axis % rank, rank)
            step = step._replace(op=_for_rank(step.op, rank - 1), attrs=attrs)
        steps.append(step)
    return replace(draft.with_leaves(leaves), steps=tuple(steps))


def lower_ranks(draft: EditableGraph) -> Iterator[EditableGraph]:
    top = max((leaf.data.ndim for leaf in draft.leaves.values()), default=0)
    for axis in range(-top, 0):
        yield _without_axis(draft, axis, -axis)
        yield _without_axis(draft, axis, top)
    for name, leaf in draft.leaves.items():
        if leaf.data.ndim and len(draft.leaves) > 1:
            yield draft.with_leaves({name: leaf.holding(leaf.data[0])})
