"""Reading the value of one key."""

from pathlib import Path
from typing import Any

from neuri.errors import UsageError


def listed(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)


def path(text: Any) -> Path:
    if not str(text):
        raise UsageError("a path is empty")
    return Path(str(text)).expanduser()


def names(value: Any) -> tuple[str, ...]:
    return tuple(map(str, listed(value)))
