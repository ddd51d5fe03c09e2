"""Arrays as PyTorch source."""

from typing import Any

import numpy as np

from neuri.abstract.dtypes import BF16, DType
from neuri.abstract.tensor import Array
from neuri.formats.python.literals import literal

_MOST_WRITTEN_OUT = 120
# With its indentation and the name before it, that is about 100 columns.
_LONGEST_LINE = 90


def _number(number: Any) -> str:
    if isinstance(number, np.complexfloating):
        return f"complex({_number(number.real)}, {_number(number.imag)})"
    text = str(number)
    return {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}.get(text, text)


def _nested(data: Array) -> str:
    return f"[{', '.join(map(_nested, data))}]" if data.ndim else _number(data[()])


def _flat(data: Array) -> str:
    lines = [""]
    for number in map(_number, data.flat):
        if len(lines[-1]) + len(number) > _LONGEST_LINE:
            lines.append("")
        lines[-1] += f" {number},"
    return "[\n" + "".join(f"       {line}\n" for line in lines) + "    ]"


def tensor_literal(data: Array, dtype: DType) -> str:
    """Write a contiguous tensor, for a line of a function's body. It may call `unpack`."""
    typed, shape = f"dtype=torch.{dtype}", list(data.shape)
    if not data.size:
        return f"torch.zeros({shape}, {typed})"
    if data.size > 4 and (data == data.flat[0]).all():
        return f"torch.full({shape}, {_number(data.flat[0])}, {typed})"
    if data.size > 6 and (data.ravel() == np.arange(data.size) % 9 + 1).all():
        return f"(torch.arange({data.size}) % 9 + 1).reshape({shape}).to(torch.{dtype})"
    if data.size > _MOST_WRITTEN_OUT:
        array = f"torch.from_numpy({literal(data, packed=True)})"
        return f"{array}.bfloat16()" if dtype is BF16 else array
    if len(text := f"torch.tensor({_nested(data)}, {typed})") <= _LONGEST_LINE or not data.ndim:
        return text
    return f"torch.tensor({_flat(data)}, {typed})" + (f".reshape({shape})" if data.ndim > 1 else "")
