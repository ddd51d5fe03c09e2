"""How far a result may move when a compiler fuses quantising with its neighbours."""

from enum import IntEnum
from typing import Any

import numpy as np

from neuri.abstract.dtypes import F32, DType
from neuri.abstract.intervals import BoundedValue

# round((x - low) / (high - low) * steps) / steps * (high - low) + low, which quantises and
# dequantises at once, rounds in float32 at the size of the whole range, so many times on each side.
_RANGE_ROUNDINGS = 4
# A kernel from integers to integers works with tables or fixed-point multipliers, and so may round
# to the other neighbour, as ONNX Runtime's QLinearSoftmax does.
_KERNEL_STEPS = 1


class Origin(IntEnum):
    """What quantisation a tensor comes from. Of several operands, the greatest counts."""

    NONE = 0
    # Integers that quantising gave.
    QUANTISED = 1
    # Floats that dequantising gave, and that have at most been moved or selected since.
    DEQUANTISED = 2
    # Floats that are computed from those.
    COMPUTED = 3


def in_one_formula(value: BoundedValue, step: Any, quantised: DType) -> BoundedValue:
    """Widen the floats that go into quantising or come out of dequantising."""
    reach = np.abs(step) * ((quantised.highest - quantised.lowest) * _RANGE_ROUNDINGS * F32.eps)
    return BoundedValue(value.dtype, value.ref, value.lo - reach, value.hi + reach)


def in_one_kernel(value: BoundedValue) -> BoundedValue:
    """Widen the integers that are quantised from a function of dequantised ones."""
    dtype = value.dtype
    lo = np.maximum(value.lo, dtype.lowest + _KERNEL_STEPS) - _KERNEL_STEPS
    hi = np.minimum(value.hi, dtype.highest - _KERNEL_STEPS) + _KERNEL_STEPS
    return BoundedValue(dtype, value.ref, lo, hi)
