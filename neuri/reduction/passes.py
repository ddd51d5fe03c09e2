"""Reduction passes. Each yields graphs that are one edit simpler, and may be invalid."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from neuri.abstract.dtypes import BOOL, F32, DType
from neuri.abstract.graph import DEFAULT_OPSET
from neuri.abstract.op import Attrs, Call, Op
from neuri.abstract.roles import Role
from neuri.abstract.tensor import Array, TensorType
from neuri.formats.base import Format
from neuri.generators.shape_graph import ShapeNode
from neuri.ops.replacements import binary, idempotent, reshape, self_inverse, to_channels_first
from neuri.oracles.base import Values
from neuri.reduction.editable_graph import EditableGraph, Leaf

Edits = Iterator[EditableGraph]
Operands = tuple[str | None, ...]


def rewired(graph: EditableGraph, old: str, new: str) -> EditableGraph:
    def renamed(names: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(new if name == old else name for name in names)

    steps = tuple(step._replace(operands=renamed(step.operands)) for step in graph.steps)
    outputs = tuple(name for name in renamed(graph.outputs) if name not in graph.leaves)
    return replace(graph, steps=steps, outputs=outputs)


def fewer_outputs(graph: EditableGraph) -> Edits:
    for dropped in graph.outputs if len(graph.outputs) > 1 else ():
        yield replace(graph, outputs=tuple(name for name in graph.outputs if name != dropped))


def bypasses(graph: EditableGraph) -> Edits:
    """Bypass a node: its consumers read one of its operands instead."""
    types = {name: leaf.type for name, leaf in graph.leaves.items()}
    for step, call in graph.calls() if len(graph.steps) > 1 else ():
        types.update(zip(step.results, call.outputs, strict=True))
        for result in step.results:
            for name in dict.fromkeys(filter(None, step.operands)):
                # Bypassing to a leaf would only repeat turning the node into an input.
                if name not in graph.leaves and types[name].dtype is types[result].dtype:
                    yield rewired(graph, result, name)


def folds(graph: EditableGraph, values: Values) -> Edits:
    """Replace a node whose operands are all constants by its value."""
    for index, step in enumerate(graph.steps):
        leaves = [graph.leaves.get(name) for name in step.operands if name]
        is_inner = step.results.keys().isdisjoint(graph.outputs)
        is_inner &= step.results.keys().isdisjoint(graph.wired.values())
        if is_inner and all(leaf and not leaf.is_input for leaf in leaves):
            folded = {n: Leaf(values[n].dtype, values[n].stored(), False) for n in step.results}
            steps = (*graph.steps[:index], *graph.steps[index + 1 :])
            yield replace(graph.with_leaves(folded), steps=steps)


def lone_readers(graph: EditableGraph, values: Values) -> Edits:
    """Keep one node, and a plain reader of a constant that it shares: it may overwrite that."""
    read = [name for step in graph.steps for name in dict.fromkeys(step.operands)]
    for step in graph.steps if len(graph.steps) > 1 else ():
        operands = list(filter(None, step.operands))
        computed = [name for name in operands if name not in graph.leaves]
        inputs = {name: Leaf(values[name].dtype, values[name].stored(), True) for name in computed}
        for name in operands:
            if (leaf := graph.leaves.get(name)) and not leaf.is_input and read.count(name) > 1:
                results = {f"{name} read": leaf.data.ndim}
                reader = ShapeNode(self_inverse(leaf.dtype), {}, (name,), results)
                if all(other is step or other.op is reader.op for other in graph.steps):
                    continue
                for steps, kept in product([(step, reader), (reader, step)], step.results):
                    yield replace(graph.with_leaves(inputs), steps=steps, outputs=(kept, *results))


def to_transposes(graph: EditableGraph, values: Values, form: Format) -> Edits:
    """Replace a node by the transpose that its format ends it with, which may be the fault."""
    for index, (step, call) in enumerate(graph.calls()):
        result, *others = step.results
        if form.ends_in_transpose(call) and not others:
            rank, source = step.results[result], f"{result} channels last"
            data = np.moveaxis(values[result].stored(), 1, -1).copy()
            changed = graph.with_leaves({source: Leaf(values[result].dtype, data, True)})
            op, attrs, _ = to_channels_first(rank)
            yield changed.with_step(index, op=op, attrs=attrs, operands=(source,))


def replacements(graph: EditableGraph, index: int, values: Values) -> Edits:
    """Replace this node's operator by a simple one, or by another if it is that one already."""
    step, others = graph.steps[index], (*graph.steps[:index], *graph.steps[index + 1 :])
    read = {name for other in others for name in other.operands}
    used = [name for name in step.results if name in read or name in graph.outputs]
    if step.op.is_source or len(used) != 1 or used[0] in graph.wired.values():
        return
    computed = [name for name in step.operands if name and name not in graph.leaves]
    shared = [name for name in step.operands if name and name in graph.leaves and name in read]
    result, inverted = used[0], f"{used[0]} undone"
    for source in [*(computed[:1] or [inverted]), *shared[:1]]:
        value = values[result if source is inverted else source]
        op, changed = self_inverse(value.dtype), graph
        if step.op is op:
            yield graph.with_step(index, op=idempotent(value.dtype), operands=step.operands * 2)
            return
        if source is inverted:
            call = Call(op, {}, [TensorType(value.dtype, value.ref.shape)], graph.opset)
            data = call.apply(value.stored())
            changed = graph.with_leaves({source: Leaf(value.dtype, np.asarray(data), True)})
        results = {result: value.ref.ndim}
        yield changed.with_step(index, op=op, attrs={}, operands=(source,), results=results)
    if computed:
        yield from _similar_operators(graph, index, result, computed[0], shared, values)


def _similar_operators(
    graph: EditableGraph, index: int, result: str, source: str, shared: list[str], values: Values
) -> Edits:
    """Try a binary operator or a Reshape: a fault may need any two-input or data-moving node."""
    step, ref = graph.steps[index], values[source].ref
    if shared and values[source].dtype is not BOOL:
        op = binary(step.op)
        results = {result: max(ref.ndim, graph.leaves[shared[0]].data.ndim)}
        yield graph.with_step(index, op=op, attrs={}, operands=(source, shared[0]), results=results)
    if step.op.reshape_like:
        op, attrs, rank = reshape(step.op, ref.shape)
        yield graph.with_step(index, op=op, attrs=attrs, operands=(source,), results={result: rank})


def without_entries(items: tuple[Any, ...], position: int, period: int) -> tuple[Any, ...]:
    """Drop the entry at `position` from each run of `period` entries."""
    return tuple(item for at, item in enumerate(items) if at % period != position)


def without_listed_axis(op: Op, attrs: Attrs, position: int) -> Attrs:
    """Drop one entry of the list of axes, and the entries that other attributes have for it."""
    count = len(attrs[op.attr_with(Role.AXES)])
    return attrs | {
        name: without_entries(value, position, count)
        for name, value in attrs.items()
        if op.role(name) in (Role.AXES, Role.PER_LISTED_AXIS)
    }


def counted_from_front(call: Call) -> Iterator[Attrs]:
    """Yield the attributes with a negative axis, or a list of axes that has one, made positive."""
    attrs, (axis, axes) = call.attrs, map(call.op.attr_with, (Role.AXIS, Role.AXES))
    rank = max(call.x.rank, call.outputs[0].rank) if axes in attrs else call.x.rank
    if (attrs.get(axis) or 0) < 0:
        yield attrs | {axis: attrs[axis] + rank}
    if min(attrs.get(axes) or (0,)) < 0:
        yield attrs | {axes: tuple(each % rank for each in attrs[axes])}


def _plainer_attributes(call: Call) -> Iterator[Attrs]:
    """Omit an attribute, drop a listed axis, count axes from the front, or write a shape out."""
    op, attrs, result = call.op, call.attrs, call.outputs[0]
    axes, shape = map(op.attr_with, (Role.AXES, Role.SHAPE))
    for name in attrs:
        yield {key: value for key, value in attrs.items() if key != name}
    for position in range(len(attrs[axes]) if len(attrs.get(axes, ())) > 1 else 0):
        yield without_listed_axis(op, attrs, position)
    yield from counted_from_front(call)
    if min(attrs.get(shape) or (1,)) < 1 and result.size:
        yield attrs | {shape: result.shape}


def without_operand(call: Call, operands: Operands, at: int) -> Operands | None:
    """Return the operands with one dropped from a list, or omitted. None if it can be neither."""
    fewer = (*operands[:at], *operands[at + 1 :])
    if call.op.operand(at) is call.op.operand(at + 1) or len(operands) > len(call.op.operands):
        return fewer
    return (*fewer[:at], None, *fewer[at:]) if at and operands[at] else None


def _is_nonfinite(data: Array) -> Array:
    return ~np.isfinite(data)


def without_values(graph: EditableGraph, is_odd: Callable[[Array], Array]) -> dict[str, Leaf]:
    """Return the leaves that hold such infinities or NaN, with small numbers in their place."""
    return {
        name: leaf.holding(np.where(odd, np.nan_to_num(leaf.data, True, 1, 9, -9), leaf.data))
        for name, leaf in graph.leaves.items()
        if (odd := is_odd(leaf.data)).any()
    }


def fewer_conditions(graph: EditableGraph) -> Edits:
    """Remove dynamic shapes, computed StaticOperands, non-finite values or empty tensors."""
    if graph.dynamic:
        yield replace(graph, dynamic={})
    for key in graph.wired:
        yield replace(graph, wired={k: name for k, name in graph.wired.items() if k != key})
    odd = [without_values(graph, is_odd) for is_odd in (_is_nonfinite, np.isnan, np.isinf)]
    filled = {
        name: leaf.holding(np.ones([dim or 2 for dim in leaf.data.shape]))
        for name, leaf in graph.leaves.items()
        if not leaf.data.size
    }
    yield from map(graph.with_leaves, filter(None, (*odd, filled)))


def usual_opset(graph: EditableGraph) -> Edits:
    if graph.opset != DEFAULT_OPSET and not any(step.op.is_opaque for step in graph.steps):
        yield replace(graph, opset=DEFAULT_OPSET)


def fewer_idioms(graph: EditableGraph) -> Edits:
    if graph.idioms:
        yield replace(graph, idioms={})
    for name in graph.idioms:
        yield replace(graph, idioms={n: idiom for n, idiom in graph.idioms.items() if n != name})


def plainer_nodes(graph: EditableGraph) -> Edits:
    """Simplify an attribute, drop an operand, or make a usually constant input a constant."""
    yield from fewer_idioms(graph)
    for key in sorted(graph.run_time):
        yield replace(graph, run_time=graph.run_time - {key})
    for index, (step, call) in enumerate(graph.calls()):
        for attrs in _plainer_attributes(call):
            yield graph.with_step(index, attrs=attrs)
        operands = step.operands
        for at in reversed(range(len(operands) if len(operands) > 1 else 0)):
            if (fewer := without_operand(call, operands, at)) is not None:
                yield graph.with_step(index, operands=fewer)
        for at, operand in enumerate(operands):
            leaf = graph.leaves.get(operand or "")
            if operand and leaf and leaf.is_input and call.op.operand(at).usually_constant:
                yield graph.with_leaves({operand: leaf._replace(is_input=False)})


def with_dtype(graph: EditableGraph, old: DType, new: DType) -> EditableGraph:
    leaves = {name: leaf for name, leaf in graph.leaves.items() if leaf.dtype is old}
    return graph.with_leaves({n: x._replace(dtype=new).holding(x.data) for n, x in leaves.items()})


def commoner_dtypes(graph: EditableGraph) -> Edits:
    for dtype in sorted({leaf.dtype for leaf in graph.leaves.values()} - {F32}):
        yield with_dtype(graph, dtype, F32)


def _plain_values(leaf: Leaf) -> Iterator[Leaf]:
    """Yield the leaf with simpler values, the simplest first."""
    data = leaf.data
    # Such a constant may be part of what a pass looks for, and another would meet another bug.
    if data.size == 1 and not leaf.is_input and data.item() in (0, 0.5, 1, 2, 3):
        return
    counting = np.arange(data.size).reshape(data.shape)
    yield leaf.holding(counting % 2 == 0 if leaf.dtype is BOOL else counting % 9 + 1)
    if leaf.dtype.is_float:
        for step in (1, 4, 64):
            yield leaf.holding(np.rint(data.astype(np.float64) * step) / step + 0.0)


def plainer_values(graph: EditableGraph) -> Edits:
    plainer: dict[str, list[Leaf]] = {}
    for name, given in graph.leaves.items():
        with np.errstate(over="ignore"):
            leaves = list(_plain_values(given))
        same = [np.array_equal(leaf.data, given.data, True) for leaf in leaves]
        plainer[name] = leaves[: [*same, True].index(True)]
    for rank in range(max(map(len, plainer.values()), default=0)):
        together = {name: leaves[rank] for name, leaves in plainer.items() if leaves[rank:]}
        yield graph.with_leaves(together)
        for name in together if len(together) > 1 else ():
            yield graph.with_leaves({name: together[name]})
