"""How far a result may move when a compiler regroups the sums and products that lead to it.

Distribution, factoring, reassociation, reciprocals and fused multiply-add all keep an expression's
terms. So each form errs by at most its number of roundings, times the sum of the terms' absolute
values. That sum is followed through the graph here.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.algebra import Algebra
from neuri.abstract.intervals import BoundedValue, widened
from neuri.abstract.op import Call

# A rewrite may add roundings of its own: a reciprocal or a folded constant, and the product by it,
# once to take a factor out and once to put it back.
_ADDED_ROUNDINGS = 4


class Terms(NamedTuple):
    """A tensor as a sum of products of inputs, constants and the results of other functions."""

    # For each element, the sum of the terms' absolute values.
    size: Any
    # The same with each factor at least 1, which no partial product or sum exceeds.
    peak: Any
    roundings: int = 0
    has_sum: bool = False
    has_infinite_factor: bool = False


def _finite(value: BoundedValue, sizes: Any) -> Any:
    """Put 1 for each infinity and NaN, whose results are not judged by their size."""
    return sizes if value.special is None else np.where(value.special, 1.0, sizes)


def single_term(value: BoundedValue) -> Terms:
    is_float = value.dtype.is_float
    size = _finite(value, value.magnitude() if is_float else np.abs(value.ref.astype(np.float64)))
    return Terms(np.asarray(size), np.asarray(np.maximum(size, 1.0)))


def _as_divisor(value: BoundedValue, terms: Terms) -> Terms:
    """Return the terms that bound a quotient when they are divided by."""
    least = _finite(value, value.least_magnitude())
    # A divisor that cancels passes its relative error on.
    size = np.where(terms.size == 0, 0.0, least * (least / terms.size))
    return terms._replace(size=size, peak=np.asarray(np.minimum(least, 1.0) / terms.peak))


def absolute_result(call: Call, algebra: Algebra, sizes: Sequence[Any]) -> Any:
    """Return the sum of the absolute values of a call's terms, given those of its operands."""
    return np.asarray((algebra.absolute or call.op.reference)(call, *sizes))


def combined(
    call: Call,
    algebra: Algebra,
    values: Sequence[BoundedValue | None],
    operands: Sequence[Terms | None],
) -> Terms:
    """Return the terms of a sum, a product or a quotient."""
    parts = [
        _as_divisor(value, terms) if value and terms and index in algebra.divisors else terms
        for index, (value, terms) in enumerate(zip(values, operands, strict=True))
    ]
    size = absolute_result(call, algebra, [terms and terms.size for terms in parts])
    peak = absolute_result(call, algebra, [terms and terms.peak for terms in parts])
    given = list(filter(None, operands))
    meets_infinity = algebra.multiplies and any(
        value.special is not None and np.isinf(value.ref[value.special]).any()
        for value in filter(None, values)
    )
    return Terms(
        size,
        np.asarray(np.maximum(peak * (algebra.roundings if algebra.averages else 1), 1.0)),
        algebra.roundings + max(terms.roundings for terms in given),
        algebra.adds or any(terms.has_sum for terms in given),
        meets_infinity or any(terms.has_infinite_factor for terms in given),
    )


def selected(
    call: Call,
    values: Sequence[BoundedValue | None],
    operands: Sequence[Terms | None],
    position: int,
    result: BoundedValue,
) -> Terms:
    """Return the terms of a result that holds its operands' elements. A factor can move past it."""
    own = single_term(result)
    computed = [terms for terms in operands if terms and terms.roundings]
    if not computed:
        return own

    def moved(part: str, sign: int) -> Any:
        arrays = [
            value and (sign * getattr(terms, part) if value.dtype.is_float else value.ref)
            for value, terms in zip(values, operands, strict=True)
        ]
        found = call.apply(*[None if data is None else np.asarray(data) for data in arrays])
        return np.abs(found[position] if isinstance(found, list) else found)

    def largest(part: str) -> Any:
        if call.op.elementwise:
            # An exact element, such as a limit of Clip, owes nothing to an inexact operand.
            candidates = [
                np.where((result.lo == result.hi) & (value.lo < value.hi), 0, getattr(terms, part))
                for value, terms in zip(values, operands, strict=True)
                if value and terms and terms.roundings
            ]
        else:
            # With both signs, an operator that picks the least element picks the largest size too.
            candidates = [moved(part, 1), moved(part, -1)]
        return np.asarray(reduce(np.fmax, candidates, getattr(own, part)))

    return Terms(
        largest("size"),
        largest("peak"),
        max(terms.roundings for terms in computed),
        any(terms.has_sum for terms in computed),
        any(terms.has_infinite_factor for terms in computed),
    )


def regrouped(value: BoundedValue, terms: Terms) -> BoundedValue:
    """Widen a result's interval to hold every grouping of its terms."""
    dtype, roundings = value.dtype, terms.roundings + _ADDED_ROUNDINGS
    one_rounding = terms.size * (dtype.eps / 2)
    # A partial product may underflow before the other factors scale it up.
    underflow = np.where(terms.size == 0, -dtype.tiny, roundings * dtype.tiny * terms.peak)
    reach = (roundings - 1) * one_rounding
    lo, hi = np.minimum(value.lo, value.ref - reach), np.maximum(value.hi, value.ref + reach)
    result = widened(dtype, value.ref, lo, hi, one_rounding + underflow, terms.peak)
    # (a + b) * inf is an infinity, and a * inf + b * inf may be NaN.
    if value.special is not None and not (terms.has_sum and terms.has_infinite_factor):
        special = np.asarray(value.special & (terms.peak < dtype.highest))
        result.special = special if special.any() else None
    return result
