"""Converting tensors to plain data and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from neuri.abstract.samples import SampleTensor

# The dtypes whose data can be stored.
DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool"),
)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _stored_as(dtype: str) -> Any:
    return np.dtype("float32" if dtype == "bfloat16" else dtype).newbyteorder("<")


def is_dense(tensor: Any) -> bool:
    """Whether it is an ordinary strided tensor on the CPU."""
    import torch

    return bool(tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_nested)


def tensors_in(value: Any) -> list[Any]:
    """List the tensors in nested tuples, lists and dicts."""
    import torch

    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def check_storable(tensor: Any) -> None:
    """Raise ValueError if plain data cannot hold the tensor."""
    if not is_dense(tensor):
        raise ValueError("a tensor is sparse, nested or not on the CPU")
    if dtype_name(tensor.dtype) not in DTYPES:
        raise ValueError(f"a tensor has the dtype {tensor.dtype}")


def stored(tensor: Any) -> SampleTensor:
    check_storable(tensor)
    dtype = dtype_name(tensor.dtype)
    values = tensor.detach().float() if dtype == "bfloat16" else tensor
    data = values.numpy(force=True).astype(_stored_as(dtype), copy=False).tobytes()
    return SampleTensor(dtype, tuple(tensor.shape), data)


def rebuilt(sample: SampleTensor) -> Any:
    """Make a contiguous tensor that owns a copy of the data."""
    import torch

    flat = torch.from_numpy(np.frombuffer(sample.data, _stored_as(sample.dtype)).copy())
    return torch.empty(sample.shape, dtype=getattr(torch, sample.dtype)).copy_(
        flat.reshape(sample.shape)
    )
