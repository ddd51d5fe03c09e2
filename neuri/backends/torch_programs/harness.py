"""Running a PyTorch program and recording what it did. Importing this does not import torch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from neuri.abstract.program_result import ProgramResult, Variant

_SEED = 0
_PLAIN = Variant()


def run_program(
    fn: Any, inputs: Callable[[], Any], variant: Variant = _PLAIN, device: str = "cpu"
) -> ProgramResult:
    """Call a function or module on `inputs()`, or on each of them in turn if that is a list.

    Only the default variant suits a compiled `fn`. A module's state is put back afterwards.
    """
    import torch

    from neuri.backends.torch_programs.audit import Audit, UndefinedBehaviour
    from neuri.backends.torch_programs.calls import record_call
    from neuri.backends.torch_programs.contiguous import on_contiguous_copies
    from neuri.backends.torch_programs.dispatch import Handler, intercept
    from neuri.backends.torch_programs.float64 import Float64
    from neuri.backends.torch_programs.noise import Noise
    from neuri.backends.torch_programs.nondeterminism import Randomness, UninitialisedMemory
    from neuri.backends.torch_programs.tensors import moved, tensors_in

    memory, randomness, float64 = UninitialisedMemory(), Randomness(), Float64()
    state = []
    if isinstance(fn, torch.nn.Module):
        if device != "cpu":
            fn.to(device)
        state = [*fn.parameters(), *fn.buffers()]

    _seed(device)
    with intercept([memory] if variant.audit else []):
        made = inputs()
    calls = made if isinstance(made, list) else [made]
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    if device != "cpu":
        calls = moved(calls, device)

    handlers: list[Handler] = [Audit(), randomness, memory] if variant.audit else []
    if variant.noise:
        handlers.append(noise := Noise(variant.noise))
    if variant.float64:
        handlers.append(float64)
    if variant.contiguous:
        handlers.append(on_contiguous_copies)
    context: AbstractContextManager[Any] = nullcontext()
    if variant.noise > 0:
        context = _new_memory_filled()
    if variant.decomposed:
        from torch._dispatch.python import enable_python_dispatcher

        from neuri.backends.torch_programs.decomposed import Decomposed

        handlers.append(Decomposed())
        context = enable_python_dispatcher()

    def read(tensor: Any) -> Any:
        memory.check(tensor, "a result holds")
        return float64.widened(tensor) if variant.float64 else tensor

    with _restoring(state), context, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if variant.noise:
            noise.perturb_inputs([*tensors_in(calls), *state])
        _seed(device)
        try:
            results = [record_call(fn, arguments, handlers, read) for arguments in calls]
        except UndefinedBehaviour as reason:
            return ProgramResult([], undefined=str(reason))
    # A composite operator resizes `out` before any handler sees it. Only its warning tells.
    if variant.audit and any("elements was resized" in str(each.message) for each in warned):
        return ProgramResult([], undefined="an out= call resizes its target")
    return ProgramResult(results, nondeterministic=randomness.reason or memory.reason)


def _seed(device: str) -> None:
    import torch

    if device == "cpu":
        # Much faster than seeding every kind of device.
        torch.default_generator.manual_seed(_SEED)
    else:
        torch.manual_seed(_SEED)


@contextmanager
def _new_memory_filled() -> Iterator[None]:
    """Fill new tensors with NaN, which shows the elements that a kernel leaves unwritten."""
    import torch

    # The public switch imports Inductor, and changes its settings too.
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


@contextmanager
def _restoring(tensors: list[Any]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            if not tensor.equal(values):
                tensor.data.copy_(values)
