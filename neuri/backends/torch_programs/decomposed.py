"""The decomposed variant: eager mode with torch.compile's decompositions and fake kernels.

It compiles nothing and takes milliseconds. Where it differs from eager mode, the compiler is likely
to differ too.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import fallbacks
from torch._subclasses import fake_tensor

from neuri.backends.torch_programs.dispatch import Call, Proceed, intercept
from neuri.backends.torch_programs.tensors import Tensor, tensors_in

# Dynamo breaks the graph on these.
_UNTRACEABLE = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


class WrongFake(Exception):
    """A fake kernel describes a result otherwise than the real kernel makes it."""


@cache
def _fake_mode() -> Any:
    return fake_tensor.FakeTensorMode()


def _fake(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)


def _fake_results(call: Call) -> list[Tensor] | None:
    """Return the call's results on fake tensors, or None if they depend on values."""
    with suppress(*_UNTRACEABLE), _fake_mode():
        return tensors_in(call.mapped(_fake).run())
    return None


def _description(tensor: Tensor, with_strides: bool) -> tuple[Any, ...]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True) if with_strides else ()
    return tensor.dtype, tensor.shape, [step for size, step in pairs if size > 1 and tensor.numel()]


class Decomposed:
    """A handler that runs Inductor's decomposition of a call, and checks its fake kernel."""

    def __init__(self) -> None:
        self._table = select_decomp_table()
        self._active: list[Any] = []

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        function = call.op.function
        # Inductor runs the real kernel of a fallback, and asserts the fake kernel's strides.
        is_fallback = function in fallbacks and function not in self._table
        is_checked = (is_fallback or not self._active) and not call.op.is_view
        fakes = _fake_results(call) if is_checked else None
        if (returned := self._decomposed(call)) is NotImplemented:
            returned = proceed(call)
        for fake, real in zip(fakes or (), tensors_in(returned), strict=False):
            if _description(fake, is_fallback) != _description(real, is_fallback):
                raise WrongFake(call.op.name)
        return returned

    def _decomposed(self, call: Call) -> Any:
        function = call.op.function
        if function not in self._table or function in self._active:
            return NotImplemented
        if call.written or call.op.is_view:
            return NotImplemented
        self._active.append(function)
        try:
            with intercept([self]):
                return self._table[function](*call.args, **call.kwargs)
        finally:
            self._active.pop()
