"""The noise variant: floats moved by a few units in the last place, as other rounding would."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from neuri.backends.torch_programs.dispatch import Call, Proceed
from neuri.backends.torch_programs.operator_groups import (
    COPY_VALUES,
    EXACT,
    INTERPOLATE,
    SUBTRACT_MEAN,
)
from neuri.backends.torch_programs.overlap import overwrite
from neuri.backends.torch_programs.tensors import (
    Tensor,
    has_memory,
    is_inexact,
    storage_id,
    whole_storage,
)

# The most that a result moves, in units in the last place. Half-precision kernels compute in
# float32 and round once, so they are never as far out.
_ULPS, _HALF_ULPS = 4, 2
_INPUT_ULPS = 2


class Noise:
    """A handler that perturbs computed floats by a function of their value and the seed."""

    def __init__(self, seed: int) -> None:
        self._sign = 1.0 if seed > 0 else -1.0
        self._key = np.random.default_rng(abs(seed)).integers(2**64, dtype=np.uint64)

    def perturb_inputs(self, tensors: Iterable[Tensor]) -> None:
        """Perturb floats in place, once for each storage.

        Whole numbers stay, unless they have a gradient: they often put a function at a kink.
        """
        for tensor in {storage_id(x): x for x in tensors if _holds_floats(x)}.values():
            stored = whole_storage(tensor, tensor.dtype.to_real())
            values = stored.double()
            # Beyond 1 / eps every float is whole, and sums of them round.
            whole = (values == values.round()) & (values.abs() * torch.finfo(stored.dtype).eps < 1)
            whole &= not tensor.requires_grad
            stored.copy_(values.where(whole, self._moved(stored, _INPUT_ULPS)))

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        if call.op.is_view:
            return proceed(call)
        if call.op.name in SUBTRACT_MEAN:
            data = call.named.get("input", call.args[0])
            call = call.mapped(lambda value: self._spread(value) if value is data else value)
        returned = proceed(call)
        if call.op.name in INTERPOLATE and not is_inexact(returned.dtype):
            limits = torch.iinfo(returned.dtype)
            overwrite(returned, (returned.long() + self._sign).clamp(limits.min, limits.max))
        for result in filter(_holds_floats, call.results(returned)):
            if _is_copied(call, result):
                continue
            values = result.resolve_conj().resolve_neg()
            parts = torch.view_as_real(values) if result.is_complex() else values
            ulps = _ULPS if parts.element_size() > 2 else _HALF_ULPS
            parts = parts.double() if _is_exact(call) else self._moved(parts, ulps)
            unsigned = (parts == 0) | parts.isnan()
            parts = parts.copysign(self._sign).where(unsigned, parts).contiguous()
            overwrite(result, torch.complex(*parts.unbind(-1)) if result.is_complex() else parts)
        return returned

    def _spread(self, tensor: Tensor) -> Tensor:
        """Return a copy in which equal elements differ, as they do from their rounded mean."""
        if not _holds_floats(tensor) or tensor.is_complex() or tensor.element_size() < 4:
            return tensor
        positions = np.arange(tensor.numel(), dtype=np.uint64)
        return tensor.clone().copy_(self._moved(tensor, _INPUT_ULPS, positions))

    def _moved(self, tensor: Tensor, ulps: int, keys: Any = None) -> Tensor:
        """Return the values in float64, each moved by 1 to `ulps` units as its key says."""
        values = tensor.detach().double().cpu().resolve_neg().contiguous().numpy().ravel()
        bits = _hash((values.view(np.uint64) if keys is None else keys) ^ self._key)
        steps = (1 + (bits >> 1) % ulps) * np.where(bits & 1, self._sign, -self._sign)
        limits = torch.finfo(tensor.dtype)
        with np.errstate(all="ignore"):
            unit = np.ldexp(limits.eps / 2, np.frexp(np.maximum(np.abs(values), limits.tiny))[1])
            moved = np.where(values == 0, values, values + steps * unit)
        return torch.from_numpy(moved).view(tensor.shape).to(tensor.device)


def _hash(bits: Any) -> Any:
    """Mix 64-bit integers by multiplying and folding."""
    for _ in range(3):
        bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return bits >> 32


def _holds_floats(value: Any) -> bool:
    return has_memory(value) and is_inexact(value.dtype)


def _narrows(call: Call, result: Tensor) -> bool:
    """Whether the call is a cast that may round."""
    source = call.args[1 if call.op.name == "copy" else 0]
    if not isinstance(source, torch.Tensor):
        return False
    if not is_inexact(source.dtype):
        return bool((source.double() != torch.real(result).double()).any())
    return bool(torch.finfo(result.dtype).eps > torch.finfo(source.dtype).eps)


def _is_copied(call: Call, result: Tensor) -> bool:
    if call.op.name in ("_to_copy", "copy"):
        return not _narrows(call, result)
    accumulates = call.named.get("accumulate") or call.named.get("reduce")
    return call.op.name in COPY_VALUES and not accumulates


def _is_exact(call: Call) -> bool:
    if call.op.name == "round":
        return not call.named.get("decimals")
    # Backward passes find the extreme element by comparing the operand with the result.
    selects = call.named.get("reduce") in ("amin", "amax") or (
        call.op.name == "linalg_vector_norm" and abs(call.named.get("ord", 2)) == np.inf
    )
    return (selects or call.op.name in EXACT) and not any(x.is_complex() for x in call.operands)
