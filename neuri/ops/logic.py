"""Comparisons, logical and bitwise operators, Where and Cast."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BOOL, INTEGERS, NUMBERS, DType
from neuri.abstract.intervals import BoundedValue, correctly_rounded
from neuri.abstract.op import Call, Drawn, Lowering, Op, Operand, Rule
from neuri.abstract.tensor import TensorType
from neuri.ops._family import always, broadcasting, define, partner_shape, some_of, unary, within
from neuri.ops._interval_rules import bitwise, hull, ordered
from neuri.ops._lowering import torch_function, torch_operator

# These matter only in a cast to float8, so they are drawn only with their defaults.
_FLOAT8_ONLY: dict[str, tuple[Any, ...]] = {"saturate": (1,), "round_mode": ("up",)}


def _comparison(onnx: str, symbol: str, holds: np.ufunc, fails: np.ufunc, **fields: Any) -> Op:
    """Define a comparison. `fails` negates `holds`, but NaN (undetermined) satisfies neither."""

    def bounds(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
        ref = holds(a.ref, b.ref)
        if a.exact and b.exact:
            return BoundedValue.exactly(BOOL, ref)
        always = holds(a.lo, b.hi) & holds(a.hi, b.lo)
        never = fails(a.lo, b.hi) & fails(a.hi, b.lo)
        return BoundedValue(BOOL, ref, always, ~never)

    torch, tf = torch_operator(symbol), f"{{0}} {symbol} {{1}}"
    return broadcasting(onnx, holds, bounds, NUMBERS, result=BOOL, torch=torch, tf=tf, **fields)


def _connective(onnx: str, function: np.ufunc, bounds: Rule) -> Op:
    name = function.__name__
    torch = Lowering(f"torch.{name}({{0}}, {{1}})", in_place=f"{{0}}.{name}_({{1}})")
    if name.startswith("logical"):
        tf = f"tf.math.{name}({{0}}, {{1}})"
        return broadcasting(onnx, function, bounds, (BOOL,), weight=6, torch=torch, tf=tf)
    tf = f"tf.bitwise.{name}({{0}}, {{1}})"
    return broadcasting(onnx, function, bounds, INTEGERS, since=18, torch=torch, tf=tf)


def _equal(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    ref = a.ref == b.ref
    if a.exact and b.exact:
        return BoundedValue.exactly(BOOL, ref)
    never = (a.hi < b.lo) | (b.hi < a.lo)
    return BoundedValue(BOOL, ref, (a.lo == b.hi) & (a.hi == b.lo), ~never)


def _draw_where(draw: Draw, x: TensorType) -> Drawn:
    def partner(dtype: DType) -> TensorType:
        return TensorType(dtype, partner_shape(draw, x.shape))

    if x.dtype is BOOL and draw.chance(0.85):
        dtype = draw.dtype(ALL)
        return {}, [x, partner(dtype), partner(dtype)]
    branches = [x, partner(x.dtype)] if draw.chance(0.5) else [partner(x.dtype), x]
    return {}, [partner(BOOL), *branches]


def _where(call: Call, condition: BoundedValue, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    if condition.exact:
        return ordered(call, condition, a, b)
    sides, ends = (condition.lo, condition.hi), ((a.lo, b.lo), (a.hi, b.hi))
    lo, hi = hull([np.where(side, *end) for side in sides for end in ends])
    return BoundedValue(a.dtype, np.where(condition.ref, a.ref, b.ref), lo, hi)


def _cast(call: Call, x: Any, like: Any = None) -> Any:
    target = call.outputs[0].dtype
    return x.astype(np.float64 if target.is_float else target.numpy)


def _draw_cast(draw: Draw, x: TensorType) -> Drawn:
    return {"to": draw.pick(draw.dtypes)} | some_of(draw, _FLOAT8_ONLY, 0.03), [x]


def _draw_cast_like(draw: Draw, x: TensorType) -> Drawn:
    like = TensorType(draw.pick(draw.dtypes), partner_shape(draw, x.shape))
    return some_of(draw, _FLOAT8_ONLY, 0.03), [x, like]


def _cast_bounds(call: Call, x: BoundedValue, like: BoundedValue | None = None) -> BoundedValue:
    source, target = x.dtype, call.outputs[0].dtype
    if target is BOOL:
        zero = BoundedValue.exactly(source, np.zeros((), x.ref.dtype))
        same = _equal(call, x, zero)
        if x.exact:
            return BoundedValue.exactly(BOOL, ~same.ref)
        return BoundedValue(BOOL, ~same.ref, ~same.hi, ~same.lo)
    if source.is_integer and target.is_integer:
        # ONNX specifies that the high bits are discarded.
        return bitwise(call, x)
    value = ordered(call, x)
    if not target.is_float:
        # A float outside the integer's range has no defined cast.
        return value.only_where((x.lo >= target.lowest) & (x.hi < target.highest + 1.0))
    if source.is_float and source.eps >= target.eps and source.highest <= target.highest:
        return value
    # The interval holds the unrounded value too, since a compiler may keep it wide.
    return correctly_rounded(target, value.ref, value.lo, value.hi).only_where(x.determined())


def _casting(onnx: str, **fields: Any) -> Op:
    return define(onnx, dtypes=ALL, reference=_cast, bounds=_cast_bounds, empty=always, **fields)


def _predicate(onnx: str, function: Callable[..., Any], **fields: Any) -> Op:
    """Define a predicate that is false for every finite number."""

    def bounds(call: Call, x: BoundedValue) -> BoundedValue:
        return BoundedValue.exactly(BOOL, call.apply(x.ref)).only_where(x.determined())

    return unary(onnx, function, bounds, infer=lambda call: call.x._replace(dtype=BOOL), **fields)


def _is_inf(x: Any, detect_negative: int, detect_positive: int) -> Any:
    return (np.isneginf(x) & bool(detect_negative)) | (np.isposinf(x) & bool(detect_positive))


def _torch_is_inf(call: Call, x: str) -> str:
    side = ("" if call["detect_positive"] else "neg") + ("" if call["detect_negative"] else "pos")
    return f"torch.is{side}inf({x})"


def _draw_shift(draw: Draw, x: TensorType) -> Drawn:
    amounts = x.with_shape(partner_shape(draw, x.shape))
    return {"direction": draw.pick(("LEFT", "RIGHT"))}, [x, amounts]


def _shift_bounds(call: Call, x: BoundedValue, y: BoundedValue) -> BoundedValue:
    """Leave a shift by the type's width or more undetermined, as C++ and opsets below 28 do."""
    value, bits = bitwise(call, x, y), 8 * x.dtype.numpy.itemsize
    return value.only_where((y.lo >= 0) & (y.hi < bits))


OPS = (
    broadcasting(
        "Equal",
        np.equal,
        _equal,
        ALL,
        result=BOOL,
        torch=torch_operator("=="),
        tf="tf.equal({0}, {1})",
    ),
    _comparison("Greater", ">", np.greater, np.less_equal),
    _comparison("Less", "<", np.less, np.greater_equal),
    _comparison("GreaterOrEqual", ">=", np.greater_equal, np.less, since=12),
    _comparison("LessOrEqual", "<=", np.less_equal, np.greater, since=12),
    unary(
        "Not",
        np.logical_not,
        bitwise,
        (BOOL,),
        since=1,
        weight=6,
        torch=torch_function("logical_not"),
        tf="tf.logical_not({0})",
    ),
    _connective("And", np.logical_and, ordered),
    _connective("Or", np.logical_or, ordered),
    _connective("Xor", np.logical_xor, bitwise),
    unary(
        "BitwiseNot",
        np.invert,
        bitwise,
        INTEGERS,
        since=18,
        torch=torch_function("bitwise_not"),
        tf="tf.bitwise.invert({0})",
    ),
    _connective("BitwiseAnd", np.bitwise_and, bitwise),
    _connective("BitwiseOr", np.bitwise_or, bitwise),
    _connective("BitwiseXor", np.bitwise_xor, bitwise),
    broadcasting(
        "Where",
        np.where,
        _where,
        ALL,
        since=9,
        primary_input=1,
        operands=(Operand("condition"), Operand("x"), Operand("y")),
        draw=_draw_where,
        selects=True,
        weight=4,
        torch="torch.where({0}, {1}, {2})",
        tf="tf.where({0}, {1}, {2})",
    ),
    _casting(
        "Cast",
        attrs={"to": None} | dict.fromkeys(_FLOAT8_ONLY),
        draw=_draw_cast,
        selects=True,
        infer=lambda call: TensorType(call["to"], call.x.shape),
        traits=lambda call: [f"{call['to']} result"],
        weight=5,
        torch=Lowering("{0}.to(torch.{to})", view=None),
        tf="tf.cast({0}, tf.{to})",
    ),
    _casting(
        "CastLike",
        since=15,
        operands=(Operand("x"), Operand("like")),
        attrs=dict.fromkeys(_FLOAT8_ONLY),
        draw=_draw_cast_like,
        infer=lambda call: TensorType(call.inputs[1].dtype, call.x.shape),
        any_shapes=True,
        weight=1,
        torch=Lowering("{0}.type_as({1})", view=None),
        tf="tf.cast({0}, {1}.dtype)",
    ),
    _predicate("IsNaN", np.isnan, since=9, torch="torch.isnan({0})", tf="tf.math.is_nan({0})"),
    _predicate(
        "IsInf",
        _is_inf,
        since=10,
        choices={"detect_negative": (1, 0), "detect_positive": (1, 0)},
        torch=Lowering(
            _torch_is_inf, lambda call: [call["detect_negative"] or call["detect_positive"]]
        ),
        tf=Lowering(
            "tf.math.is_inf({0})", lambda call: [call["detect_negative"], call["detect_positive"]]
        ),
    ),
    broadcasting(
        "BitShift",
        np.left_shift,
        _shift_bounds,
        INTEGERS,
        since=11,
        operands=(Operand("x"), Operand("y", within(0, 7), traps=True)),
        attrs={"direction": None},
        draw=_draw_shift,
        reference=lambda call, x, y: x << y if call["direction"] == "LEFT" else x >> y,
        traits=lambda call: [f"direction={call['direction']}"],
        torch=lambda call, x, y: f"{x} {'<<' if call['direction'] == 'LEFT' else '>>'} {y}",
        tf=lambda call, x, y: f"tf.bitwise.{call['direction'].lower()}_shift({x}, {y})",
    ),
)
