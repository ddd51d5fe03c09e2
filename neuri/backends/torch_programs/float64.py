"""The float64 variant, by shadow execution.

The program keeps its own tensors, so its dtypes, aliasing and writes are as usual. Each storage of
narrower floats has a float64 shadow, and each call is made on the shadows too.
"""

from typing import Any

import torch

from neuri.backends.torch_programs.dispatch import Call, Proceed
from neuri.backends.torch_programs.operator_groups import UNINITIALISED
from neuri.backends.torch_programs.overlap import overwrite
from neuri.backends.torch_programs.tensors import (
    Tensor,
    has_memory,
    is_inexact,
    storage_id,
    viewed_like,
    whole_storage,
)


def _wide(dtype: Any) -> Any:
    if not is_inexact(dtype):
        return dtype
    return torch.complex128 if dtype.is_complex else torch.float64


class Float64:
    """A handler that computes every float in float64. `widened` gives a tensor's precise values."""

    def __init__(self) -> None:
        # By storage and real dtype: the storage, held so that its id stays its own, and its shadow.
        self._shadows: dict[tuple[int, Any], tuple[Any, Tensor]] = {}

    def widened(self, tensor: Tensor) -> Tensor:
        dtype = _wide(tensor.dtype)
        if dtype == tensor.dtype or not has_memory(tensor):
            return tensor.to(dtype)
        real = tensor.dtype.to_real()
        key, narrow = (storage_id(tensor), real), whole_storage(tensor, real)
        _, shadow = self._shadows.get(key, (None, None))
        if shadow is None or shadow.shape != narrow.shape:
            shadow = narrow.double()
            self._shadows[key] = tensor.untyped_storage(), shadow
        else:
            # Some writes pass the shadow by, such as those through a view of another dtype.
            shadow.copy_(shadow.where(shadow.to(real) == narrow, narrow.double()))
        return viewed_like(whole_storage(shadow, dtype), tensor)

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        if call.op.is_view or call.op.is_random or call.op.name in UNINITIALISED:
            return proceed(call)

        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                wide = self.widened(value)
                return wide.clone() if call.writes(value) else wide
            return _wide(value) if isinstance(value, torch.dtype) else value

        twin = call.mapped(widen)
        returned = proceed(call)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            precise = proceed(twin)
        except RuntimeError:
            return returned
        finally:
            torch.set_default_dtype(default)
        if isinstance(returned, (int, float, complex)):
            return precise
        if isinstance(returned, torch.Tensor) and returned.shape != precise.shape:
            return returned if call.written else precise.to(returned.dtype)
        for result, value in zip(call.results(returned), twin.results(precise), strict=False):
            if overwrite(result, value) and _wide(result.dtype) != result.dtype:
                self.widened(result).copy_(value)
        return returned
