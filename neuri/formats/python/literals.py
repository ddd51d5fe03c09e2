"""Arrays as Python source."""

import base64
import textwrap
import zlib

import numpy as np

from neuri.abstract.tensor import Array, Arrays

# Larger arrays are packed, since nobody reads them and a report has a size limit.
_MOST_WRITTEN_OUT = 400
_LONGEST_LINE = 100
UNPACK = """\
def unpack(dtype, shape, text):
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(shape).copy()
"""


def _number(number: object) -> str:
    """Format a number. NumPy prints the fewest digits that read back the same."""
    text = str(number)
    return {"nan": "np.nan", "inf": "np.inf", "-inf": "-np.inf"}.get(text, text)


def _nested(data: Array) -> str:
    return f"[{', '.join(map(_nested, data))}]" if data.ndim else _number(data[()])


def _wrapped(text: str) -> str:
    lines = textwrap.wrap(text, 84, break_long_words=False, break_on_hyphens=False)
    return "\n        ".join(lines)


def literal(data: Array, packed: bool = False) -> str:
    """Return an expression for the array. It may call `unpack`."""
    dtype, shape = "bool" if data.dtype == bool else f"np.{data.dtype.name}", list(data.shape)
    if not data.size:
        return f"np.zeros({shape}, {dtype})"
    if data.size > 6 and not packed and (data == data.flat[0]).all():
        return f"np.full({shape}, {_number(data.flat[0])}, {dtype})"
    if data.size > 18 and (data.ravel() == np.arange(data.size) % 9 + 1).all():
        return f"(np.arange({data.size}) % 9 + 1).astype({dtype}).reshape({shape})"
    if packed or data.size > _MOST_WRITTEN_OUT:
        text = base64.b64encode(zlib.compress(data.tobytes(), 9)).decode()
        lines = "".join(f'\n        "{text[at : at + 88]}"' for at in range(0, len(text), 88))
        return f"unpack({dtype}, {shape},{lines})"
    if data.size > 24 and data.ndim > 1:
        return _wrapped(f"np.array({_nested(data.ravel())}, {dtype})") + f".reshape({shape})"
    return _wrapped(f"np.array({_nested(data)}, {dtype})")


def assigned(name: str, arrays: Arrays) -> str:
    """Return the statement `name = {...}`."""
    entries = [f"{quoted(key)}: {literal(data)}" for key, data in arrays.items()]
    line = f"{name} = {{{', '.join(entries)}}}"
    if len(line) <= _LONGEST_LINE and "\n" not in line:
        return f"{line}\n"
    return f"{name} = {{\n" + "".join(f"    {entry},\n" for entry in entries) + "}\n"


def quoted(text: str) -> str:
    """A string literal in ASCII, whatever the text holds."""
    escaped = ascii(text)
    return f'"{escaped[1:-1]}"' if '"' not in text and "'" not in text else escaped
