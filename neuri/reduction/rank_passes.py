"""The pass that removes an axis from tensors and their nodes' attributes."""

from dataclasses import replace

from neuri.abstract.op import Attrs, Op
from neuri.abstract.roles import Role
from neuri.ops import CATALOGUE
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.passes import Edits, without_entries, without_listed_axis


def _attributes(op: Op, attrs: Attrs, axis: int, rank: int) -> Attrs:
    """Return the attributes for an operand that has lost `axis`. They may be invalid."""

    def shifted(other: int) -> int:
        return other % rank - (other % rank > axis)

    if (axes := op.attr_with(Role.AXES)) in attrs:
        positions = [at for at, other in enumerate(attrs[axes]) if other % rank == axis]
        attrs = without_listed_axis(op, attrs, positions[0]) if positions else attrs
        return attrs | {axes: tuple(map(shifted, attrs[axes]))}
    changed = dict(attrs)
    for name, value in attrs.items():
        match op.role(name):
            case Role.AXIS:
                changed[name] = shifted(value)
            case Role.PERMUTATION:
                changed[name] = tuple(shifted(other) for other in value if other != axis)
            case Role.PER_SPATIAL_AXIS:
                changed[name] = without_entries(value, axis - 2, max(rank - 2, 1))
            case Role.PER_AXIS | Role.PER_LISTED_AXIS | Role.SHAPE:
                changed[name] = without_entries(value, axis, rank)
    return changed


def _for_rank(op: Op, rank: int) -> Op:
    """Return the record of the same type that takes this rank, such as Conv2d for Conv3d."""
    siblings = (other for other in CATALOGUE.values() if other.kind == op.kind)
    return op if rank in op.ranks else next((o for o in siblings if rank in o.ranks), op)


def _without_axis(graph: EditableGraph, axis: int, least_rank: int) -> EditableGraph:
    """Remove `axis`, which may be negative, from every tensor of at least `least_rank`."""
    leaves = {
        name: leaf.holding(leaf.data.take(0, axis))
        for name, leaf in graph.leaves.items()
        if leaf.data.ndim >= least_rank
    }
    steps = []
    for step, call in graph.calls():
        rank = call.x.rank
        if rank >= least_rank:
            attrs = _attributes(step.op, step.attrs, axis % rank, rank)
            step = step._replace(op=_for_rank(step.op, rank - 1), attrs=attrs)
        steps.append(step)
    return replace(graph.with_leaves(leaves), steps=tuple(steps))


def lower_ranks(graph: EditableGraph) -> Edits:
    top = max((leaf.data.ndim for leaf in graph.leaves.values()), default=0)
    for axis in range(-top, 0):
        yield _without_axis(graph, axis, -axis)
        yield _without_axis(graph, axis, top)
    for name, leaf in graph.leaves.items():
        if leaf.data.ndim and len(graph.leaves) > 1:
            yield graph.with_leaves({name: leaf.holding(leaf.data[0])})
