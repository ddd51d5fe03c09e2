"""The decorator with which a patch file adds constraints to an operator.

Public: patch files import `patch_requires`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

__all__ = ["patch_requires"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Declared = list[tuple[str, str, Callable[..., Any]]]
_declared: ContextVar[_Declared] = ContextVar("declared")


def patch_requires(scope: str, operator: str) -> Callable[[_Function], _Function]:
    """Add the conditions that `function(self, input_types)` returns to those of `operator`.

    `scope` is `global`, or the name of the one back end for which the conditions hold.
    """

    def declare(function: _Function) -> _Function:
        _declared.get([]).append((scope, operator, function))
        return function

    return declare


@contextmanager
def _collecting() -> Iterator[_Declared]:
    """Gather the patches declared inside the block, so that no registry outlives a file."""
    declared: _Declared = []
    token = _declared.set(declared)
    try:
        yield declared
    finally:
        _declared.reset(token)
