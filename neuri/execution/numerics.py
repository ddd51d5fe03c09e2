"""Reading what a back end and its format state about arithmetic."""

import math
from typing import Any

from neuri.abstract.dtypes import SIGNED, DType
from neuri.abstract.numerics import Accuracy, Numerics
from neuri.backends.base import Backend
from neuri.errors import UsageError
from neuri.formats.registry import get_format
from neuri.ops import select


def _narrowing(declared: str, computed: str) -> tuple[DType, DType]:
    wide, narrow = DType.parse(str(declared)), DType.parse(str(computed))
    is_coarser = wide.is_float and narrow.is_float and narrow.eps > wide.eps
    is_shorter = wide in SIGNED and narrow in SIGNED and narrow.highest < wide.highest
    if not (is_coarser or is_shorter):
        raise UsageError(f"{narrow} is not a narrower float or signed integer than {wide}")
    return wide, narrow


def _accuracy(operator: str, stated: Any) -> Accuracy:
    is_pair = isinstance(stated, tuple | list) and len(stated) == len(Accuracy._fields)
    if not (is_pair and all(isinstance(x, int | float) and 0 <= x < math.inf for x in stated)):
        raise UsageError(f"{operator} has {stated!r}, not (relative, absolute) errors of 0 or more")
    return Accuracy(*stated)


def numerics_of(backend: Backend) -> Numerics:
    """Return the back end's numerics. Raises UsageError if it states them wrongly."""
    try:
        computes_in = tuple(_narrowing(*pair) for pair in backend.computes_in.items())
        accuracy = tuple(
            (op.name, _accuracy(name, stated))
            for name, stated in backend.accuracy.items()
            for op in select([name])
        )
    except UsageError as error:
        raise UsageError(f"{backend.name}'s computes_in or accuracy is wrong: {error}") from error
    wraps = get_format(backend.spec.format).wraps
    return Numerics(computes_in, accuracy, wraps, backend.spec.target == "cuda")
