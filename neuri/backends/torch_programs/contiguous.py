"""The contiguous variant: values computed on contiguous copies, with the usual strides."""

from typing import Any

import torch

from neuri.backends.torch_programs.dispatch import Call, Proceed
from neuri.backends.torch_programs.operator_groups import ADDRESS_STORAGE, READ_NO_VALUES
from neuri.backends.torch_programs.overlap import overwrite
from neuri.backends.torch_programs.tensors import has_memory

_UNCHANGED = ADDRESS_STORAGE | READ_NO_VALUES | {"clone", "copy"}


def on_contiguous_copies(call: Call, proceed: Proceed) -> Any:
    """Make the call, and overwrite its results with those of the call on contiguous copies."""
    op = call.op
    if op.is_view or op.is_random or op.name in _UNCHANGED:
        return proceed(call)
    if not any(has_memory(x) and not x.is_contiguous() for x in call.operands):
        return proceed(call)
    if any(x.layout is not torch.strided for x in call.operands):
        return proceed(call)

    def copy(value: Any) -> Any:
        if call.writes(value):
            return value.clone(memory_format=torch.contiguous_format)
        return value.contiguous() if has_memory(value) else value

    twin = call.mapped(copy)
    returned = proceed(call)
    try:
        values = twin.results(proceed(twin))
    except RuntimeError:
        return returned
    for result, value in zip(call.results(returned), values, strict=False):
        overwrite(result, value)
    return returned
