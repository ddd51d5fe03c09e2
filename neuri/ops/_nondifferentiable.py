"""Where an operator has no single derivative, so that any choice of gradient is right.

A rule takes the call and its operands' BoundedValues, and returns a mask for each operand.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import Call, Rule
from neuri.abstract.tensor import Array

# A compiler compares with a threshold, or with another element, after its own rounding.
_REACH = 4


def _ends(value: BoundedValue) -> tuple[Any, Any]:
    reach = _REACH * (value.radius() + value.magnitude() * value.dtype.eps)
    return value.ref - reach, value.ref + reach


def at_points(points: Sequence[float] | Callable[[Call], Sequence[float]]) -> Rule:
    """Mark the first operand where it may equal one of `points`."""

    def rule(call: Call, x: BoundedValue, *others: BoundedValue) -> list[Array]:
        lo, hi = _ends(x)
        places = points(call) if callable(points) else points
        return [np.any([(lo <= place) & (place <= hi) for place in places], 0)]

    return rule


AT_ZERO = at_points([0.0])


def ties(call: Call, x: BoundedValue) -> list[Array]:
    """Mark each element that may equal another one, wherever in the tensor that is."""
    lo, hi = (np.ravel(end) for end in _ends(x))
    overlapping = np.searchsorted(np.sort(lo), hi, "right") - np.searchsorted(np.sort(hi), lo)
    return [(overlapping > 1).reshape(x.ref.shape)]


def any_tie(*values: BoundedValue) -> bool:
    """Whether any two elements of these tensors may be equal."""
    lo, hi = (np.concatenate([np.ravel(_ends(value)[side]) for value in values]) for side in (0, 1))
    order = np.argsort(lo)
    return bool((np.maximum.accumulate(hi[order])[:-1] >= lo[order][1:]).any())


def crossings(call: Call, *values: BoundedValue | None) -> list[Array | None]:
    """Mark where one operand may equal another that it is broadcast with."""
    ends = [_ends(value) for value in values if value is not None]
    meet = np.zeros(call.outputs[0].shape, bool)
    for index, (lo, hi) in enumerate(ends):
        for other_lo, other_hi in ends[:index]:
            meet |= (lo <= other_hi) & (other_lo <= hi)

    def unbroadcast(shape: tuple[int, ...]) -> Array:
        padded = (1,) * (meet.ndim - len(shape)) + shape
        return np.reshape(meet.any(tuple(a for a, n in enumerate(padded) if n == 1)), shape)

    return [None if value is None else unbroadcast(value.ref.shape) for value in values]
