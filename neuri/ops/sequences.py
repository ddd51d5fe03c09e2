"""Sequences, as exporters write lists of tensors.

A Graph holds only tensors, so each record here takes and gives tensors, and is written as the
nodes that make a sequence and read it.
"""

from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import I64, NUMPY_DTYPES
from neuri.abstract.graph import Node
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import Attrs, Call, Conditions, Drawn, Operand, StaticOperand
from neuri.abstract.smt_term import choose
from neuri.abstract.tensor import Dim, TensorType
from neuri.ops._composing import moved
from neuri.ops._family import (
    define,
    one_axis,
    present,
    ranks_from,
    replaced,
    same_shape,
    some_axis,
    some_of,
)


def _own(call: Call, *names: str) -> Attrs:
    return {name: call[name] for name in names if name in call.attrs}


def _position(name: str, number: int) -> Node:
    return Node("Constant", (), (name,), {"value": np.array(number, np.int64)})


def _part_count(call: Call) -> Dim:
    split = call["split"] or 1
    return len(split) if isinstance(split, tuple) else (call.axis_size + split - 1) // split


def _span(call: Call, position: int) -> tuple[Dim, Dim]:
    """Return the start and the size of a part."""
    if isinstance(split := call["split"] or 1, tuple):
        return sum(split[:position]), split[position]
    start = (position if position >= 0 else position + _part_count(call)) * split
    return start, choose(start + split > call.axis_size, call.axis_size - start, split)


def _draw_split(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_axis(draw, x, 0.8) | some_of(draw, {"keepdims": (0, 0, 1)}, 0.4)
    size = x.shape[attrs.get("axis", 0)]
    first = draw.between(1, size)
    parts = (first, size - first) if first < size else (size,)
    attrs |= some_of(draw, {"split": (first, parts)})
    count = _part_count(Call(OPS[0], attrs, [x], draw.opset))
    attrs["positions"] = tuple([draw.axis(count) for _ in range(draw.between(1, min(count, 3)))])
    return attrs | some_of(draw, {"with_length": (1,)}, 0.2), [x]


def _split_requires(call: Call) -> Conditions:
    yield from one_axis(call)
    if isinstance(split := call["split"], tuple):
        yield sum(split) == call.axis_size
    yield len(call["positions"]) > 0
    for position in call["positions"]:
        yield (-_part_count(call) <= position) & (position < _part_count(call))


def _split_types(call: Call) -> list[TensorType]:
    shape, axis = call.x.shape, call.axis
    shapes = [replaced(shape, axis, _span(call, at)[1]) for at in call["positions"]]
    if call["split"] is None and not call["keepdims"]:
        shapes = [shape[:axis] + shape[axis + 1 :]] * len(shapes)
    return [*map(call.x.with_shape, shapes), *[TensorType(I64, ())] * call["with_length"]]


def _split(call: Call, x: BoundedValue) -> list[BoundedValue]:
    def part(position: int, tensor: TensorType) -> BoundedValue:
        start, size = _span(call, position)
        places = np.arange(start, start + size)
        return moved(lambda data: data.take(places, call.axis).reshape(tensor.shape), x)

    length = BoundedValue.exactly(I64, np.int64(_part_count(call)))
    return [*map(part, call["positions"], call.outputs), *[length] * call["with_length"]]


def _split_nodes(call: Call, node: Node) -> list[Node]:
    sequence = f"{node.outputs[0]}_list"
    nodes = [Node("SplitToSequence", node.inputs, (sequence,), _own(call, "axis", "keepdims"))]
    for result, position in zip(node.outputs, call["positions"], strict=False):
        nodes.append(_position(f"{result}_at", position))
        nodes.append(Node("SequenceAt", (sequence, f"{result}_at"), (result,), {}))
    length = Node("SequenceLength", (sequence,), node.outputs[-1:], {})
    return [*nodes, *[length] * call["with_length"]]


def _draw_concat(draw: Draw, x: TensorType) -> Drawn:
    attrs, count = some_of(draw, {"new_axis": (0, 1, 1)}), draw.between(1, 3)
    axis = attrs["axis"] = draw.axis(x.rank + attrs.get("new_axis", 0))
    attrs |= some_of(draw, {"inserted_at": range(1 - count, count)}, 0.4)
    attrs |= some_of(draw, {"erased": range(-count, count)}, 0.25 * (count > 1))
    shapes = [
        x.shape if attrs.get("new_axis") else replaced(x.shape, axis, draw.dim())
        for _ in range(count - 1)
    ]
    return attrs, [x, *map(x.with_shape, shapes)]


def _listed(call: Call, operands: Any) -> list[Any]:
    """Return the operands that the sequence holds in the end, in its order."""
    items = list(operands)
    if call["inserted_at"] is not None:
        last = items.pop()
        items.insert(call["inserted_at"], last)
    if call["erased"] is not None:
        del items[call["erased"]]
    return items


def _concat_requires(call: Call) -> Conditions:
    count, rank, shape = len(call.inputs), call.x.rank + call["new_axis"], call.x.shape
    yield call["new_axis"] in (0, 1) and -rank <= call["axis"] < rank
    yield abs(call["inserted_at"] or 0) < count
    yield call["erased"] is None or (count > 1 and -count <= call["erased"] < count)
    for other in call.inputs[1:]:
        yield other.rank == call.x.rank
        wanted = shape if call["new_axis"] else replaced(shape, call.axis, other.shape[call.axis])
        yield from same_shape(other.shape, wanted)


def _concat_type(call: Call) -> TensorType:
    listed, shape = _listed(call, call.inputs), call.x.shape
    if not call["new_axis"]:
        size = sum(tensor.shape[call.axis] for tensor in listed)
        return call.x.with_shape(replaced(shape, call.axis, size))
    axis = call["axis"] % (call.x.rank + 1)
    return call.x.with_shape((*shape[:axis], len(listed), *shape[axis:]))


def _concat(call: Call, *values: BoundedValue) -> BoundedValue:
    join: Any = np.stack if call["new_axis"] else np.concatenate
    return moved(lambda *parts: join(parts, call["axis"]), *_listed(call, values))


def _concat_nodes(call: Call, node: Node) -> list[Node]:
    (result,), is_inserted = node.outputs, call["inserted_at"] is not None
    sequence, first = f"{result}_list", node.inputs[: len(node.inputs) - is_inserted]
    nodes = [Node("SequenceConstruct", first, (sequence,), {})]
    if not first:
        nodes = [Node("SequenceEmpty", (), (sequence,), {"dtype": call.x.dtype})]
    edits = ("inserted_at", "SequenceInsert", node.inputs[-1:]), ("erased", "SequenceErase", ())
    for name, onnx, added in edits:
        if call[name] is not None:
            nodes.append(_position(place := f"{result}_{name}", call[name]))
            nodes.append(Node(onnx, (sequence, *added, place), (sequence := f"{place}_list",), {}))
    joined = Node("ConcatFromSequence", (sequence,), (result,), _own(call, "axis", "new_axis"))
    return [*nodes, joined]


_SEQUENCE: dict[str, Any] = {
    "since": 11,
    "dtypes": NUMPY_DTYPES,
    "ranks": ranks_from(1),
    "has_open_size": True,
    "weight": 1,
}

OPS = (
    define(
        "SplitToSequence",
        operands=(Operand("x"), StaticOperand("split")),
        # SequenceAt reads the parts at `positions`, and SequenceLength may give a last result.
        attrs={"axis": 0, "keepdims": 1, "split": None, "positions": (0,), "with_length": 0},
        sizes={"split": 1},
        draw=_draw_split,
        requires=_split_requires,
        infer=_split_types,
        bounds=_split,
        expansion=_split_nodes,
        traits=lambda call: present(
            {"length": call["with_length"], "no split": call["split"] is None}
        ),
        **_SEQUENCE,
    ),
    define(
        "ConcatFromSequence",
        operands=(Operand("x", repeats=True),),
        # SequenceInsert may add the last operand, and SequenceErase may then drop an entry.
        attrs={"axis": None, "new_axis": 0, "inserted_at": None, "erased": None},
        draw=_draw_concat,
        requires=_concat_requires,
        infer=_concat_type,
        bounds=_concat,
        expansion=_concat_nodes,
        traits=lambda call: present(
            {"inserted": call["inserted_at"] is not None, "erased": call["erased"] is not None}
        ),
        **_SEQUENCE,
    ),
)
