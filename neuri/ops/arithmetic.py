"""Elementwise arithmetic on two or more operands."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from neuri.abstract.algebra import Algebra, fixed, sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import F32, F64, FLOATS, I32, I64, NUMBERS, WIDE_NUMBERS
from neuri.abstract.intervals import BoundedValue, Undefined, correctly_rounded, rounded
from neuri.abstract.op import Call, Conditions, Domain, Drawn, Lowering, Op, Operand, Rule
from neuri.abstract.tensor import TensorType
from neuri.ops._family import broadcastable, broadcasting, draw_operands, partner_shape, within
from neuri.ops._interval_rules import bitwise, by_kind, corners, hull, ordered, summing
from neuri.ops._lowering import folded, torch_operator
from neuri.ops._nondifferentiable import crossings
from neuri.ops.unary import LIBRARY_ULPS

_FLOORED_FLOATS_SINCE = 28
# Compilers turn a whole power up to this into products.
_MOST_FACTORS = 8


def _add(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    ref = lo = hi = a.ref + b.ref
    if not (a.exact and b.exact):
        lo, hi = a.lo + b.lo, a.hi + b.hi
    return correctly_rounded(a.dtype, ref, lo, hi)


def _subtract(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    ref = lo = hi = a.ref - b.ref
    if not (a.exact and b.exact):
        lo, hi = a.lo - b.hi, a.hi - b.lo
    return correctly_rounded(a.dtype, ref, lo, hi)


def _multiply(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    return correctly_rounded(a.dtype, *corners(call, a, b))


def _off_zero(value: BoundedValue) -> Any:
    return (value.lo > 0) | (value.hi < 0)


def _divide(a: Any, b: Any) -> Any:
    # Integer division truncates towards zero.
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _quotient(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    # Never exact: multiplying by the reciprocal is a legal rewrite.
    value = rounded(a.dtype, *corners(call, a, b), ulps=2)
    return value.only_where(_off_zero(b))


def _integer_division(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    if not _off_zero(b).all():
        raise Undefined("an integer division by zero")
    if a.dtype.lowest < 0 and ((a.lo == a.dtype.lowest) & (b.lo <= -1) & (b.hi >= -1)).any():
        raise Undefined("an integer division that overflows")
    return bitwise(call, a, b)


def _draw_mod(draw: Draw, x: TensorType) -> Drawn:
    _, operands = draw_operands(draw, x)
    must_truncate = x.dtype.is_float and draw.opset < _FLOORED_FLOATS_SINCE
    return ({"fmod": 1} if must_truncate or draw.chance(0.4) else {}), operands


def _mod_requires(call: Call) -> Conditions:
    yield call["fmod"] == 1 or not call.x.dtype.is_float or call.opset >= _FLOORED_FLOATS_SINCE
    yield from broadcastable(*[tensor.shape for tensor in call.inputs])


def _remainder(call: Call, a: BoundedValue, b: BoundedValue) -> BoundedValue:
    """Bound a - q * b, which jumps wherever the quotient may be a whole number."""
    ref, whole_part = call.apply(a.ref, b.ref), np.trunc if call["fmod"] else np.floor
    low, high = hull([top / bottom for top in (a.lo, a.hi) for bottom in (b.lo, b.hi)])
    quotient = rounded(a.dtype, low, low, high, ulps=2)
    whole = whole_part(quotient.lo)
    steady = (whole == whole_part(quotient.hi)) & _off_zero(b)
    if a.exact and b.exact:
        steady |= ref == 0
    slack = a.radius() + np.abs(whole) * b.radius() + a.magnitude() * a.dtype.eps
    slack = slack if call["fmod"] else slack + b.magnitude() * a.dtype.eps
    return rounded(a.dtype, ref, ref, ref, 1, slack).only_where(steady)


def _draw_pow(draw: Draw, x: TensorType) -> Drawn:
    if draw.chance(0.15):
        return draw_operands(draw, x)
    is_mixed = x.dtype.is_float and draw.opset >= 12 and draw.chance(0.15)
    others = [dtype for dtype in WIDE_NUMBERS if dtype in draw.dtypes]
    dtype = draw.pick(others) if is_mixed and others else x.dtype
    return {}, [x, TensorType(dtype, partner_shape(draw, x.shape))]


def _pow_requires(call: Call) -> Conditions:
    base, exponent = call.inputs
    # ONNX does not say how a fractional power becomes an integer.
    yield base.dtype.is_float or not exponent.dtype.is_float
    yield from broadcastable(base.shape, exponent.shape)


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent.astype(np.float64))
    return np.power(base, np.maximum(exponent, 0)).astype(base.dtype)


def _float_power(call: Call, base: BoundedValue, exponent: BoundedValue) -> BoundedValue:
    ref, lo, hi = corners(call, base, exponent)
    whole = (exponent.lo == exponent.hi) & (exponent.ref == np.rint(exponent.ref))
    at_zero = (base.lo <= 0) & (base.hi >= 0)
    if not base.exact:
        lo = np.where(at_zero & (exponent.hi > 0), np.minimum(lo, 0.0), lo)
    known = ((base.lo >= 0) | whole) & ~(at_zero & (exponent.lo < 0))
    known &= base.determined() & exponent.determined()
    # exp(y * log(x)) rounds its exponent, and repeated multiplication rounds y times.
    ulps = LIBRARY_ULPS + np.abs(np.log(np.abs(ref) + (ref == 0))) + np.abs(exponent.ref)
    return rounded(base.dtype, ref, lo, hi, ulps).only_where(known)


def _integer_power(call: Call, base: BoundedValue, exponent: BoundedValue) -> BoundedValue:
    if (exponent.lo < 0).any():
        raise Undefined("a negative power of an integer")
    size = np.power(np.abs(base.ref.astype(np.float64)), exponent.ref)
    return bitwise(call, base, exponent).only_where(size < base.dtype.highest)


def _power_algebra(call: Call, base: BoundedValue, exponent: BoundedValue) -> Algebra | None:
    count = exponent.ref
    if not (exponent.exact and np.isin(count, range(_MOST_FACTORS + 1)).all()):
        return None
    return Algebra(
        int(count.max(initial=1)), multiplies=True, absolute=lambda call, x, y: _power(x, count)
    )


def _operand_count(call: Call) -> int:
    return len(call.inputs)


def _by_kind_text(floats: str, integers: str) -> Callable[..., str]:
    return lambda call, *names: (floats if call.x.dtype.is_float else integers).format(*names)


def _tf_sum(call: Call, *names: str) -> str:
    alike = all(tensor == call.x for tensor in call.inputs)
    return f"tf.add_n([{', '.join(names)}])" if alike else " + ".join(names)


def _mean_text(call: Call, *names: str) -> str:
    return f"({' + '.join(names)}) / {len(names)}"


def _variadic(onnx: str, *arguments: Any, **fields: Any) -> Op:
    return broadcasting(
        onnx,
        *arguments,
        since=8,
        draw=lambda draw, x: draw_operands(draw, x, draw.pick((1, 2, 2, 2, 2, 3, 3, 4))),
        traits=lambda call: [f"{len(call.inputs)} operands"],
        **fields,
    )


def _extremum(onnx: str, function: np.ufunc) -> Op:
    torch = folded(f"torch.{function.__name__}({{}}, {{}})", "{}.clone()")
    tf = folded(f"tf.{function.__name__}({{}}, {{}})", "tf.identity({})")
    return _variadic(
        onnx,
        lambda *arrays: reduce(function, arrays),
        ordered,
        NUMBERS,
        selects=True,
        nondifferentiable=crossings,
        torch=torch,
        tf=tf,
    )


def _infix(onnx: str, symbol: str, function: np.ufunc, floats: Rule, **fields: Any) -> Op:
    torch, tf = torch_operator(symbol, f"{onnx.lower()}_"), f"{{0}} {symbol} {{1}}"
    return broadcasting(onnx, function, by_kind(floats), NUMBERS, torch=torch, tf=tf, **fields)


_TWO_TERMS = fixed(1, adds=True, absolute=lambda call, a, b: a + b)
_DIVISION = (Operand("a"), Operand("b", within(-math.inf, math.inf, nonzero=True), traps=True))

OPS = (
    _infix("Add", "+", np.add, _add, algebra=_TWO_TERMS, weight=7),
    _infix("Sub", "-", np.subtract, _subtract, algebra=_TWO_TERMS, weight=4),
    _infix("Mul", "*", np.multiply, _multiply, algebra=fixed(1, multiplies=True), weight=7),
    broadcasting(
        "Div",
        _divide,
        by_kind(_quotient, _integer_division),
        NUMBERS,
        operands=_DIVISION,
        algebra=fixed(2, multiplies=True, divisors=(1,)),
        weight=5,
        torch=Lowering(
            _by_kind_text("{0} / {1}", "torch.div({0}, {1}, rounding_mode='trunc')"),
            in_place=_by_kind_text("{0}.div_({1})", "{0}.div_({1}, rounding_mode='trunc')"),
            promotes=True,
        ),
        tf=_by_kind_text("{0} / {1}", "tf.truncatediv({0}, {1})"),
    ),
    broadcasting(
        "Mod",
        np.mod,
        by_kind(_remainder, _integer_division),
        NUMBERS,
        since=10,
        operands=_DIVISION,
        attrs={"fmod": 0},
        draw=_draw_mod,
        requires=_mod_requires,
        reference=lambda call, a, b: np.fmod(a, b) if call["fmod"] else np.mod(a, b),
        traits=lambda call: [f"fmod={call['fmod']}"],
        # The remainder is zero at its jumps.
        nondifferentiable=lambda call, a, b: [
            np.full(x.ref.shape, not call.apply(a.ref, b.ref).all()) for x in (a, b)
        ],
        torch=lambda call, a, b: f"torch.{'fmod' if call['fmod'] else 'remainder'}({a}, {b})",
        tf=Lowering(
            lambda call, a, b: f"tf.truncatemod({a}, {b})" if call["fmod"] else f"{a} % {b}",
            lambda call: [not call["fmod"] or call.x.dtype in (F32, F64, I32, I64)],
        ),
    ),
    broadcasting(
        "Pow",
        _power,
        by_kind(_float_power, _integer_power),
        WIDE_NUMBERS,
        operands=(Operand("x"), Operand("y", lambda call: Domain(0, 3, whole=True), traps=True)),
        draw=_draw_pow,
        requires=_pow_requires,
        algebra=_power_algebra,
        # C's pow gives infinity for the root of minus infinity, and NumPy's often NaN.
        implementation_defined=lambda call, base, exponent: (
            (base.ref == -np.inf) & (exponent.ref % 1 > 0)
        ),
        traits=lambda call: (
            [] if call.inputs[1].dtype is call.x.dtype else [f"{call.inputs[1].dtype} exponent"]
        ),
        weight=3,
        nondifferentiable=lambda call, base, exponent: [
            base.lo * base.hi <= 0,
            np.full(exponent.ref.shape, (base.lo <= 0).any()),
        ],
        torch=torch_operator(
            "**",
            "pow_",
            # A float exponent of another dtype would change the result's.
            requires=lambda call: [
                call.inputs[1].dtype is call.x.dtype
                or (call.x.dtype.is_float and call.inputs[1].dtype.is_integer)
            ],
        ),
        tf=Lowering("tf.pow({0}, {1})", lambda call: [call.inputs[1].dtype is call.x.dtype]),
    ),
    _extremum("Max", np.maximum),
    _extremum("Min", np.minimum),
    _variadic(
        "Sum",
        lambda *arrays: reduce(np.add, arrays),
        summing(_operand_count),
        FLOATS,
        algebra=sum_of(_operand_count),
        torch=folded("{} + {}", "{}.clone()"),
        tf=_tf_sum,
    ),
    _variadic(
        "Mean",
        lambda *arrays: reduce(np.add, arrays) / len(arrays),
        summing(_operand_count, mean=True),
        FLOATS,
        algebra=sum_of(_operand_count, averages=True),
        torch=_mean_text,
        tf=_mean_text,
    ),
)
