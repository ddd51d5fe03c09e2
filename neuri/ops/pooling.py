"""Pooling."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from neuri.abstract.algebra import sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BF16, F16, F64, FLOATS, I8, I64, U8
from neuri.abstract.intervals import BoundedValue, rounded
from neuri.abstract.op import RESULTS, Call, Conditions, Drawn, Lowering, Op, Rule
from neuri.abstract.tensor import Dim, TensorType
from neuri.ops._family import define, present, ranks_from, some_of
from neuri.ops._interval_rules import coarse, growth, hull, ordered, summing
from neuri.ops._lowering import channels_last, one_result
from neuri.ops._nondifferentiable import AT_ZERO, ties
from neuri.ops._window import (
    WINDOW_ATTRS,
    WINDOW_SIZES,
    draw_window,
    only_the_batch,
    sweeps,
    tf_padded,
    tf_padding,
    window_aliases,
    window_requires,
    window_traits,
    windowed_type,
    windows,
)
from neuri.ops.unary import LIBRARY_ULPS


def _pool_traits(call: Call) -> list[str]:
    unusual = {"indices": len(call.outputs) > 1, "storage_order": call.attrs.get("storage_order")}
    return window_traits(call) + present(unusual)


def _pool_requires(call: Call) -> Conditions:
    """Forbid a window that holds only padding, for which ONNX defines no value."""
    axes = sweeps(call)
    yield from window_requires(call, axes)
    for axis in axes:
        yield axis.dilation <= axis.size
        yield (axis.steps - 1) * axis.stride < axis.before + axis.size
        if call["pads"]:
            yield (axis.before < axis.kernel) & (axis.after < axis.kernel)


def _kernel_area(call: Call) -> Dim:
    return prod(call["kernel_shape"])


def _per_window(function: np.ufunc, call: Call, x: Any, fill: Any, overhang: Any = None) -> Any:
    view = windows(x, sweeps(call), fill, overhang)
    return function.reduce(view.reshape(*x.shape[:2], -1, *view.shape[x.ndim :]), 2)


def _maxima(call: Call, x: Any) -> Any:
    return _per_window(np.maximum, call, x, -np.inf if x.dtype.kind == "f" else call.x.dtype.lowest)


def _max_pool(call: Call, x: Any) -> Any:
    return _maxima(call, x) if call[RESULTS] == 1 else [_maxima(call, x), _winners(call, x, x)[0]]


def _winners(call: Call, lo: Any, hi: Any) -> tuple[Any, Any]:
    """The least and the greatest index of an element that may be its window's largest."""
    (batch, channels, *sizes), axes = call.x.shape, sweeps(call)
    inside = np.arange(prod(sizes)).reshape(sizes, order="F" if call["storage_order"] else "C")
    planes = np.arange(batch * channels).reshape(batch, channels, *[1] * len(sizes))
    numbers = windows(planes * prod(sizes) + inside, axes, -1)
    kernel = tuple(range(2, 2 + len(sizes)))
    bar = np.expand_dims(_maxima(call, lo), kernel)
    may_win = (numbers >= 0) & ~(windows(hi, axes, 0) < bar)
    return np.where(may_win, numbers, call.x.size).min(kernel), (numbers * may_win).max(kernel)


def _max_pool_bounds(call: Call, x: BoundedValue) -> Any:
    """Accept the index of any of equal maxima, since ONNX does not say which."""
    ref = _maxima(call, x.ref)
    lo, hi = (ref, ref) if x.exact else (_maxima(call, x.lo), _maxima(call, x.hi))
    maxima = BoundedValue(x.dtype, ref, lo, hi)
    if call[RESULTS] == 1:
        return maxima
    return [maxima, BoundedValue(I64, _winners(call, x.ref, x.ref)[0], *_winners(call, x.lo, x.hi))]


def _pooled_types(call: Call) -> Any:
    pooled = windowed_type(call)
    return [pooled, pooled._replace(dtype=I64)] if call.attrs.get(RESULTS, 1) > 1 else pooled


def _lp(total: Callable[[Call, Any], Any], count: Callable[[Call], Any]) -> Rule:
    """Bound the p-th root of a `total` of powers."""

    def bounds(call: Call, x: BoundedValue) -> BoundedValue:
        dtype, power, terms = x.dtype, call["p"], count(call)
        sizes = (np.abs(x.ref), x.least_magnitude(), x.magnitude())
        ref, low, high = (total(call, size**power) for size in sizes)
        error = high * (growth(terms, dtype) + LIBRARY_ULPS * dtype.eps) + terms * dtype.tiny
        roots = [end ** (1 / power) for end in (ref, np.maximum(low - error, 0), high + error)]
        # The exponent 1 / p is rounded too.
        ulps = (LIBRARY_ULPS + np.abs(np.log(roots[2]))) * coarse(dtype)
        value = rounded(dtype, roots[0], roots[1], roots[2], ulps)
        return value.only_where(high < dtype.highest / 2)

    return bounds


def _spatial_size(call: Call) -> Dim:
    return prod(call.x.shape[2:])


_window_norm = _lp(lambda call, x: _per_window(np.add, call, x, 0.0), _kernel_area)
_global_norm = _lp(lambda call, x: x.sum(tuple(range(2, x.ndim)), keepdims=True), _spatial_size)


def _divisors(call: Call) -> Any:
    ones = np.ones((1, 1, *call.x.shape[2:]))
    return _per_window(np.add, call, ones, call["count_include_pad"], overhang=0)


def _average_pool(call: Call, x: Any) -> Any:
    return _per_window(np.add, call, x, 0.0) / _divisors(call)


_window_mean = summing(_kernel_area, mean=True)


def _average_pool_bounds(call: Call, x: BoundedValue) -> BoundedValue:
    """Let `count_include_pad` count, or not, what a last window covers beyond the padding.

    ONNX's own test counts it. ONNX Runtime, TVM and the reference here do not.
    """
    value = _window_mean(call, x)
    if not (call["ceil_mode"] and call["count_include_pad"]):
        return value
    share = _divisors(call) / _kernel_area(call)
    lo, hi = hull([value.lo, value.hi, value.lo * share, value.hi * share])
    return BoundedValue(x.dtype, value.ref, lo, hi)


_TORCH_LACKS = {
    ("MaxPool", 1): (I8, U8),
    ("AveragePool", 3): (F16, BF16),
    ("LpPool", 3): (F16, BF16),
}


def _torch_pool(call: Call, x: str) -> str:
    axes = sweeps(call)
    window = [[getattr(axis, part) for axis in axes] for part in ("kernel", "stride", "before")]
    operands = f"{x}, {', '.join(map(str, window))}"
    ceil = bool(call["ceil_mode"])
    if call.op.onnx == "LpPool":
        return f"F.lp_pool{len(axes)}d({x}.abs(), {call['p']}, {window[0]}, {window[1]})"
    if call.op.onnx == "MaxPool":
        return f"F.max_pool{len(axes)}d({operands}, {[axis.dilation for axis in axes]}, {ceil})"
    return f"F.avg_pool{len(axes)}d({operands}, {ceil}, {bool(call['count_include_pad'])})"


def _torch_pool_requires(call: Call) -> Conditions:
    yield from one_result(call)
    if call.op.onnx == "LpPool":
        # PyTorch scales an average, which is a sum only where the window is whole.
        yield not call["ceil_mode"] and call.x.rank > 3
        yield from ((a.before + a.after == 0) & (a.dilation == 1) for a in sweeps(call))
    for axis in sweeps(call):
        yield (axis.before == axis.after) & (2 * axis.before <= axis.kernel)
        if call.op.onnx == "AveragePool":
            yield axis.dilation == 1
            yield (axis.kernel <= axis.size) | (call.x.rank < 5)


def _tf_pool(call: Call, x: str) -> str:
    axes, is_max = sweeps(call), call.op.onnx == "MaxPool"
    # SAME leaves the padding out of an average.
    padding = "VALID" if call.attrs.get("count_include_pad") else tf_padding(call)
    lowest = f", constant_values=tf.{call.x.dtype}.min" if is_max else ""
    window = f"{[axis.kernel for axis in axes]}, {[axis.stride for axis in axes]}"

    def pooled(t: str) -> str:
        padded = t if padding == "SAME" else tf_padded(call, t, lowest)
        return f"tf.nn.{'max' if is_max else 'avg'}_pool({padded}, {window}, {padding!r})"

    return channels_last(call, x, pooled)


def _tf_pool_requires(call: Call) -> Conditions:
    yield from one_result(call)
    yield not call["ceil_mode"]
    counts_padding = call.op.onnx == "MaxPool" or call["count_include_pad"]
    for axis in sweeps(call):
        yield axis.dilation == 1
        if not counts_padding and tf_padding(call) != "SAME":
            yield axis.before + axis.after == 0


def _pooling(onnx: str, name: str, choices: dict[str, tuple[int, ...]], **fields: Any) -> list[Op]:
    """Define a record for 1, 2 and 3 spatial axes. An attribute's first choice is its default."""

    def draw_pool(draw: Draw, x: TensorType) -> Drawn:
        attrs = draw_window(draw, x.shape[2:], pad_beyond_kernel=False)
        if "auto_pad" not in attrs:
            attrs |= some_of(draw, {"ceil_mode": (0, 1)}, 0.5)
        return attrs | some_of(draw, choices, 0.5), [x]

    def lowerings(count: int) -> dict[str, Any]:
        torch = Lowering(_torch_pool, _torch_pool_requires, _TORCH_LACKS.get((onnx, count), ()))
        tf = Lowering(_tf_pool, _tf_pool_requires, (F16, F64, I8, U8) if count == 3 else ())
        if onnx != "LpPool":
            return {"torch": torch, "tf": tf}
        return {"torch": torch} if count > 1 else {}

    return [
        define(
            onnx,
            name=f"{name}{count}d",
            ranks=range(count + 2, count + 3),
            attrs=WINDOW_ATTRS | {"ceil_mode": 0} | {key: of[0] for key, of in choices.items()},
            sizes=WINDOW_SIZES,
            aliases=window_aliases(count),
            draw=draw_pool,
            requires=_pool_requires,
            infer=_pooled_types,
            work=_kernel_area,
            empty=only_the_batch,
            traits=_pool_traits,
            **lowerings(count),
            **fields,
        )
        for count in (1, 2, 3)
    ]


def _pooled_wholly(call: Call) -> TensorType:
    return call.x.with_shape(call.x.shape[:2] + (1,) * (call.x.rank - 2))


def _global(onnx: str, **fields: Any) -> Op:
    return define(onnx, dtypes=FLOATS, ranks=ranks_from(3), infer=_pooled_wholly, **fields)


def _global_pooling(onnx: str, function: Callable[..., Any], bounds: Rule, **fields: Any) -> Op:
    name = function.__name__
    return _global(
        onnx,
        reference=lambda call, x: function(x, tuple(range(2, x.ndim)), keepdims=True),
        bounds=bounds,
        torch=lambda call, x: (
            f"F.adaptive_{name.replace('mean', 'avg')}_pool{call.x.rank - 2}d({x}, 1)"
        ),
        tf=lambda call, x: f"tf.reduce_{name}({x}, {list(range(2, call.x.rank))}, True)",
        **fields,
    )


OPS = (
    *_pooling(
        "MaxPool",
        "MaxPool",
        {"storage_order": (0, 1), RESULTS: (1, 1, 2)},
        dtypes=(*FLOATS, I8, U8),
        reference=_max_pool,
        bounds=_max_pool_bounds,
        selects=True,
        reshape_like=True,
        nondifferentiable=ties,
        weight=6,
    ),
    *_pooling(
        "AveragePool",
        "AvgPool",
        {"count_include_pad": (0, 1)},
        dtypes=FLOATS,
        reference=_average_pool,
        bounds=_average_pool_bounds,
        algebra=sum_of(_kernel_area, averages=True),
        weight=6,
    ),
    *_pooling(
        "LpPool",
        "LpPool",
        {"p": (2, 1, 3)},
        since=11,
        dtypes=FLOATS,
        bounds=_window_norm,
        nondifferentiable=AT_ZERO,
    ),
    _global_pooling("GlobalMaxPool", np.max, ordered, selects=True, nondifferentiable=ties),
    _global_pooling(
        "GlobalAveragePool",
        np.mean,
        summing(_spatial_size, mean=True),
        algebra=sum_of(_spatial_size, averages=True),
    ),
    _global(
        "GlobalLpPool",
        attrs={"p": 2},
        draw=lambda draw, x: (some_of(draw, {"p": (1, 2, 3)}), [x]),
        bounds=_global_norm,
        nondifferentiable=AT_ZERO,
        weight=1,
        torch=lambda call, x: (
            f"torch.linalg.vector_norm({x}, {call['p']}, {list(range(2, call.x.rank))}, True)"
        ),
    ),
)
