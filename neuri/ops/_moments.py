"""Intervals for subtracting a mean and dividing by a standard deviation."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.intervals import BoundedValue, widened
from neuri.ops._family import single
from neuri.ops._interval_rules import coarse, growth

EPSILONS = single(1e-5, 1e-3, 0.1)


class Standardised(NamedTuple):
    result: BoundedValue
    # How large an intermediate term may be, before the mean cancels.
    reach: Any
    mean: BoundedValue
    variance: BoundedValue
    # 1 / sqrt(variance + epsilon)
    inverse: BoundedValue


def reshaped(value: BoundedValue, shape: Any) -> BoundedValue:
    if value.exact:
        return BoundedValue.exactly(value.dtype, value.ref.reshape(shape))
    parts = [part.reshape(shape) for part in (value.ref, value.lo, value.hi)]
    return BoundedValue(value.dtype, *parts)


def standardised(
    x: BoundedValue,
    axes: tuple[int, ...],
    epsilon: float,
    centred: bool = True,
    outside: float = 0.0,
) -> Standardised:
    """Bound (x - mean) / sqrt(variance + epsilon) over `axes`.

    The bounds allow for E[x²] - E[x]², which cancels, and for statistics that are kept in float32.
    `outside` may be added to the standard deviation, as `epsilon` is to the variance.
    """

    def average(data: Any) -> Any:
        return np.broadcast_to(data, x.ref.shape).mean(axes, keepdims=True)

    dtype, count = x.dtype, prod(x.ref.shape[axis] for axis in axes)
    eps, drift = dtype.eps * coarse(dtype), growth(count, dtype) * coarse(dtype)
    size, radius = x.magnitude(), x.radius()
    mean = average(x.ref) * centred
    mean_error = (average(radius) + drift * average(size)) * centred
    deviation, moved = x.ref - mean, radius + average(radius) * centred
    variance, squares = average(deviation * deviation), average(size * size)
    variance_error = average((2 * np.abs(deviation) + moved) * moved) + dtype.tiny
    variance_error = variance_error + (1 + 2 * centred) * drift * squares + epsilon * eps
    low, inverse, high = (
        1 / (np.sqrt(variance + epsilon + side * variance_error) + outside * (side >= 0))
        for side in (1, 0, -1)
    )
    reach = (size + np.abs(mean)) * high
    error = (radius + mean_error) * high + np.abs(deviation) * (high - low) + 4 * eps * reach
    # The squares of a float64 must fit into float32 too.
    ref, peak = deviation * inverse, squares * count * max(dtype.highest / F32.highest, 1.0)
    return Standardised(
        widened(dtype, ref, ref, ref, error, np.maximum(reach, peak)),
        reach,
        widened(dtype, mean, mean, mean, mean_error + eps * np.abs(mean), peak),
        widened(dtype, variance, variance, variance, variance_error, peak),
        widened(dtype, inverse, low, high, 4 * eps * high, np.maximum(high, peak)),
    )


def affine(
    found: Standardised, scale: BoundedValue, bias: BoundedValue | None = None
) -> BoundedValue:
    x = found.result
    ref, peak = x.ref * scale.ref, found.reach * scale.magnitude()
    error = x.radius() * scale.magnitude() + np.abs(x.ref) * scale.radius()
    if bias is not None:
        ref, peak, error = ref + bias.ref, peak + bias.magnitude(), error + bias.radius()
    return widened(x.dtype, ref, ref, ref, error + peak * (2 * x.dtype.eps * coarse(x.dtype)), peak)
