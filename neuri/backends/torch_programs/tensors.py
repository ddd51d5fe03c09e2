"""Finding, copying and moving the tensors in nested Python values."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from neuri.backends._pytorch import as_array

Tensor: TypeAlias = Any


def flatten(value: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in flatten(item)]
    return [value]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, torch.Tensor)]


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_leaves(change, item) for item in value)
    return change(value)


def has_memory(value: Any) -> bool:
    """Whether this is a strided tensor with at least one element in memory."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and value.numel() > 0
        and not (value.is_nested or value.is_meta or value.is_quantized or value._is_zerotensor())
    )


def is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def storage_id(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage for as long as that lives."""
    return int(tensor.untyped_storage()._cdata)


def share_storage(one: Tensor, other: Tensor) -> bool:
    return has_memory(one) and has_memory(other) and storage_id(one) == storage_id(other)


def whole_storage(tensor: Tensor, dtype: Any) -> Tensor:
    """Return all of the tensor's storage as a vector of the dtype."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def viewed_like(vector: Tensor, tensor: Tensor) -> Tensor:
    """Return the view of a vector that the tensor is of its own storage."""
    view = vector.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def moved(value: Any, device: str) -> Any:
    """Return the value with its tensors on the device, keeping strides and shared storage."""
    storages: dict[int, Tensor] = {}
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if not has_memory(tensor):
            return tensor.detach().to(device)
        if (key := storage_id(tensor)) not in storages:
            storages[key] = whole_storage(tensor, torch.uint8).to(device)
        return viewed_like(whole_storage(storages[key], tensor.dtype), tensor).detach()

    for tensor in tensors_in(value):
        copies[id(tensor)] = copy(tensor).requires_grad_(tensor.requires_grad)
    return map_leaves(lambda leaf: copies.get(id(leaf), leaf), value)


def snapshot(tensor: Tensor) -> Any:
    """Return a NumPy copy of the tensor's values."""
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise NotImplementedError("nested, quantized and meta tensors cannot be compared")
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    return as_array(tensor).copy()
