"""Writing how a function's tensors lie in memory: their strides, and what storage they share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from neuri.abstract.samples import SampleTensor
from neuri.backends.torch_calls.tensors import check_storable, rebuilt, stored

# Storage is cut only at multiples of this many elements, so that alignment stays as it was.
_ALIGNMENT = 64


class Snapshot(NamedTuple):
    """A tensor as it was before the function could write to it."""

    # Has its strides and offset, in a copy of its storage.
    tensor: Any
    # Equal for those that share storage.
    storage: int
    # What gives it its conjugate bit and its gradient, such as `.requires_grad_()`.
    suffix: str


def snapshot(tensor: Any, storages: dict[int, Any]) -> Snapshot:
    """Copy a tensor. `storages` holds the copies made so far, by the address of the original."""
    import torch

    check_storable(tensor)
    storage = tensor.untyped_storage()
    key = storage.data_ptr() if tensor.numel() else id(tensor)
    if key not in storages:
        storages[key] = storage.clone()
    copy = torch.empty(0, dtype=tensor.dtype)
    copy.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
    suffix = ".conj()" if tensor.is_conj() else ""
    if tensor.requires_grad:
        suffix += ".requires_grad_()" if tensor.is_leaf else ".requires_grad_().clone()"
    return Snapshot(copy, key, suffix)


def _layouts(tensor: Any) -> Iterator[str]:
    """Yield the usual ways to give strides to a contiguous tensor, as text to follow its name."""
    yield ""
    if tensor.ndim in (4, 5):
        yield f".contiguous(memory_format=torch.channels_last{'_3d' if tensor.ndim == 5 else ''})"
    if tensor.ndim > 1:
        yield ".mT.contiguous().mT"
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    back = [order.index(axis) for axis in range(tensor.ndim)]
    yield f".permute({order}).contiguous().permute({back})"
    index = ", ".join(":" if stride else ":1" for stride in tensor.stride())
    for copy in ("", ".contiguous()"):
        yield f"[{index}]{copy}.expand({', '.join(map(str, tensor.shape))})"


def _strides(tensor: Any) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _layout(tensor: Any) -> str | None:
    """Return the usual way that gives this tensor's strides, if one does."""
    import torch

    if not tensor.numel():
        return ""
    scope = {"torch": torch, "x": rebuilt(stored(tensor))}
    found = (t for t in _layouts(tensor) if _strides(eval(f"x{t}", scope)) == _strides(tensor))
    return None if tensor.storage_offset() else next(found, None)


def _end(tensor: Any) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps) + 1)


def _constant(data: SampleTensor, constants: dict[str, SampleTensor]) -> str:
    name = f"c{len(constants)}"
    constants[name] = data
    return name


def _views(tensors: Mapping[str, Any], constants: dict[str, SampleTensor]) -> dict[str, str]:
    """Write tensors that share storage as views of one new constant."""
    first, *others = tensors.values()
    if any(other.dtype != first.dtype for other in others):
        raise ValueError("tensors of different dtypes share storage")
    start = min(tensor.storage_offset() for tensor in tensors.values()) // _ALIGNMENT * _ALIGNMENT
    length = max(map(_end, tensors.values())) - start
    base = _constant(stored(first.as_strided((length,), (1,), start)), constants)
    return {
        name: f"{base}.as_strided({tuple(t.shape)}, {t.stride()}, {t.storage_offset() - start})"
        for name, t in tensors.items()
    }


def expressions(
    snapshots: Mapping[str, Snapshot],
    inputs: Mapping[str, SampleTensor],
    constants: dict[str, SampleTensor],
) -> dict[str, str]:
    """Write one call's item of `Trace.arguments`, adding to `constants` the data that it needs."""
    groups: dict[int, dict[str, Any]] = {}
    for name, taken in snapshots.items():
        groups.setdefault(taken.storage, {})[name] = taken.tensor
    texts: dict[str, str] = {}
    for group in groups.values():
        (name, first), *others = group.items()
        layout = _layout(first)
        is_one_tensor = layout == "" and all(first.is_set_to(other) for _, other in others)
        if layout is None or (others and not is_one_tensor):
            texts |= _views(group, constants)
        else:
            data = stored(first)
            base = name if data == inputs[name] else _constant(data, constants)
            texts |= dict.fromkeys(group, base + layout)
    texts = {name: texts[name] + taken.suffix for name, taken in snapshots.items()}
    return {name: text for name, text in texts.items() if text != name}
