"""The audit: stopping a program at a call whose behaviour PyTorch does not define."""

from typing import Any

import torch

from neuri.backends.torch_programs.dispatch import Call, Proceed, names
from neuri.backends.torch_programs.overlap import coincide, overlap, overlaps_itself
from neuri.backends.torch_programs.preconditions import broken_precondition
from neuri.backends.torch_programs.tensors import Tensor, tensors_in

# Elementwise, though not tagged so.
_ELEMENTWISE = names("copy fill masked_fill floor_divide where")


class UndefinedBehaviour(Exception):
    """The program did something for which no result and no error is right."""


class Audit:
    """A handler that raises UndefinedBehaviour, before the call if it can: some of them crash."""

    def __init__(self) -> None:
        # A compiler writes to a view by writing to all that it is a view of.
        self._views_of_overlap: dict[int, Tensor] = {}

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        try:
            reason = broken_precondition(call) or self._bad_write(call)
        except (RuntimeError, IndexError, ValueError):
            # The operator's own error says more.
            proceed(call)
            reason = "has operands that do not fit together, which eager mode does not check"
        if reason:
            raise UndefinedBehaviour(f"{call.op.name} {reason}")
        if call.op.is_view:
            inherits = any(map(self._has_overlap, call.operands[:1]))
            returned = proceed(call)
            if inherits:
                self._views_of_overlap |= {id(view): view for view in tensors_in(returned)}
            return returned

        shapes = [target.shape for target in call.written]
        returned = proceed(call)
        for target, shape in zip(call.written, shapes, strict=True):
            if target.shape != shape and (shape.numel() or not call.op.outs):
                raise UndefinedBehaviour(f"{call.op.name} resizes its target")
        return returned

    def _has_overlap(self, tensor: Tensor) -> bool:
        return id(tensor) in self._views_of_overlap or overlaps_itself(tensor)

    def _bad_write(self, call: Call) -> str:
        if call.op.is_view or not call.written:
            return ""
        if call.op.outs and torch.is_grad_enabled() and any(x.requires_grad for x in call.operands):
            return "has out= and an operand that requires a gradient"
        is_elementwise = call.op.is_pointwise or call.op.name in _ELEMENTWISE
        read = call.tensors_except(call.written_names)
        for at, target in enumerate(call.written):
            if self._has_overlap(target):
                return "writes to a tensor with internal overlap"
            if any(overlap(target, other) for other in call.written[:at]):
                return "writes twice to the same memory"
            for other in read:
                if overlap(target, other) and not (is_elementwise and coincide(target, other)):
                    return "writes to memory that another operand reads"
        return ""
