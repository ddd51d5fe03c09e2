"""Converting between a Node, where StaticOperands are inputs, and a Call, where they are attrs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from neuri.abstract.graph import Graph, InvalidGraph, Node
from neuri.abstract.op import (
    COUNT,
    OF_A_CALL,
    PARAM_DTYPE,
    RESULTS,
    Call,
    Op,
    Operand,
    StaticOperand,
)
from neuri.abstract.tensor import Array
from neuri.abstract.usage import Usage


def bind(op: Op, node: Node, graph: Graph, known: Mapping[str, Array]) -> tuple[Call, list[Any]]:
    """Return the node's Call and data operand names. `known` holds the StaticOperands' values."""
    if strange := [name for name in node.attrs if name not in op.attrs]:
        raise InvalidGraph(f"{op.name} has no attribute {strange[0]!r}")
    slots = op.slots(graph.opset)
    attrs = dict(node.attrs)
    if len(node.outputs) > 1 and RESULTS in op.attrs:
        attrs[RESULTS] = len(node.outputs)
    names: list[str | None] = []
    for position, name in enumerate(node.inputs):
        slot = slots[min(position, len(slots) - 1)]
        if isinstance(slot, Operand):
            names.append(name)
        elif name is not None:
            if name not in known:
                raise InvalidGraph(f"the {slot.name} of {op.name} is not known before the run")
            value = known[name].tolist()
            attrs[slot.name] = tuple(value) if isinstance(value, list) else value
            if slot.flexible and graph.types[name].dtype is not slot.dtype:
                attrs[PARAM_DTYPE] = graph.types[name].dtype
    types = [None if name is None else graph.types[name] for name in names]
    call = Call(op, attrs, types, graph.opset)
    if op.counted_axis and (result := graph.types.get(node.outputs[0])):
        axis = op.counted_axis(call)
        attrs[COUNT] = result.shape[axis] if -result.rank <= axis < result.rank else 1
    return call, names


def usage_of(op: Op, node: Node, graph: Graph) -> Usage:
    call, _ = bind(op, node, graph, graph.constants | graph.pinned)
    run_time = [
        slot.name
        for slot, name in zip(op.slots(graph.opset), node.inputs, strict=False)
        if name is not None
        and name not in graph.constants
        and (isinstance(slot, StaticOperand) or slot.usually_constant)
    ]
    return Usage.of(call, run_time)


def static_names(op: Op, node: Node, opset: int) -> dict[str, str]:
    """The tensor that holds each of the node's StaticOperands."""
    slots = zip(op.slots(opset), node.inputs, strict=False)
    return {slot.name: name for slot, name in slots if name and isinstance(slot, StaticOperand)}


def unbind(
    call: Call,
    names: Sequence[str | None],
    outputs: tuple[str, ...],
    define: Callable[[StaticOperand, Any], str],
) -> Node:
    """Return the Call's Node. `define` adds a StaticOperand's value to the graph and names it."""
    op = call.op
    inputs, attrs = list(names), call.attrs
    if op.params or RESULTS in attrs or COUNT in attrs:
        inputs, data = [], iter(names)
        dtype = attrs.get(PARAM_DTYPE)
        attrs = {name: value for name, value in attrs.items() if name not in OF_A_CALL}
        for slot in op.slots(call.opset):
            if isinstance(slot, Operand):
                inputs.append(next(data, None))
            elif slot.name in attrs:
                typed = slot._replace(dtype=dtype) if dtype and slot.flexible else slot
                inputs.append(define(typed, attrs.pop(slot.name)))
            else:
                inputs.append(None)
        inputs += data
    while inputs and inputs[-1] is None:
        inputs.pop()
    return Node(op.name, tuple(inputs), outputs, attrs)
