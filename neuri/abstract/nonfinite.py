"""Results on infinities and NaN, where all implementations agree on them.

The interval rules leave each element that depends on one undetermined. This module determines some.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.intervals import BoundedValue

# For a limit such as tanh(inf), in epsilons of the result and of 1.
_ULPS = 4


class NonFiniteSupport(IntEnum):
    """The values on which an operator's result is defined."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


def needed(value: BoundedValue) -> NonFiniteSupport:
    if value.special is None:
        return NonFiniteSupport.FINITE
    has_nan = np.isnan(value.ref[value.special]).any()
    return NonFiniteSupport.NAN if has_nan else NonFiniteSupport.INFINITE


def same(one: Any, other: Any) -> Any:
    return (one == other) | ((one != one) & (other != other))


def _all_same(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    return all(np.all(same(one, other)) for one, other in zip(ones, others, strict=True))


def _end(value: BoundedValue | None, upper: bool) -> Any:
    if value is None or not value.dtype.is_float:
        return value and (value.hi if upper else value.lo)
    end = value.hi if upper else value.lo
    # No result may depend on the sign of a zero.
    end = np.where(end == 0, 0.0 if upper else -0.0, end)
    return end if value.special is None else np.where(value.special, value.ref, end)


def _whole(value: BoundedValue | None, step: int) -> Any:
    """Return each interval's first or second whole number, where Pow jumps, or else its end."""
    if value is None or value.exact or not value.dtype.is_float:
        return _end(value, False)
    low, high = _end(value, False), _end(value, True)
    return np.minimum(np.ceil(low) + step, high)


def _resolved(result: BoundedValue, sure: Any, rounds: bool) -> BoundedValue:
    ref, dtype = result.ref, result.dtype
    if not dtype.is_float:
        lo, hi = np.where(sure, ref, result.lo), np.where(sure, ref, result.hi)
        return BoundedValue(dtype, ref, lo, hi)
    sure = sure & ~result.determined()
    finite = sure & np.isfinite(ref)
    slack = (np.abs(ref) + 1) * (_ULPS * max(dtype.eps, F32.eps) * rounds)
    lo, hi = np.where(finite, ref - slack, result.lo), np.where(finite, ref + slack, result.hi)
    special = np.asarray(sure & ~finite)
    return BoundedValue(dtype, ref, lo, hi, special if special.any() else None)


def resolve_nonfinite(
    apply: Callable[..., Any],
    operands: Sequence[BoundedValue | None],
    results: list[BoundedValue],
    elementwise: bool,
    implementation_defined: Any,
) -> list[BoundedValue]:
    """Determine the result elements that are the same across the finite operands' intervals.

    An operator that is not `elementwise` must only select among its operands' elements.
    """
    given = [value for value in operands if value is not None]
    if not all(value.judged().all() for value in given if value.dtype.is_float):
        return results
    touched = np.array(not elementwise)
    for value in given if elementwise else ():
        touched = touched if value.special is None else touched | value.special
    for step in (0, 1) if elementwise else ():
        touched = touched & same(apply(*[_whole(v, step) for v in operands]), results[0].ref)
    touched = touched & np.logical_not(implementation_defined)
    lows, highs = ([_end(value, upper) for value in operands] for upper in (False, True))
    low, high = (end if isinstance(end, list) else [end] for end in (apply(*lows), apply(*highs)))
    if not (elementwise or _all_same(low, high)):
        return results
    # An index result depends on the elements' order, which moving them all together does not test.
    is_ordered = elementwise or _all_same(lows, highs)
    return [
        _resolved(result, touched & same(a, result.ref) & same(b, result.ref), elementwise)
        if is_ordered or result.dtype.is_float
        else result
        for result, a, b in zip(results, low, high, strict=True)
    ]
