"""Passing each ATen call through handlers, in a TorchDispatchMode."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch.utils._python_dispatch import TorchDispatchMode

from neuri.backends.torch_programs.tensors import Tensor, flatten, map_leaves, tensors_in

# These update running statistics, though their schemas do not say so.
_UPDATES_STATISTICS = {
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
}
# Views whose schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


def names(text: str) -> frozenset[str]:
    """Return the set of operator names in the text."""
    return frozenset(text.split())


class Operator(NamedTuple):
    """What the schema and tags of an ATen overload say."""

    function: Any
    # Without the overload or an in-place underscore: `add` for `aten.add_.Tensor`.
    name: str
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    outs: tuple[str, ...]
    # A view, or an in-place change of sizes and strides.
    is_view: bool
    is_random: bool
    is_pointwise: bool


@cache
def _operator(function: Any) -> Operator:
    schema, tags = function._schema, function.tags
    name = schema.name.partition("::")[2]
    name = name if name.endswith("__") else name.removesuffix("_")
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return Operator(
        function,
        name,
        tuple(each.name for each in schema.arguments),
        tuple(each.name for each in written),
        tuple(each.name for each in written if each.is_out),
        function.is_view or torch.Tag.inplace_view in tags or name in _UNDECLARED_VIEWS,
        torch.Tag.nondeterministic_seeded in tags,
        torch.Tag.pointwise in tags or name.startswith(("_foreach_", "__i")),
    )


class Call:
    """An ATen operator and its arguments."""

    def __init__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        # An argument that has its default value is missing.
        self.named = dict(zip(op.parameters, args, strict=False), **kwargs)
        self.operands = tensors_in(self.named)
        self.written_names = op.written
        if op.name in _UPDATES_STATISTICS and self.named.get("training", True):
            self.written_names += ("running_mean", "running_var")
        self.written = tensors_in([self.named.get(name) for name in self.written_names])

    def run(self) -> Any:
        return self.op.function(*self.args, **self.kwargs)

    def tensors_except(self, parameters: Sequence[str]) -> list[Tensor]:
        return tensors_in([value for name, value in self.named.items() if name not in parameters])

    def mapped(self, change: Callable[[Any], Any]) -> "Call":
        """Return the call with each argument, or each item of one, changed."""
        return Call(self.op, map_leaves(change, self.args), map_leaves(change, self.kwargs))

    def writes(self, value: Any) -> bool:
        return any(value is target for target in self.written)

    def results(self, returned: Any) -> list[Any]:
        """Return what the call wrote to, and then the rest of what it returned."""
        return [*self.written, *(leaf for leaf in flatten(returned) if not self.writes(leaf))]


Proceed: TypeAlias = Callable[[Call], Any]
# Returns the call's result. The second argument hands a call to the next handler.
Handler: TypeAlias = Callable[[Call, Proceed], Any]


class _Mode(TorchDispatchMode):
    def __init__(self, handlers: Sequence[Handler]) -> None:
        super().__init__()
        self._proceed: Proceed = Call.run
        for handler in reversed(handlers):
            self._proceed = partial(_handle, handler, self._proceed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A mode turns these off, and kernels that conjugate lazily then give wrong values.
        with (
            _SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
            _SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
            _SetExcludeDispatchKeyGuard(DispatchKey.ZeroTensor, False),
        ):
            return self._proceed(Call(_operator(func), args, kwargs or {}))


def _handle(handler: Handler, proceed: Proceed, call: Call) -> Any:
    return handler(call, proceed)


def intercept(handlers: Sequence[Handler]) -> AbstractContextManager[Any]:
    """Return a context in which every ATen call goes through the handlers, first to last."""
    return _Mode(handlers) if handlers else nullcontext()
