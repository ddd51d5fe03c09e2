"""The table of formats."""

from collections.abc import Sequence
from functools import cache

from neuri.abstract.dtypes import DType
from neuri.abstract.onnx_schema import OPSETS
from neuri.abstract.op import Op
from neuri.errors import unknown
from neuri.formats.base import Format
from neuri.formats.onnx.format import ONNX
from neuri.formats.python.formats import TENSORFLOW, TORCH

# The first is the default.
FORMATS = {each.name: each for each in (ONNX, TORCH, TENSORFLOW)}


def register_format(added: Format) -> None:
    """Add a format. A plug-in's file does so as it is loaded, and so in every process."""
    FORMATS[added.name] = added


def get_format(name: str) -> Format:
    if name not in FORMATS:
        raise unknown("`model_type=`", name, FORMATS)
    return FORMATS[name]


def dtypes_in(op: Op, formats: Sequence[str], opsets: Sequence[int] = OPSETS) -> tuple[DType, ...]:
    """Return the dtypes in which each format can express the operator, at any of the opsets."""
    return _dtypes_in(op, tuple(formats), tuple(opsets))


@cache
def _dtypes_in(op: Op, formats: tuple[str, ...], opsets: tuple[int, ...]) -> tuple[DType, ...]:
    allowed = [get_format(name).op_dtypes(op, opsets) for name in formats]
    return tuple(dtype for dtype in op.dtypes if all(dtype in each for each in allowed))
