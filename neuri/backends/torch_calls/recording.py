"""Watching the calls that Python code makes to PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Takes a function, its args and its kwargs, and stands in for that call.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def intercepted(handler: Handler) -> Any:
    """Return a context in which the handler gets each call, but not the calls inside those."""
    from torch.overrides import TorchFunctionMode

    class Mode(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            return handler(function, args, kwargs or {})

    return Mode()
