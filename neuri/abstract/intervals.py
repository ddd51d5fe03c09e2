"""A tensor's reference value, with the interval that any correct implementation stays inside."""

from typing import Any

import numpy as np

from neuri.abstract.dtypes import BF16, F32, F64, DType
from neuri.abstract.outputs import BFLOAT16
from neuri.abstract.tensor import Array

# (relative, absolute) tolerances for results without intervals. The latter scales with the tensor.
TOLERANCES = {"float16": (2e-2, 1e-2), "float32": (1e-3, 1e-4), "float64": (1e-6, 1e-7)}


class Undefined(Exception):
    """These values may trap, as an integer division by zero does, so nothing can be judged."""


class BoundedValue:
    """A reference value and its bounds, with `lo <= ref <= hi` for each element.

    Floats are held in float64, and other types in their own.
    An undetermined element has NaN bounds if it is a float, and its type's whole range otherwise.
    When `lo` and `hi` are one object, the whole tensor is exact. `special` marks the floats, if
    there are any, that have NaN bounds and yet must be the infinity or the NaN that `ref` holds.
    """

    __slots__ = ("dtype", "hi", "lo", "ref", "special")

    def __init__(self, dtype: DType, ref: Any, lo: Any, hi: Any, special: Any = None) -> None:
        self.dtype = dtype
        self.special: Array | None = special
        # NumPy turns rank-0 results into scalars.
        self.ref: Array = np.asarray(ref)
        self.lo: Array = self.ref if lo is ref else np.asarray(lo)
        self.hi: Array = self.lo if hi is lo else np.asarray(hi)

    @classmethod
    def exactly(cls, dtype: DType, data: Any) -> "BoundedValue":
        return cls(dtype, data, data, data)

    @classmethod
    def finite(cls, dtype: DType, data: Array) -> "BoundedValue":
        """Wrap an input or a constant that is known to hold no infinity and no NaN."""
        return cls.exactly(dtype, data.astype(np.float64) if dtype.is_float else data)

    @classmethod
    def given(cls, dtype: DType, data: Array) -> "BoundedValue":
        """Wrap any input or constant."""
        value = cls.finite(dtype, data)
        if dtype.is_float and not (finite := np.isfinite(value.ref)).all():
            value = value.only_where(finite)
            value.special = np.asarray(~finite)
        return value

    @property
    def exact(self) -> bool:
        return self.lo is self.hi

    def radius(self) -> Any:
        return 0.0 if self.exact else np.maximum(self.hi - self.ref, self.ref - self.lo)

    def magnitude(self) -> Array:
        """The largest absolute value that each float element may have."""
        return np.abs(self.ref) if self.exact else np.maximum(-self.lo, self.hi)

    def least_magnitude(self) -> Array:
        return np.maximum(np.abs(self.ref) - self.radius(), 0)

    def determined(self) -> Array:
        if self.dtype.is_float:
            return self.lo <= self.hi
        return (self.lo != self.dtype.lowest) | (self.hi != self.dtype.highest)

    def judged(self) -> Array:
        return self.determined() if self.special is None else self.determined() | self.special

    def only_where(self, known: Any) -> "BoundedValue":
        """Mark the elements outside the mask `known`, which broadcasts, as undetermined."""
        if known.all():
            return self
        dtype = self.dtype
        lowest, highest = (np.nan, np.nan) if dtype.is_float else (dtype.lowest, dtype.highest)
        lo, hi = np.where(known, self.lo, lowest), np.where(known, self.hi, highest)
        return BoundedValue(dtype, self.ref, lo, hi)

    def as_stored(self) -> "BoundedValue":
        """Return the value as a file holds it: bfloat16 as float32."""
        return BoundedValue(DType(self.dtype.numpy.name), self.ref, self.lo, self.hi, self.special)

    def stored(self) -> Array:
        """The reference value in the tensor's own type."""
        with np.errstate(all="ignore"):
            return self.dtype.cast(self.ref)

    def as_returned(self) -> Array:
        """The reference value as a run would return it."""
        return self.stored().view(BFLOAT16) if self.dtype is BF16 else self.stored()


def largest(data: Any) -> Any:
    """Return `data.max()`, NaN included, at a third of its cost on a small tensor."""
    return data.item(data.argmax()) if data.size else 0


def smallest(data: Any) -> Any:
    return data.item(data.argmin()) if data.size else 0


def widened(dtype: DType, ref: Any, lo: Any, hi: Any, error: Any, peak: Any) -> BoundedValue:
    """Add `error` on both sides. Where `peak`, the largest intermediate, overflows, give NaN."""
    error = error + dtype.tiny
    # Stay below the true limit, since rounding may push a sum over it.
    limit = dtype.highest * 0.98
    if not largest(peak) <= limit:
        error = np.where(peak <= limit, error, np.nan)
    return BoundedValue(dtype, ref, lo - error, hi + error)


def rounded(dtype: DType, ref: Any, lo: Any, hi: Any, ulps: Any, slack: Any = 0.0) -> BoundedValue:
    """Allow a relative error of `ulps` times the type's epsilon, and an absolute one of `slack`."""
    peak = np.abs(lo) if lo is hi else np.maximum(-lo, hi)
    return widened(dtype, ref, lo, hi, peak * (ulps * dtype.eps) + slack, peak)


def correctly_rounded(dtype: DType, ref: Any, lo: Any, hi: Any) -> BoundedValue:
    """Round as IEEE arithmetic does: a result that the type can hold stays exact."""
    # float64 holds whatever the reference computes, so only a short result proves exactness.
    fits = (F32 if dtype is F64 else dtype).cast(lo) == hi
    if lo is not hi:
        fits &= lo == hi
    peak = np.abs(lo) if lo is hi else np.maximum(-lo, hi)
    if lo is hi and fits.all() and largest(peak) <= dtype.highest:
        return BoundedValue.exactly(dtype, ref)
    error = np.where(fits, -dtype.tiny, peak * dtype.eps)
    return widened(dtype, ref, lo, hi, error, peak)
