"""Drawing the values of inputs and constants."""

import math
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BOOL
from neuri.abstract.op import Domain
from neuri.abstract.tensor import Array, TensorType

_ANYTHING = Domain(-math.inf, math.inf)
_FLOAT_REACHES = (1, 1, 1, 2, 2, 3, 5)
_INTEGER_REACHES = (2, 4, 4, 9, 9, 100)
# Every so many floats one is rounded, which brings zeros, small integers and ties.
_WHOLE_EVERY = 7


def random_array(
    tensor: TensorType, domain: Domain | None, draw: Draw, rng: np.random.Generator
) -> Array:
    dtype = tensor.dtype
    data: Any = rng.random(tensor.size)
    if dtype is BOOL:
        return (data < 0.5).reshape(tensor.shape)
    domain = domain or _ANYTHING
    reach = draw.pick(_FLOAT_REACHES if dtype.is_float else _INTEGER_REACHES)
    low = max(domain.low, dtype.lowest, 0 if draw.chance(0.1) else -reach)
    high = min(domain.high, max(low, 0) + reach)
    if dtype.is_float:
        data *= high - low
        data += low
        everywhere = draw.chance(0.85 if domain.whole else 0.15)
        part = data if everywhere else data[draw.between(0, _WHOLE_EVERY - 1) :: _WHOLE_EVERY]
        np.rint(part, out=part)
        # Adding zero turns -0.0 into 0.0, whose sign no specification follows through.
        part += 0.0
        if domain is not _ANYTHING:
            data = np.minimum(np.maximum(data, low), high)
    else:
        data = np.floor(data * (high - low + 1)) + low
    if domain.nonzero:
        data[np.abs(data) < 0.125] = 1
    return dtype.cast(data).reshape(tensor.shape)
