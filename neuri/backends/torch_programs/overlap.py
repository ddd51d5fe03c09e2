"""Exact tests of which memory tensors cover."""

from typing import Any

import numpy as np

from neuri.backends.torch_programs.tensors import Tensor, has_memory, share_storage


def offsets(shape: Any, strides: Any, start: int) -> Any:
    """Return the storage offset of each element, as a vector."""
    found = np.array([start], dtype=np.int64)
    for size, stride in zip(shape, strides, strict=True):
        found = (found[:, None] + np.arange(size) * stride).ravel()
    return found


def element_offsets(tensor: Tensor) -> Any:
    return offsets(tensor.shape, tensor.stride(), tensor.storage_offset())


def byte_offsets(tensor: Tensor) -> Any:
    """Return the offsets of the tensor's bytes, with a last axis for those of one element."""
    width = tensor.element_size()
    return element_offsets(tensor).reshape(*tensor.shape, 1) * width + np.arange(width)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements of the tensor are at one address."""
    if not has_memory(tensor) or tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(stride == 0 or np.unique(element_offsets(tensor)).size < tensor.numel())
        reach += stride * (size - 1)
    return False


def overlap(one: Tensor, other: Tensor) -> bool:
    return share_storage(one, other) and bool(np.isin(byte_offsets(one), byte_offsets(other)).any())


def coincide(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors on one storage have each element at the same address."""
    return np.array_equal(byte_offsets(one), byte_offsets(other))


def overwrite(result: Any, value: Tensor) -> bool:
    """Copy the value into the result if that is a tensor that can hold it, and say whether."""
    fits = has_memory(result) and has_memory(value) and result.shape == value.shape
    if not fits or overlaps_itself(result):
        return False
    result.copy_(value)
    return True
