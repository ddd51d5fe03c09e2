"""Whether a node's result is worth building on."""

import numpy as np

from neuri.abstract.dtypes import F16
from neuri.abstract.intervals import BoundedValue, largest, smallest

CONSTANT = "results that are all one value"
UNJUDGED = "results that could not be judged"
_HUGE = "results near overflow"
_UNCERTAIN_SHARE = 0.03
# An interval wider than this share of the tensor's scale says little.
_WIDTH = 0.2


def reject_reason(value: BoundedValue) -> str | None:
    ref = value.ref
    if not ref.size:
        return None
    top, bottom = largest(ref), smallest(ref)
    if value.dtype.is_float:
        if not -np.inf < bottom <= top < np.inf:
            finite = ref[np.isfinite(ref)]
            top, bottom = finite.max(initial=0.0), finite.min(initial=0.0)
        scale = max(top, -bottom)
        if value.lo is not value.hi and scale > (2e3 if value.dtype is F16 else 1e6):
            return _HUGE
        if value.lo is not value.hi and not largest(width := value.hi - value.lo) <= _WIDTH * scale:
            tight = np.count_nonzero(width <= _WIDTH * scale)
            tight += 0 if value.special is None else np.count_nonzero(value.special)
            if tight < (1 - _UNCERTAIN_SHARE) * ref.size:
                return UNJUDGED
    elif value.lo is not value.hi:
        uncertain = np.count_nonzero(value.lo != value.hi)
        # An undetermined integer has overflowed, and a compiler may assume that none does.
        if uncertain > _UNCERTAIN_SHARE * ref.size or (
            value.dtype.is_integer and not value.determined().all()
        ):
            return UNJUDGED
    return CONSTANT if top == bottom and ref.size > 1 else None
