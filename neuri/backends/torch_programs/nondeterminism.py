"""Noticing that a program's values depend on random numbers or on uninitialised memory."""

from typing import Any

import numpy as np
import torch

from neuri.backends.torch_programs.dispatch import Call, Proceed, names
from neuri.backends.torch_programs.operator_groups import READ_NO_VALUES, UNINITIALISED
from neuri.backends.torch_programs.overlap import byte_offsets
from neuri.backends.torch_programs.tensors import Tensor, has_memory, storage_id

# In place, they write all of their first operand and read none of it.
_OVERWRITE = names("""
    copy fill zero uniform normal random bernoulli exponential geometric cauchy log_normal
""")
# With beta=0, they ignore their first operand.
_SCALE_BY_BETA = names("addmm addmv addbmm baddbmm addr")


class Randomness:
    """A handler that sets `reason` when a call advances a random generator."""

    reason = ""

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        if self.reason or not call.op.is_random:
            return proceed(call)
        before = _generator_states(call)
        returned = proceed(call)
        if not before.equal(_generator_states(call)):
            self.reason = f"{call.op.name} draws random numbers"
        return returned


def _generator_states(call: Call) -> Tensor:
    states = [(call.named.get("generator") or torch.default_generator).get_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return torch.cat(states)


class UninitialisedMemory:
    """A handler that tracks the bytes not yet written, and sets `reason` when one is read."""

    def __init__(self) -> None:
        self.reason = ""
        # The storage, held so that its id is not used again, and a mask of its unwritten bytes.
        self._unwritten: dict[int, tuple[Any, Any]] = {}

    def check(self, tensor: Tensor, subject: str) -> None:
        """Set `reason`, which starts with `subject`, if part of the tensor is uninitialised."""
        if not self.reason and self._is_tracked(tensor) and self._mask_of(tensor).any():
            self.reason = f"{subject} uninitialised memory"

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        name = call.op.name
        if name in ("resize", "resize_as"):
            return self._resize(call, proceed)
        if self._unwritten and not call.op.is_view:
            if name == "copy" and call.written and self._is_tracked(call.args[0]):
                return self._copy(call, proceed)
            for operand in _read_by(call):
                self.check(operand, f"{name} reads")
        returned = proceed(call)
        if name in UNINITIALISED:
            if has_memory(returned):
                self._mask(returned, unwritten=True)[byte_offsets(returned)] = True
        elif not call.op.is_view:
            for target in filter(self._is_tracked, call.written):
                self._mask(target)[byte_offsets(target)] = False
        return returned

    def _is_tracked(self, tensor: Tensor) -> bool:
        return (
            bool(self._unwritten) and has_memory(tensor) and storage_id(tensor) in self._unwritten
        )

    def _mask(self, tensor: Tensor, unwritten: bool = False) -> Any:
        """Return the mask of the tensor's storage. Bytes that it lacked are as `unwritten` says."""
        storage, key = tensor.untyped_storage(), storage_id(tensor)
        _, mask = self._unwritten.get(key, (None, np.zeros(0, dtype=bool)))
        if mask.size < storage.nbytes():
            mask = np.concatenate([mask, np.full(storage.nbytes() - mask.size, unwritten)])
            self._unwritten[key] = storage, mask
        return mask

    def _mask_of(self, tensor: Tensor) -> Any:
        return self._mask(tensor)[byte_offsets(tensor)].any(axis=-1, keepdims=True)

    def _copy(self, call: Call, proceed: Proceed) -> Any:
        """Copy the mask with the values: circular padding copies corners before it fills them."""
        target, source = call.args[:2]
        returned = proceed(call)
        unwritten = self._mask_of(source) if self._is_tracked(source) else False
        self._mask(target)[byte_offsets(target)] = unwritten
        return returned

    def _resize(self, call: Call, proceed: Proceed) -> Any:
        """Count as unwritten whatever a resized tensor gains: a compiler need not keep it."""
        target = call.args[0]
        before = byte_offsets(target) if has_memory(target) else []
        returned = proceed(call)
        if has_memory(target) and (gained := np.setdiff1d(byte_offsets(target), before)).size:
            self._mask(target)[gained] = True
        return returned


def _read_by(call: Call) -> list[Tensor]:
    name = call.op.name
    if name in READ_NO_VALUES:
        return []
    ignores_first = name in ("fill", "zero", "copy") or (
        name in _OVERWRITE and not call.op.outs and call.written
    )
    if ignores_first or (name in _SCALE_BY_BETA and call.named.get("beta") == 0):
        return call.tensors_except(["self", *call.op.outs])
    # RReLU fills its noise, and its backward pass reads it only if it did.
    return call.tensors_except(["noise", *call.op.outs])
