"""An operator as sums and products, which a compiler may regroup with its neighbours'."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Algebra(NamedTuple):
    """What one call does, as far as distribution and reassociation go."""

    # The most roundings between an operand and the result.
    roundings: int
    adds: bool = False
    multiplies: bool = False
    # It divides a sum by its length, so the sum itself is up to `roundings` times the result.
    averages: bool = False
    # The positions of the operands that it divides by.
    divisors: tuple[int, ...] = ()
    # (call, *absolute operands) -> the sum of its terms' absolute values, where the reference
    # subtracts or has coefficients of its own.
    absolute: Callable[..., Any] | None = None


def fixed(roundings: int, **fields: Any) -> Callable[..., Algebra]:
    """Return the rule of an operator whose algebra is the same for every call."""
    algebra = Algebra(roundings, **fields)
    return lambda call, *values: algebra


def sum_of(terms: Callable[[Any], int], **fields: Any) -> Callable[..., Algebra]:
    """Return the rule of an operator that adds up `terms(call)` terms."""
    return lambda call, *values: Algebra(terms(call), adds=True, **fields)
