"""Reading images at positions that are data, and lie between their pixels."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.intervals import BoundedValue, widened
from neuri.abstract.tensor import Array
from neuri.ops._interval_rules import coarse

_CUBIC_COEFFICIENT = -0.75
# Positions are cut off here, so that they fit an integer.
_FARTHEST = 1e9
# By mode: the most that the absolute weights along one axis add up to, and their slopes.
_GAINS = {"nearest": (1.0, 0.0), "linear": (1.0, 2.0), "cubic": (1.4, 4.0)}
_ROUNDINGS = {"nearest": 0, "linear": 4, "cubic": 32}


class Positions(NamedTuple):
    """Along one axis, in pixels. Both arrays have the shape (image, point)."""

    at: Array
    error: Any


def _cubic_weight(distance: Array) -> Array:
    a = _CUBIC_COEFFICIENT
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return np.where(distance <= 1, near, ((distance - 5) * distance + 8) * distance * a - 4 * a)


def _taps(at: Array, mode: str) -> list[tuple[Array, Any]]:
    """List the pixels that each position reads, with their weights."""
    at = np.nan_to_num(at).clip(-_FARTHEST, _FARTHEST)
    if mode == "nearest":
        return [(np.rint(at), 1.0)]
    left = np.floor(at)
    if mode == "linear":
        return [(left, left + 1 - at), (left + 1, at - left)]
    return [(left + n, _cubic_weight(np.abs(left + n - at))) for n in range(-1, 3)]


def _inside(pixels: Array, weight: Any, size: int, padding: str) -> tuple[Array, Any]:
    """Move pixels into the image. Padding is `zeros`, `border`, `reflect` or `symmetric`."""
    pixels = pixels.astype(np.int64)
    if padding == "zeros":
        weight = weight * ((pixels >= 0) & (pixels < size))
    elif padding != "border":
        repeats_edge = padding == "symmetric"
        period = max(2 * size - 2 * (not repeats_edge), 1)
        pixels = np.minimum(pixels % period, period - repeats_edge - pixels % period)
    return np.clip(pixels, 0, size - 1), weight


def interpolated(
    x: BoundedValue, axes: Sequence[Positions], mode: str, padding: str
) -> BoundedValue:
    """Read `x`, of shape (image, channel, *sizes). The result is (image, channel, point)."""
    images, channels, *sizes = x.ref.shape
    taps = [
        [_inside(*tap, size, padding) for tap in _taps(axis.at, mode)]
        for axis, size in zip(axes, sizes, strict=True)
    ]
    corners: list[tuple[Any, Array]] = [
        (np.ravel_multi_index(pixels, sizes), np.broadcast_to(prod(weights), pixels[0].shape))
        for pixels, weights in (zip(*corner, strict=True) for corner in product(*taps))
    ]

    def read(data: Array) -> Any:
        flat = data.reshape(images, channels, -1)
        return sum(np.take_along_axis(flat, at[:, None], 2) * w[:, None] for at, w in corners)

    def largest(data: Any) -> Any:
        return np.broadcast_to(data, x.ref.shape).reshape(images, channels, -1).max(2)[..., None]

    ref = read(x.ref)
    if mode == "nearest":
        lo, hi = (ref, ref) if x.exact else (read(x.lo), read(x.hi))
        steady = [np.rint(at - error) == np.rint(at + error) for at, error in axes]
        return BoundedValue(x.dtype, ref, lo, hi).only_where(np.all(steady, 0)[:, None])
    gain, slope = _GAINS[mode]
    peak = largest(x.magnitude()) * gain ** len(axes)
    rounding = _ROUNDINGS[mode] * len(axes) * x.dtype.eps * coarse(x.dtype)
    shift = np.sum([np.broadcast_to(error, at.shape) for at, error in axes], 0)
    error = largest(x.radius()) * gain ** len(axes) + peak * (slope * shift + rounding)[:, None]
    return widened(x.dtype, ref, ref, ref, error, 4 * peak)
