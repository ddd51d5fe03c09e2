"""What operators demand of their operands' values, where eager mode may not check it."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch

from neuri.backends.torch_programs.dispatch import Call
from neuri.backends.torch_programs.overlap import element_offsets, offsets
from neuri.backends.torch_programs.tensors import Tensor, has_memory, is_inexact

_Check = Callable[[Call], str]
_CHECKS: dict[str, list[_Check]] = {}
_OUT_OF_RANGE = "has an index out of range"


def broken_precondition(call: Call) -> str:
    """Say what is wrong with the call's operands, or return nothing. An invalid call may raise."""
    checks = _CHECKS.get(call.op.name)
    if not checks or any(x.layout is not torch.strided or x.is_meta for x in call.operands):
        return ""
    return next(filter(None, (check(call) for check in checks)), "")


def _checks(operators: str) -> Callable[[_Check], _Check]:
    def register(check: _Check) -> _Check:
        for name in operators.split():
            _CHECKS.setdefault(name, []).append(check)
        return check

    return register


def _is_integer(dtype: Any) -> bool:
    return not is_inexact(dtype) and dtype != torch.bool


def _outside(values: Any, low: int, end: int) -> bool:
    """Whether any of the integers is below `low`, or at or above `end`."""
    if not isinstance(values, torch.Tensor):
        return not low <= values < end
    values = values.long()
    return values.numel() > 0 and not low <= int(values.min()) <= int(values.max()) < end


def _bad_cast(source: Any, dtype: Any) -> str:
    if dtype is None or not _is_integer(dtype) or not has_memory(source):
        return ""
    if not is_inexact(source.dtype):
        return ""
    whole, limits = torch.real(source).double().trunc(), torch.iinfo(dtype)
    if ((whole >= float(limits.min)) & (whole < float(limits.max + 1))).all():
        return ""
    return f"casts NaN or a float out of range to {str(dtype).removeprefix('torch.')}"


@_checks("_to_copy sum nansum prod cumsum cumprod")
def _cast_of_operand(call: Call) -> str:
    target = call.named.get("out")
    return _bad_cast(call.args[0], call.named.get("dtype") if target is None else target.dtype)


@_checks("linspace logspace")
def _cast_of_steps(call: Call) -> str:
    target = call.named.get("out")
    dtype = call.named.get("dtype") if target is None else target.dtype
    ends = torch.stack([torch.as_tensor(end).real.double() for end in call.args[:2]])
    if call.op.name == "logspace":
        base = call.named.get("base")
        ends = (10.0 if base is None else base) ** torch.linspace(*ends, call.args[2]).double()
    return _bad_cast(ends, dtype)


@_checks("copy fill select_scatter slice_scatter diagonal_scatter as_strided_scatter")
def _cast_to_target(call: Call) -> str:
    return _bad_cast(call.args[1], call.args[0].dtype)


@_checks("""
    bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ __ilshift__ __irshift__
""")
def _shift(call: Call) -> str:
    dtype = torch.result_type(*call.args[:2])
    if _is_integer(dtype) and _outside(call.args[1], 0, 8 * dtype.itemsize):
        return "shifts by a negative amount, or by the width or more"
    return ""


@_checks("div floor_divide remainder fmod")
def _integer_division(call: Call) -> str:
    if call.op.name == "div" and call.named.get("rounding_mode") is None:
        return ""
    if not _is_integer(dtype := torch.result_type(*call.args[:2])):
        return ""
    dividend, divisor = (torch.as_tensor(value).to(dtype) for value in call.args[:2])
    if dividend.numel() and (divisor == 0).any():
        return "divides an integer by zero"
    if dtype.is_signed and ((dividend == torch.iinfo(dtype).min) & (divisor == -1)).any():
        return "divides the lowest integer by -1"
    return ""


@_checks("gcd lcm")
def _common_divisor(call: Call) -> str:
    dtype = torch.result_type(*call.args[:2])
    if _is_integer(dtype) and dtype.is_signed:
        lowest = torch.iinfo(dtype).min
        if any((operand.to(dtype) == lowest).any() for operand in call.args[:2]):
            return "takes the magnitude of the lowest integer"
    return ""


@_checks("pow")
def _integer_power(call: Call) -> str:
    if _is_integer(torch.result_type(*call.args[:2])) and _outside(call.args[1], 0, 2**63):
        return "raises an integer to a negative power"
    return ""


@_checks("""
    gather index_select index_add index_copy index_fill index_reduce scatter scatter_add
    scatter_reduce
""")
def _index_along_axis(call: Call) -> str:
    data, axis, index = call.args[:3]
    size = data.shape[axis] if data.dim() else 1
    return (
        _OUT_OF_RANGE if _outside(index, -size if call.op.name == "index_fill" else 0, size) else ""
    )


@_checks("index _unsafe_index index_put _unsafe_index_put _index_put_impl")
def _indices(call: Call) -> str:
    shape, axis = call.args[0].shape, 0
    for index in call.args[1]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            axis += index.dim()
            continue
        if index is not None and _outside(index, -shape[axis], shape[axis]):
            return _OUT_OF_RANGE
        axis += 1
    return ""


@_checks("take put")
def _flat_index(call: Call) -> str:
    size = call.args[0].numel()
    return _OUT_OF_RANGE if _outside(call.args[1], -size, size) else ""


@_checks("embedding _embedding_bag _embedding_bag_forward_only")
def _rows(call: Call) -> str:
    table, index = call.args[:2]
    if _outside(index, 0, len(table)):
        return _OUT_OF_RANGE
    starts = call.named.get("offsets")
    if starts is not None and (_outside(starts, 0, index.numel() + 1) or (starts.diff() < 0).any()):
        return "has offsets that are out of order or out of range"
    return ""


@_checks("""
    max_pool2d_with_indices_backward adaptive_max_pool2d_backward fractional_max_pool2d_backward
    max_pool3d_with_indices_backward adaptive_max_pool3d_backward fractional_max_pool3d_backward
""")
def _pooling_indices(call: Call) -> str:
    size = prod(call.named["self"].shape[-2 if "2d" in call.op.name else -3 :])
    return _OUT_OF_RANGE if _outside(call.named["indices"], 0, size) else ""


@_checks("max_pool2d_with_indices max_pool3d_with_indices")
def _pooling_windows(call: Call) -> str:
    data, rest = call.args[0], call.args[1:]
    if not data.is_floating_point():
        data = data.float()
    options = {key: value for key, value in call.kwargs.items() if key not in call.op.outs}
    maxima, _ = call.op.function.overloadpacket(torch.zeros_like(data), *rest, **options)
    return "has a window that holds only padding" if maxima.isinf().any() else ""


@_checks("""
    grid_sampler_2d grid_sampler_3d nll_loss_forward nll_loss2d_forward mse_loss huber_loss
    smooth_l1_loss soft_margin_loss multi_margin_loss multilabel_margin_loss_forward
    binary_cross_entropy binary_cross_entropy_with_logits _embedding_bag _embedding_bag_forward_only
""")
def _enumerations(call: Call) -> str:
    for name in ("interpolation_mode", "padding_mode", "reduction", "mode"):
        if _outside(call.named.get(name, 0), 0, 3):
            return f"has a number for {name} that stands for nothing"
    return ""


@_checks("""
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update
""")
def _batch_statistics(call: Call) -> str:
    data, names = call.args[0], ("weight", "bias", "running_mean", "running_var")
    given = [call.named[name] for name in names if call.named.get(name) is not None]
    if any(each.shape != data.shape[1:2] for each in given):
        return "has a parameter whose length is not the number of channels"
    if call.named.get("training") and data.numel() == data.shape[1]:
        return "takes the variance of one value for each channel"
    return ""


@_checks("native_group_norm")
def _stated_sizes(call: Call) -> str:
    shape, stated = call.args[0].shape, [call.named[name] for name in ("N", "C", "HxW")]
    return "" if [*shape[:2], prod(shape[2:])] == stated else "is told sizes that its input lacks"


@_checks("native_dropout_backward")
def _dropout_mask(call: Call) -> str:
    return "" if call.args[1].dtype == torch.bool else "has a mask that is not of bools"


@_checks("_ctc_loss")
def _labels(call: Call) -> str:
    return _OUT_OF_RANGE if _outside(call.args[1], 0, call.args[0].shape[-1]) else ""


@_checks("lu_unpack linalg_lu_solve")
def _pivots(call: Call) -> str:
    if not call.named.get("unpack_pivots", True):
        return ""
    factors, pivots = call.args[:2]
    if pivots.shape != (*factors.shape[:-2], min(factors.shape[-2:])):
        return "has pivots of the wrong shape"
    return _OUT_OF_RANGE if _outside(pivots, 1, factors.shape[-2] + 1) else ""


def _positions(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)


def _conflict(positions: Tensor, values: Tensor) -> str:
    """Say so if two of the values go to one position and differ."""
    positions, order = positions.flatten().sort()
    repeated = positions[1:] == positions[:-1]
    if not repeated.any():
        return ""
    values = values.flatten()[order.to(values.device)]
    one, other = values[1:][repeated], values[:-1][repeated]
    same = (one == other) | (one.isnan() & other.isnan())
    return "" if same.all() else "writes different values through duplicate indices"


@_checks("scatter")
def _scatter(call: Call) -> str:
    data, axis, index, source = call.args[:4]
    if "reduce" in call.named or not isinstance(source, torch.Tensor) or index.numel() < 2:
        return ""
    return _conflict(_positions(data).gather(axis, index), source[tuple(map(slice, index.shape))])


@_checks("index_put _unsafe_index_put _index_put_impl")
def _index_put(call: Call) -> str:
    data, indices, values = call.args[:3]
    if call.named.get("accumulate") or values.numel() < 2:
        return ""
    positions = torch.ops.aten.index(_positions(data), indices)
    surplus = max(values.dim() - positions.dim(), 0)
    return _conflict(positions, values.reshape(values.shape[surplus:]).expand(positions.shape))


@_checks("index_copy")
def _index_copy(call: Call) -> str:
    data, axis, index, source = call.args[:4]
    if index.numel() < 2:
        return ""
    return _conflict(torch.atleast_1d(_positions(data)).index_select(axis, index), source)


@_checks("put")
def _put(call: Call) -> str:
    data, index, source = call.args[:3]
    if call.named.get("accumulate") or index.numel() < 2:
        return ""
    return _conflict(index % data.numel(), source)


@_checks("max_unpool2d max_unpool3d")
def _unpool(call: Call) -> str:
    values, index, plane = call.args[:3]
    if _outside(index, 0, prod(plane)):
        return _OUT_OF_RANGE
    index = index.flatten(-len(plane))
    return _conflict(index + _positions(index[..., :1]) * prod(plane), values)


@_checks("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler _grid_sampler_2d_cpu_fallback")
def _coordinates(call: Call) -> str:
    data, grid = call.args[:2]
    # Pixel numbers are cast to 32-bit integers.
    if (grid.double().abs() * max(data.shape) < 2**31).all():
        return ""
    return "has a coordinate that is not finite, or too large for an index"


@_checks("as_strided as_strided_copy as_strided_scatter")
def _within_own_elements(call: Call) -> str:
    data, start = call.args[0], call.named.get("storage_offset")
    start = data.storage_offset() if start is None else start
    reached = offsets(call.named["size"], call.named["stride"], start)
    if not np.isin(reached, element_offsets(data)).all():
        return "reaches outside the tensor's own elements"
    if call.op.name == "as_strided_scatter" and np.unique(reached).size < reached.size:
        return "writes to a tensor with internal overlap"
    return ""


@_checks("searchsorted bucketize")
def _sorted_boundaries(call: Call) -> str:
    boundaries = call.args[1 if call.op.name == "bucketize" else 0]
    if (sorter := call.named.get("sorter")) is not None:
        boundaries = boundaries.gather(-1, sorter)
    if (boundaries[..., :-1] <= boundaries[..., 1:]).all() and not boundaries.isnan().any():
        return ""
    return "has boundaries that are not sorted"


@_checks("isin")
def _assumed_unique(call: Call) -> str:
    if call.named.get("assume_unique") and any(
        operand.unique().numel() < operand.numel() for operand in call.tensors_except(["out"])
    ):
        return "assumes that repeated elements are unique"
    return ""
