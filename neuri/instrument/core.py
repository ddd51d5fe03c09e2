"""Tools, and the framework-neutral view of an operator that their callbacks get."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

Hook = Callable[..., Any]
Callback = Callable[["Context"], object]
C = TypeVar("C", bound=Callback)


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    # It is a parameter, variable or initialiser, or a rearrangement of one.
    is_weight: bool


@dataclass
class Context:
    """One call of an operator that is about to run.

    Hooks get read-only NumPy arrays, one argument each. They return None to change
    nothing, or an array for each argument; a single array needs no tuple.
    """

    # The equivalent ONNX type, or else `name`.
    kind: str
    # The framework's name for it.
    name: str
    framework: str
    # In ONNX's order, for convolutions and matrix products too.
    inputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    backward: bool = False
    channels_last: bool = False
    _before: list[Hook] = field(default_factory=list, repr=False)
    _after: list[Hook] = field(default_factory=list, repr=False)
    _replacement: Hook | None = field(default=None, repr=False)

    def before(self, function: Hook) -> None:
        """Add a hook on the operands."""
        self._before.append(function)

    def after(self, function: Hook) -> None:
        """Add a hook on the results. The last one added runs first."""
        self._after.insert(0, function)

    def replace(self, function: Hook) -> None:
        """Run `function` on the operands instead of the operator."""
        self._replacement = function


class Tool:
    def __init__(self) -> None:
        self._callbacks: list[tuple[frozenset[str], bool | None, Callback]] = []

    def on(self, *kinds: str, backward: bool | None = False) -> Callable[[C], C]:
        """Register a callback for these kinds or names, or by default for every operator.

        `backward` chooses the forward pass, the backward pass, or with None both.
        """
        if not all(isinstance(kind, str) for kind in kinds):
            raise TypeError("on() takes names of operators; for all of them write @tool.on()")

        def register(callback: C) -> C:
            self._callbacks.append((frozenset(kinds), backward, callback))
            return callback

        return register


class Native(Protocol):
    """A framework's side of one call."""

    def to_numpy(self, tensor: Any) -> Any: ...

    def from_numpy(self, data: Any, like: Any) -> Any:
        """Convert an array. `like` is the tensor that it replaces, or None."""

    def run(self, operands: list[Any]) -> list[Any]: ...


# The tools of every `apply` that is open.
ACTIVE: list[Tool] = []


def announce(context: Context) -> bool:
    """Call the tools' callbacks. Return whether any added a hook."""
    for tool in ACTIVE:
        for kinds, backward, callback in tool._callbacks:
            is_named = not kinds or context.kind in kinds or context.name in kinds
            if is_named and backward in (None, context.backward):
                callback(context)
    return bool(context._before or context._after or context._replacement)


def _arrays(tensors: Sequence[Any], native: Native) -> list[Any]:
    arrays = [np.asarray(native.to_numpy(tensor)).view() for tensor in tensors]
    for data in arrays:
        data.flags.writeable = False
    return arrays


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _through(hooks: list[Hook], tensors: list[Any], native: Native, name: str) -> list[Any]:
    for hook in hooks:
        arrays = _arrays(tensors, native)
        if (returned := hook(*arrays)) is None:
            continue
        if len(changed := _listed(returned)) != len(arrays):
            raise ValueError(f"a tool got {len(arrays)} arrays of {name}, and gave {len(changed)}")
        tensors = [
            tensor if new is old else native.from_numpy(np.asarray(new), tensor)
            for tensor, old, new in zip(tensors, arrays, changed, strict=True)
        ]
    return tensors


def run_with_hooks(
    context: Context, operands: list[Any], native: Native, done: list[Any] | None = None
) -> list[Any]:
    """Run the call with its hooks. `done` holds its results, if it has already run."""
    operands = _through(context._before, operands, native, context.name)
    if context._replacement:
        returned = _listed(context._replacement(*_arrays(operands, native)))
        results = [native.from_numpy(np.asarray(data), None) for data in returned]
    else:
        results = native.run(operands) if done is None or context._before else done
    return _through(context._after, results, native, context.name)
