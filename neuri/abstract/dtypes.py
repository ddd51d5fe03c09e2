"""Element types, and the limits of each."""

from enum import StrEnum
from typing import Any

import numpy as np

from neuri.errors import unknown


class DType(StrEnum):
    """An element type. It equals its NumPy name, so `dtype == "float32"` works in a patch."""

    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"
    int8 = "int8"
    int16 = "int16"
    int32 = "int32"
    int64 = "int64"
    uint8 = "uint8"
    uint16 = "uint16"
    uint32 = "uint32"
    uint64 = "uint64"
    bool = "bool"
    # Only recorded calls have these.
    complex64 = "complex64"
    complex128 = "complex128"

    def __init__(self, name: str) -> None:
        # NumPy has no bfloat16, so its values are held in float32.
        self.numpy: np.dtype[Any] = np.dtype("float32" if name == "bfloat16" else name)
        kind = self.numpy.kind
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_complex = kind == "c"
        self.short = name if kind == "b" else f"{kind}{self.numpy.itemsize * 8}"
        self.lowest: Any = False
        self.highest: Any = True
        self.eps = 0.0
        self.tiny = 0.0
        if self.is_integer:
            self.lowest, self.highest = int(np.iinfo(name).min), int(np.iinfo(name).max)
        elif self.is_float:
            info = np.finfo(self.numpy)
            self.lowest, self.highest = float(info.min), float(info.max)
            # The reference computes in float64, so in that type it errs as much as the compiler.
            self.eps = float(info.eps) * (2 if name == "float64" else 1)
            # Hardware may flush subnormals to zero, but does not in float16.
            self.tiny = float(info.smallest_subnormal if name == "float16" else info.tiny)
        if name == "bfloat16":
            self.short, self.eps = "bf16", 2.0**-7

    def cast(self, data: Any) -> Any:
        """Round to this type, in a new row-major array."""
        if self is DType.bfloat16:
            import ml_dtypes

            data = data.astype(ml_dtypes.bfloat16)
        return data.astype(self.numpy, order="C")

    @classmethod
    def parse(cls, name: str) -> "DType":
        """Accept `float32` or `f32`."""
        names = {alias: dtype for dtype in cls for alias in (dtype.short, dtype.value)}
        if name.lower() not in names:
            raise unknown("dtype", name, names)
        return names[name.lower()]


F16, BF16, F32, F64 = FLOATS = (DType.float16, DType.bfloat16, DType.float32, DType.float64)
I8, I16, I32, I64 = SIGNED = (DType.int8, DType.int16, DType.int32, DType.int64)
U8, U16, U32, U64 = UNSIGNED = (DType.uint8, DType.uint16, DType.uint32, DType.uint64)
BOOL = DType.bool
C64, C128 = COMPLEX = (DType.complex64, DType.complex128)
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
WIDE_NUMBERS = (*FLOATS, I32, I64, U32, U64)
ALL = (*NUMBERS, BOOL)
NUMPY_DTYPES = tuple(dtype for dtype in ALL if dtype is not BF16)
# PyTorch and TensorFlow have hardly any kernels for the wider unsigned types.
FRAMEWORK_DTYPES = tuple(dtype for dtype in ALL if dtype not in (U16, U32, U64))
