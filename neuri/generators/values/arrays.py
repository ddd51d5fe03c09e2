"""Drawing the values of inputs and constants."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BOOL, DType
from neuri.abstract.op import Domain
from neuri.abstract.tensor import Array, TensorType

_ANYTHING = Domain(-math.inf, math.inf)
_FLOAT_REACHES = (1, 1, 1, 2, 2, 3, 5)
_INTEGER_REACHES = (2, 4, 4, 9, 9, 100)
# One float in this many is rounded, which gives zeros, small integers and ties.
_WHOLE_EVERY = 7
# Numbers that optimisers look for, and how often one fills a scalar or a larger tensor.
_EXACT, _SCALAR_SHARE, _TENSOR_SHARE = (0, 1, 1, 1, -1, 2, 2, 3, 0.5), 0.4, 0.03


def random_array(
    tensor: TensorType, domain: Domain | None, draw: Draw, rng: np.random.Generator
) -> Array:
    dtype, domain = tensor.dtype, domain or _ANYTHING
    if draw.chance(_SCALAR_SHARE if tensor.size == 1 else _TENSOR_SHARE) and not domain.fit:
        number = draw.pick(_EXACT if dtype.is_float else _EXACT[:-1])
        is_inside = max(domain.low, dtype.lowest) <= number <= min(domain.high, dtype.highest)
        if is_inside and (number or not domain.nonzero):
            return np.full(tensor.shape, number, dtype.numpy)
    data: Any = rng.random(tensor.size)
    if dtype is BOOL:
        return (data < min(domain.high, 0.5)).reshape(tensor.shape)
    reach = draw.pick(_FLOAT_REACHES if dtype.is_float else _INTEGER_REACHES)
    low = max(domain.low, dtype.lowest, 0 if draw.chance(0.1) else -reach)
    high = min(domain.high, max(low, 0) + reach)
    if dtype.is_float:
        data *= high - low
        data += low
        everywhere = draw.chance(0.85 if domain.whole else 0.15)
        part = data if everywhere else data[draw.between(0, _WHOLE_EVERY - 1) :: _WHOLE_EVERY]
        np.rint(part, out=part)
        # Adding zero turns -0.0 into 0.0, as no specification tracks the sign of zero.
        part += 0.0
        if domain is not _ANYTHING:
            data = np.minimum(np.maximum(data, low), high)
    else:
        data = np.floor(data * (high - low + 1)) + low
    if domain.nonzero:
        data[np.abs(data) < 0.125] = 1
    data = dtype.cast(data).reshape(tensor.shape)
    return np.asarray(domain.fit(data)) if domain.fit else data


def with_edges(
    data: Array, dtype: DType, edges: Sequence[Any], draw: Draw, rng: np.random.Generator
) -> Array:
    """Replace some or all elements with one or two of the edge values."""
    for _ in range(draw.between(1, 2)):
        chosen = rng.random(data.shape) < draw.pick((0.15, 0.3, 0.6, 1.0))
        data = dtype.cast(np.where(chosen, np.array(draw.pick(edges), data.dtype), data))
    return data
