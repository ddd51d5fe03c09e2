"""The things that a reduced failure may need, each with the edit that takes it away."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from neuri.abstract.dtypes import BOOL, F32, I8, I32, U8, DType
from neuri.abstract.graph import DEFAULT_OPSET, ONNX_IDIOMS
from neuri.abstract.op import OF_A_CALL, RESULTS, Call
from neuri.abstract.roles import Role
from neuri.abstract.usage import RUN_TIME
from neuri.generators.shape_graph import ShapeNode
from neuri.ops.replacements import self_inverse
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.passes import counted_from_front, with_dtype, without_operand, without_values


class NeedKind(Enum):
    # An attribute or an operand, which a compiler may ignore.
    ARGUMENT = auto()
    # An operand whose value is not known at compile time.
    RUN_TIME = auto()
    # A dtype or a shape.
    FORM = auto()
    # Another reader of a result. No pass needs one, so it counts even if its edit stops the pass.
    WIRING = auto()
    # Its edit changes what the model computes, so it says something only if the pass still acts.
    DETAIL = auto()


class Need(NamedTuple):
    kind: NeedKind
    # What findings are compared by. It goes into signatures.
    name: str
    # For a title, after "with".
    words: str
    # For a report, after "It passes".
    cure: str = ""
    # The type of the node that has it, if one does.
    operator: str = ""


# With no edit, a need counts because the reducer could not remove it.
Proposals = Iterator[tuple[Need, EditableGraph | None]]
FURTHER_RESULT = Need(NeedKind.FORM, "a further result", "a further result")
NAN = Need(NeedKind.FORM, "NaN", "NaN", "without NaN")
INFINITY = Need(NeedKind.FORM, "infinity", "an infinity", "with finite values")
MORE_OPERANDS = Need(NeedKind.FORM, "several operands", "several operands", "with an operand less")


def argument(name: str, operator: str) -> Need:
    return Need(NeedKind.ARGUMENT, name, f"`{name}`", f"without `{name}`", operator)


def other_than_float32(dtype: DType) -> Need:
    """Name the need of a dtype by its kind, since a fault seldom keeps to one width."""
    names = {"integers": dtype.is_integer, "bool": dtype is BOOL, "complex": dtype.is_complex}
    name = next((name for name, holds in names.items() if holds), "other floats")
    return Need(NeedKind.FORM, name, dtype.value, f"with float32 for {dtype.value}")


def _with_first_result(graph: EditableGraph, index: int) -> EditableGraph:
    """Keep a node's first result alone, and make an output of it in place of what read the rest."""
    step = graph.steps[index]
    first, *others = step.results
    attrs = {name: value for name, value in step.attrs.items() if name != RESULTS}
    gone = set(others)
    for later in graph.steps[index + 1 :]:
        gone.update(() if gone.isdisjoint(later.operands) else later.results)
    graph = graph.with_step(index, attrs=attrs, results={first: step.results[first]})
    return replace(graph, outputs=(*[name for name in graph.outputs if name not in gone], first))


def _with_lower_ranks(graph: EditableGraph, index: int) -> EditableGraph:
    """Drop leading axes from a node's later operands until the graph is valid, if it ever is."""
    later = [name for name in graph.steps[index].operands[1:] if name and name in graph.leaves]
    while not graph.is_valid():
        leaves = {name: graph.leaves[name] for name in later}
        lower = {n: x.holding(x.data[0]) for n, x in leaves.items() if x.data.ndim and x.data.size}
        if not lower:
            break
        graph = graph.with_leaves(lower)
    return graph


def _attributes(graph: EditableGraph, index: int, call: Call) -> Proposals:
    op = call.op
    for name in [name for name in call.attrs if name not in OF_A_CALL]:
        need, attrs = argument(name, op.kind), {k: v for k, v in call.attrs.items() if k != name}
        yield need, (without := graph.with_step(index, attrs=attrs))
        if len(call.outputs) > 1:
            yield need, _with_first_result(without, index)
        # An attribute such as `block_size` sets the shape of other operands.
        if (lower := _with_lower_ranks(without, index)) is not without:
            yield need, lower
        # Where other attributes have an entry for each listed axis, the list cannot just go.
        is_tied = op.role(name) is Role.AXES and op.attr_with(Role.PER_LISTED_AXIS)
        if is_tied and len(call.attrs[name]) < call.x.rank:
            yield need, None
    for attrs in counted_from_front(call):
        words, cure = "a negative axis", "with the axis counted from the front"
        yield Need(NeedKind.FORM, words, words, cure), graph.with_step(index, attrs=attrs)


def _run_time(name: str) -> Need:
    cure = f"with a constant `{name}`"
    return Need(NeedKind.RUN_TIME, RUN_TIME + name, f"a run-time `{name}`", cure)


def _operands(graph: EditableGraph, index: int, step: ShapeNode, call: Call) -> Proposals:
    for at, name in enumerate(step.operands):
        operand, leaf = call.op.operand(at), graph.leaves.get(name or "")
        if at and name and (fewer := without_operand(call, step.operands, at)):
            need = argument(operand.name, call.op.kind)
            schema = call.op.schema(call.opset)
            is_variadic = schema is not None and schema.most > len(call.op.operands)
            yield MORE_OPERANDS if is_variadic else need, graph.with_step(index, operands=fewer)
        if name and leaf and leaf.is_input and operand.usually_constant:
            yield _run_time(operand.name), graph.with_leaves({name: leaf._replace(is_input=False)})


def _broadcasts(graph: EditableGraph, step: ShapeNode, call: Call, by_value: bool) -> Proposals:
    """Give an operand the usual shape, if it adds to another's shape or is stretched to a row."""
    words = f"an operand of {call.op.kind} that broadcasts"
    need = Need(NeedKind.FORM, f"broadcasting in {call.op.kind}", words, f"without {words}")
    for at, name in enumerate(step.operands):
        leaf = graph.leaves.get(name or "")
        others = [each.shape for n, each in enumerate(call.inputs) if each and n != at]
        if not (name and leaf and leaf.data.size and others):
            continue
        if by_value and (leaf.data != leaf.data.flat[0]).any():
            continue
        value, row = leaf.data.flat[0], others[0][-1:]
        if call.op.elementwise and call.outputs[0].shape not in others and leaf.data.ndim:
            for shape in ((), row):
                yield need, graph.with_leaves({name: leaf.holding(np.full(shape, value))})
        elif at and not call.op.elementwise and leaf.data.size == 1 < np.prod(row):
            yield need, graph.with_leaves({name: leaf.holding(np.full(row, value))})


def _details(graph: EditableGraph, index: int, step: ShapeNode, call: Call) -> Proposals:
    """Swap two operands, or change a constant: a fusion may check neither."""
    if not (call.op.elementwise and len(step.operands) == 2):
        return
    kind, name = call.op.kind, step.operands[1] or ""
    words, cure = f"the operands of {kind} in this order", f"with the operands of {kind} swapped"
    need = Need(NeedKind.DETAIL, f"the operands of {kind}", words, cure)
    yield need, graph.with_step(index, operands=step.operands[::-1])
    if (leaf := graph.leaves.get(name)) and not leaf.is_input:
        held = f"{leaf.data.item():g}" if leaf.data.size == 1 else "several constants"
        for value in (2, 1):
            need = need._replace(words=f"{held} in {kind}", cure=f"with {value} in {kind}")
            shape = leaf.data.shape if leaf.data.size == 1 else ()
            yield need, graph.with_leaves({name: leaf.holding(np.full(shape, value))})


def _dtypes(graph: EditableGraph) -> Proposals:
    """Try float32. Only where that is invalid, the integer types tell one need from another."""
    for dtype in sorted({leaf.dtype for leaf in graph.leaves.values()} - {F32}):
        yield other_than_float32(dtype), (plain := with_dtype(graph, dtype, F32))
        if dtype in (I8, U8, I32) and not plain.is_valid():
            for other in (each for each in (U8, I8) if each is not dtype):
                need = Need(NeedKind.FORM, dtype.value, dtype.value, f"with {other} for {dtype}")
                yield need, with_dtype(graph, dtype, other)


def _wiring(graph: EditableGraph) -> Proposals:
    read = [name for step in graph.steps for name in dict.fromkeys(step.operands)]
    if inner := [name for name in graph.outputs if name in read]:
        words = "an inner result as an output"
        outputs = tuple(name for name in graph.outputs if name not in inner)
        need = Need(NeedKind.WIRING, words, words, f"without {words}")
        yield need, replace(graph, outputs=outputs)
    words = "a second reader of an inner result"
    need = Need(NeedKind.WIRING, "a second reader", words, f"without {words}")
    for index, (step, call) in enumerate(graph.calls()):
        made = [name for each in graph.steps for name in each.results if name in step.operands]
        if not (made and read.count(made[0]) > 1) or step.results.keys() & read:
            continue
        if len(made) > 1 and len(step.results) == 1:
            tensor = call.inputs[step.operands.index(made[-1])]
            plain = {"op": self_inverse(tensor.dtype), "attrs": {}, "operands": (made[-1],)}
            results = dict.fromkeys(step.results, tensor.rank)
            yield need, graph.with_step(index, results=results, **plain)
        elif outputs := tuple(name for name in graph.outputs if name not in step.results):
            yield need, replace(graph, outputs=outputs)


def proposals(graph: EditableGraph, by_value: bool) -> Proposals:
    """Yield each need that the graph may have. Its edit may be invalid, and it may have several.

    If the failure shows `by_value`, an edit of a shape must keep the values, or it might just miss.
    """
    for index, (step, call) in enumerate(graph.calls()):
        yield from _attributes(graph, index, call)
        yield from _operands(graph, index, step, call)
        yield from _broadcasts(graph, step, call, by_value)
        yield from _details(graph, index, step, call)
    for key in sorted(graph.run_time):
        yield _run_time(key[1]), replace(graph, run_time=graph.run_time - {key})
    for key in graph.wired:
        yield _run_time(key[1]), None
    yield from _dtypes(graph)
    yield from _wiring(graph)
    for idiom in [each for each in ONNX_IDIOMS if each in graph.idioms.values()]:
        others = {name: each for name, each in graph.idioms.items() if each is not idiom}
        need = Need(NeedKind.FORM, idiom.value, idiom.value, f"without {idiom}")
        yield need, replace(graph, idioms=others)
    for need, is_odd in ((NAN, np.isnan), (INFINITY, np.isinf)):
        if ordinary := without_values(graph, is_odd):
            yield need, graph.with_leaves(ordinary)
    leaves = graph.leaves.items()
    if scalars := {n: x.holding([x.data]) for n, x in leaves if x.is_input and not x.data.ndim}:
        yield Need(NeedKind.FORM, "rank 0", "rank 0", "at rank 1"), graph.with_leaves(scalars)
    if graph.opset != DEFAULT_OPSET:
        need = Need(NeedKind.FORM, "its opset", f"opset {graph.opset}", f"at opset {DEFAULT_OPSET}")
        yield need, replace(graph, opset=DEFAULT_OPSET)
