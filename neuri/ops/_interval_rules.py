"""Interval rules: how rounding, and the operands' own intervals, reach an operator's result.

A rule takes the call and its operands' BoundedValues, and calls the record's reference as needed.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from neuri.abstract.dtypes import F32, DType
from neuri.abstract.intervals import BoundedValue, rounded, widened
from neuri.abstract.op import Call, Rule


def _part(values: Sequence[BoundedValue | None], part: str) -> list[Any]:
    return [None if value is None else getattr(value, part) for value in values]


def _all_exact(values: Sequence[BoundedValue | None]) -> bool:
    return all(value is None or value.lo is value.hi for value in values)


def ordered(call: Call, *values: BoundedValue | None) -> Any:
    """Bound an exact operator that is non-decreasing in each operand: data movement, Max, Floor."""
    dtype = call.outputs[0].dtype
    ref = lo = hi = call.apply(*_part(values, "ref"))
    if not _all_exact(values):
        lo, hi = call.apply(*_part(values, "lo")), call.apply(*_part(values, "hi"))
    if isinstance(ref, list):
        return [BoundedValue(dtype, *parts) for parts in zip(ref, lo, hi, strict=True)]
    return BoundedValue(dtype, ref, lo, hi)


def hull(candidates: Sequence[Any]) -> tuple[Any, Any]:
    return reduce(np.minimum, candidates), reduce(np.maximum, candidates)


def extremes(call: Call, x: BoundedValue, turns: Sequence[float] = ()) -> tuple[Any, Any, Any]:
    """(ref, lo, hi) of a function that is monotone between its turning points."""
    ref = call.apply(x.ref)
    if x.exact:
        return ref, ref, ref
    points = [x.lo, x.hi, *[np.minimum(np.maximum(x.lo, turn), x.hi) for turn in turns]]
    return ref, *hull([call.apply(point) for point in points])


def corners(call: Call, a: BoundedValue, b: BoundedValue) -> tuple[Any, Any, Any]:
    """(ref, lo, hi) of a function that is monotone in each operand while the other is held."""
    ref = call.apply(a.ref, b.ref)
    if a.exact and b.exact:
        return ref, ref, ref
    firsts = (a.lo,) if a.exact else (a.lo, a.hi)
    seconds = (b.lo,) if b.exact else (b.lo, b.hi)
    return ref, *hull([call.apply(first, second) for first in firsts for second in seconds])


def coarse(dtype: DType) -> float:
    """Return the factor by which errors grow when constants are float32, even in float64."""
    return max(F32.eps / dtype.eps, 1.0)


def smooth(
    ulps: float,
    *,
    absolute: float = 0,
    turns: Sequence[float] = (),
    float32_constants: bool = False,
    defined: Callable[[BoundedValue], Any] | None = None,
) -> Rule:
    """Bound a function of one float by `ulps` epsilons relative, plus `absolute` epsilons.

    The absolute part is for formulas that cancel, such as exp(x) - 1, and for polynomial fits.
    """

    def rule(call: Call, x: BoundedValue) -> BoundedValue:
        factor = coarse(x.dtype) if float32_constants else 1.0
        slack = absolute * factor * x.dtype.eps
        value = rounded(x.dtype, *extremes(call, x, turns), ulps * factor, slack)
        return value.only_where(defined(x)) if defined else value

    return rule


def bitwise(call: Call, *values: BoundedValue) -> BoundedValue:
    """Bound an elementwise integer or bool result: exact where the operands are, else unknown."""
    result = BoundedValue.exactly(call.outputs[0].dtype, call.apply(*_part(values, "ref")))
    for value in values:
        if not value.exact:
            result = result.only_where(value.lo == value.hi)
    return result


def integer_arithmetic(call: Call, *values: BoundedValue) -> BoundedValue:
    """Like `bitwise`, but undetermined on signed overflow, which ONNX and C++ leave undefined."""
    result = bitwise(call, *values)
    dtype = result.dtype
    if dtype.lowest == 0:
        return result
    unbounded = call.apply(*[value.ref.astype(np.float64) for value in values])
    return result.only_where((unbounded >= dtype.lowest) & (unbounded < dtype.highest + 1.0))


def by_kind(floats: Rule, others: Rule = integer_arithmetic) -> Rule:
    return lambda call, *values: (floats if call.x.dtype.is_float else others)(call, *values)


def integer_magnitude(value: BoundedValue) -> Any:
    """Absolute values in float64, with NaN for each element that is not exactly known."""
    magnitude = np.abs(value.ref.astype(np.float64))
    return magnitude if value.exact else np.where(value.lo == value.hi, magnitude, np.nan)


def growth(steps: Any, dtype: DType) -> Any:
    """Return the worst relative error after `steps` roundings, in any order."""
    return np.expm1(np.minimum((steps + 2) * dtype.eps * 0.5, 50.0))


def summing(
    terms: Callable[[Call], int], *, mean: bool = False, absolute: Callable[..., Any] | None = None
) -> Rule:
    """Bound a sum of `terms` products of the operands, in any order, in the type or a wider one.

    The error scales with the same sum over absolute values, so cancellation is allowed for.
    `absolute` computes that sum where the reference has negative coefficients of its own.
    """

    def rule(call: Call, *values: BoundedValue | None) -> BoundedValue:
        dtype, count = call.x.dtype, terms(call)
        total = absolute or call.op.reference
        ref = call.apply(*_part(values, "ref"))
        # A mean may add everything up before it divides.
        undivided = count if mean else 1
        if not dtype.is_float:
            peak = total(call, *[value and integer_magnitude(value) for value in values])
            return BoundedValue.exactly(dtype, ref).only_where(peak * undivided < dtype.highest)
        sizes = [value and np.abs(value.ref) for value in values]
        peak = total(call, *sizes)
        error = count * dtype.tiny
        if not _all_exact(values):
            base = peak
            pairs = zip(sizes, values, strict=True)
            peak = total(call, *[value and size + value.radius() for size, value in pairs])
            error = error + np.abs(peak - base)
        error = error + peak * growth(count, dtype)
        return widened(dtype, ref, ref, ref, error, peak * undivided if mean else peak)

    return rule


def multiplying(call: Call, count: int, *values: BoundedValue) -> BoundedValue:
    """Bound a product of up to `count` elements, in any order."""
    dtype, ref = call.x.dtype, call.apply(*_part(values, "ref"))
    sizes = [np.abs(x.ref) + x.radius() if dtype.is_float else integer_magnitude(x) for x in values]
    # Some order multiplies all the large factors first, or scales up what has underflowed.
    peak = call.apply(*[np.maximum(size, 1.0) for size in sizes])
    if not dtype.is_float:
        return BoundedValue.exactly(dtype, ref).only_where(peak < dtype.highest)
    top = call.apply(*sizes)
    error = np.abs(top - np.abs(ref)) + top * growth(count, dtype) + peak * (count * dtype.tiny)
    return widened(dtype, ref, ref, ref, error, peak)
