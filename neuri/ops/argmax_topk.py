"""Operators that find the largest or smallest elements along an axis."""

from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS, I64, NUMBERS
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.nonfinite import NonFiniteSupport
from neuri.abstract.op import Call, Conditions, Drawn, Lowering, Op, Operand, StaticOperand
from neuri.abstract.tensor import TensorType
from neuri.ops._family import on_axes, one_axis, present, reduced, replaced, some_axis, some_of
from neuri.ops._nondifferentiable import ties

_FLAG = (0, 1)


def _negated(x: Any) -> Any:
    return -x if x.dtype.kind == "f" else ~x


def _oriented(call: Call, x: Any, largest: bool) -> Any:
    """Turn the search into one for the first largest element."""
    if not largest:
        x = _negated(x)
    return np.flip(x, call["axis"]) if call["select_last_index"] else x


def _arg_extreme(onnx: str, largest: bool) -> Op:
    def position(call: Call, found: Any) -> Any:
        found = call.axis_size - 1 - found if call["select_last_index"] else found
        return found.reshape(call.outputs[0].shape)

    def reference(call: Call, x: Any) -> Any:
        return position(call, _oriented(call, x, largest).argmax(call["axis"], keepdims=True))

    def bounds(call: Call, x: BoundedValue) -> BoundedValue:
        """Accept the index of any element that rounding could make the extreme."""
        ref, axis = call.apply(x.ref), call["axis"]
        if x.exact:
            return BoundedValue.exactly(I64, ref)
        ends = (x.lo, x.hi) if largest else (x.hi, x.lo)
        lo, hi = (_oriented(call, end, largest) for end in ends)
        bar = lo.max(axis, keepdims=True)
        first = (hi >= bar).argmax(axis, keepdims=True)
        above = np.flip(hi > bar, axis)
        last_above = lo.shape[axis] - 1 - above.argmax(axis, keepdims=True)
        last = np.maximum(
            last_above * above.any(axis, keepdims=True), lo.argmax(axis, keepdims=True)
        )
        one, other = position(call, first), position(call, last)
        value = BoundedValue(I64, ref, np.minimum(one, other), np.maximum(one, other))
        return value.only_where(x.determined().all(axis).reshape(ref.shape))

    def first_wins(call: Call) -> Conditions:
        return [not call["select_last_index"]]

    def tf_text(call: Call, x: str) -> str:
        text = f"tf.{onnx.lower()}({x}, {call['axis']})"
        return f"tf.expand_dims({text}, {call['axis']})" if call["keepdims"] else text

    def draw_axis(draw: Draw, x: TensorType) -> Drawn:
        attrs = some_of(draw, {"axis": (draw.axis(x.rank),), "keepdims": _FLAG}, 0.85)
        return attrs | some_of(draw, {"select_last_index": _FLAG}), [x]

    return on_axes(
        onnx,
        reference,
        bounds,
        NUMBERS,
        attrs={"axis": 0, "keepdims": 1, "select_last_index": 0},
        draw=draw_axis,
        requires=one_axis,
        infer=lambda call: TensorType(I64, reduced(call.x.shape, (call.axis,), call["keepdims"])),
        takes=NonFiniteSupport.INFINITE,
        traits=lambda call: ["select_last_index"] if call["select_last_index"] else [],
        torch=Lowering(
            lambda call, x: f"{x}.{onnx.lower()}({call['axis']}, {bool(call['keepdims'])})",
            first_wins,
        ),
        tf=Lowering(tf_text, first_wins),
    )


_ARG_MAX = _arg_extreme("ArgMax", largest=True)


def _hardmax(call: Call, x: BoundedValue) -> BoundedValue:
    axis = call["axis"]
    (found,) = Call(_ARG_MAX, {"axis": axis}, call.inputs, call.opset).evaluate([x])
    ref = call.apply(x.ref)
    if found.exact:
        return BoundedValue.exactly(x.dtype, ref)
    sure = found.lo == found.hi
    return BoundedValue(x.dtype, ref, ref * sure, np.where(sure, ref, 1.0))


def _one_hot_maximum(call: Call, x: Any) -> Any:
    result = np.zeros(x.shape)
    np.put_along_axis(result, x.argmax(call["axis"], keepdims=True), 1.0, call["axis"])
    return result


def _count(call: Call) -> Any:
    """Return K, which is a tensor of one element, and before opset 10 a number."""
    return call["k"][0] if isinstance(call["k"], tuple) else call["k"]


def _draw_top(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"axis": (draw.axis(x.rank),), "largest": _FLAG})
    size = x.shape[attrs.get("axis", -1)]
    count = size if draw.chance(0.2) else draw.between(1, size)
    # ONNX does not define the order of several unsorted results.
    attrs |= some_of(draw, {"sorted": (1,) if count > 1 else _FLAG}, 0.4)
    return attrs | {"k": (count,)}, [x]


def _top_requires(call: Call) -> Conditions:
    yield from one_axis(call)
    yield _count(call) <= call.axis_size
    yield (_count(call) == 1) | bool(call["sorted"])


def _top_types(call: Call) -> list[TensorType]:
    shape = replaced(call.x.shape, call["axis"], _count(call))
    return [call.x.with_shape(shape), TensorType(I64, shape)]


def _order(call: Call, x: Any) -> Any:
    """Return the indices that sort `x`. Of equal elements, the earlier comes first."""
    return np.argsort(_negated(x) if call["largest"] else x, call["axis"], kind="stable")


def _top(call: Call, x: Any) -> list[Any]:
    indices = _order(call, x).take(np.arange(_count(call)), call["axis"])
    return [np.take_along_axis(x, indices, call["axis"]), indices]


def _top_bounds(call: Call, x: BoundedValue) -> list[BoundedValue]:
    (values, indices), axis = call.apply(x.ref), call["axis"]
    if x.exact:
        return [BoundedValue.exactly(x.dtype, values), BoundedValue.exactly(I64, indices)]
    known = x.determined().all(axis, keepdims=True)
    # An index is certain if rounding can move no element across the gap on either side of it.
    ends = (_negated(x.hi), _negated(x.lo)) if call["largest"] else (x.lo, x.hi)
    lo, hi = (np.take_along_axis(end, _order(call, x.ref), axis).swapaxes(axis, 0) for end in ends)
    gaps = np.maximum.accumulate(hi)[:-1] < np.minimum.accumulate(lo[::-1])[::-1][1:]
    edge = np.ones_like(lo[:1], bool)
    gaps = np.concatenate([edge, gaps, edge])
    sure = (gaps[:-1] & gaps[1:])[: _count(call)].swapaxes(0, axis) & known
    last = x.ref.shape[axis] - 1
    return [
        BoundedValue(x.dtype, values, call.apply(x.lo)[0], call.apply(x.hi)[0]).only_where(known),
        BoundedValue(I64, indices, np.where(sure, indices, 0), np.where(sure, indices, last)),
    ]


def _torch_top(call: Call, x: str) -> str:
    axis, count, largest = call["axis"], _count(call), bool(call["largest"])
    # topk does not define the order of equal elements.
    order = f"{x}.argsort(dim={axis}, descending={largest}, stable=True)"
    return f"{x}.topk({count}, {axis}, {largest}).values, {order}.narrow({axis}, 0, {count})"


OPS = (
    _ARG_MAX,
    _arg_extreme("ArgMin", largest=False),
    on_axes(
        "Hardmax",
        _one_hot_maximum,
        _hardmax,
        FLOATS,
        since=13,
        attrs={"axis": -1},
        draw=lambda draw, x: (some_axis(draw, x, 0.8), [x]),
        requires=one_axis,
        weight=1,
        torch="torch.zeros_like({0}).scatter({axis}, {0}.argmax({axis}, True), 1)",
        tf=lambda call, x: (
            f"tf.one_hot(tf.argmax({x}, {call['axis']}), {call.axis_size}, "
            f"axis={call.axis}, dtype=tf.{call.x.dtype})"
        ),
    ),
    on_axes(
        "TopK",
        _top,
        _top_bounds,
        NUMBERS,
        operands=(Operand("x"), StaticOperand("k", since=10)),
        attrs={"k": None, "axis": -1, "largest": 1, "sorted": 1},
        sizes={"k": 1},
        draw=_draw_top,
        requires=_top_requires,
        infer=_top_types,
        takes=NonFiniteSupport.INFINITE,
        nondifferentiable=ties,
        traits=lambda call: present(
            {"smallest": not call["largest"], "unsorted": not call["sorted"]}
        ),
        torch=_torch_top,
        tf=Lowering(
            lambda call, x: f"tf.math.top_k({x}, {_count(call)}, index_type=tf.int64)",
            lambda call: [call["largest"], call.axis == call.x.rank - 1],
        ),
    ),
)
