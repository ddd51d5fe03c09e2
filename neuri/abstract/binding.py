"""Between a Node, where Params are operands, and a Call, where they are attributes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from neuri.abstract.graph import Graph, InvalidGraph, Node
from neuri.abstract.op import Call, Op, Operand, Param
from neuri.abstract.tensor import Array
from neuri.abstract.usage import Usage


def _operands(op: Op, opset: int) -> list[Operand | Param]:
    return [slot for slot in op.operands if isinstance(slot, Operand) or slot.since <= opset]


def bind(op: Op, node: Node, graph: Graph, known: Mapping[str, Array]) -> tuple[Call, list[Any]]:
    """Return the node's Call and its data operands' names. `known` holds the Params' values."""
    if strange := [name for name in node.attrs if name not in op.attrs]:
        raise InvalidGraph(f"{op.name} has no attribute {strange[0]!r}")
    slots = _operands(op, graph.opset)
    attrs = dict(node.attrs)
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
    types = [None if name is None else graph.types[name] for name in names]
    return Call(op, attrs, types, graph.opset), names


def usage_of(op: Op, node: Node, graph: Graph) -> Usage:
    call, _ = bind(op, node, graph, graph.constants | graph.pinned)
    run_time = [
        slot.name
        for slot, name in zip(_operands(op, graph.opset), node.inputs, strict=False)
        if name is not None
        and name not in graph.constants
        and (isinstance(slot, Param) or slot.usually_constant)
    ]
    return Usage.of(call, run_time)


def unbind(
    call: Call,
    names: Sequence[str | None],
    outputs: tuple[str, ...],
    define: Callable[[Param, Any], str],
) -> Node:
    """Return the Call's Node. `define` adds a Param's value to the graph and names it."""
    op = call.op
    if not op.params:
        inputs, attrs = list(names), call.attrs
    else:
        inputs, attrs, data = [], dict(call.attrs), iter(names)
        for slot in _operands(op, call.opset):
            if isinstance(slot, Operand):
                inputs.append(next(data, None))
            else:
                inputs.append(define(slot, attrs.pop(slot.name)) if slot.name in attrs else None)
    while inputs[-1] is None:
        inputs.pop()
    return Node(op.name, tuple(inputs), outputs, attrs)
