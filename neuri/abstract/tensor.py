"""Tensor types."""

from math import prod
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from neuri.abstract.dtypes import DType

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
# An int; a Term while z3 is choosing it.
Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]

MAX_RANK = 5


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return prod(self.shape)

    def with_shape(self, shape: Any) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype.short}[{', '.join(map(str, self.shape))}]"
