"""Convolution and pooling."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BF16, F16, F64, FLOATS, I8, U8, DType
from neuri.abstract.intervals import Value
from neuri.abstract.op import Call, Conditions, Drawn, Op, Operand, Rule, Spelling
from neuri.abstract.tensor import Dim, TensorType
from neuri.ops import _kinks
from neuri.ops._family import define, ranks_from, some_of
from neuri.ops._rules import hull, ordered, summing
from neuri.ops._sliding import (
    WINDOW_ATTRS,
    WINDOW_SIZES,
    draw_window,
    sweeps,
    window_aliases,
    window_requires,
    window_traits,
    windows,
)
from neuri.ops._spelling import channels_last


def _draw_conv(draw: Draw, x: TensorType) -> Drawn:
    attrs = draw_window(draw, x.shape[2:], pad_beyond_kernel=True)
    kernel = attrs["kernel_shape"] if draw.chance(0.6) else attrs.pop("kernel_shape")
    channels, groups = x.shape[1], 1
    if draw.chance(0.4):
        divisors = [count for count in (1, 2, 3, 4) if channels % count == 0]
        groups = attrs["group"] = draw.pick([*divisors, channels])
    filters = groups * (draw.dim() if groups == 1 else draw.between(1, 2))
    operands = [x, x.with_shape((filters, channels // groups, *kernel))]
    return attrs, [*operands, x.with_shape((filters,))] if draw.chance(0.5) else operands


def _conv_requires(call: Call) -> Conditions:
    x, weight, *bias = call.inputs
    yield weight.rank == x.rank
    yield x.shape[1] == weight.shape[1] * call["group"]
    yield weight.shape[0] % call["group"] == 0
    for stated, actual in zip(call["kernel_shape"] or (), weight.shape[2:], strict=False):
        yield stated == actual
    for vector in bias:
        yield vector.rank == 1
        yield vector.shape[0] == weight.shape[0]
    yield from window_requires(sweeps(call))


def _windowed_type(call: Call) -> TensorType:
    channels = call.inputs[1].shape[0] if len(call.inputs) > 1 else call.x.shape[1]
    return call.x.with_shape((call.x.shape[0], channels, *[axis.steps for axis in sweeps(call)]))


def _conv(call: Call, x: Any, weight: Any, bias: Any = None) -> Any:
    groups, terms = call["group"], prod(weight.shape[1:])
    columns = windows(x, sweeps(call), 0.0).reshape(x.shape[0], groups, terms, -1)
    result = (weight.reshape(groups, -1, terms) @ columns).reshape(call.outputs[0].shape)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


def _conv_terms(call: Call) -> Dim:
    return prod(call.inputs[1].shape[1:]) + 1


def _torch_conv(call: Call, x: str, weight: str, bias: str | None = None) -> str:
    axes = sweeps(call)
    padding: Any = [axis.before for axis in axes]
    if any(axis.before != axis.after for axis in axes):
        sides = [side for axis in reversed(axes) for side in (axis.before, axis.after)]
        x, padding = f"F.pad({x}, {sides})", 0
    return (
        f"torch.conv{len(axes)}d({x}, {weight}, {bias}, stride={[axis.stride for axis in axes]}, "
        f"padding={padding}, dilation={[axis.dilation for axis in axes]}, groups={call['group']})"
    )


def _tf_padded(call: Call, x: str, value: str = "") -> str:
    """`x` has its channels last."""
    pads = [[0, 0], *[[axis.before, axis.after] for axis in sweeps(call)], [0, 0]]
    return f"tf.pad({x}, {pads}{value})" if any(map(any, pads)) else x


def _tf_padding(call: Call) -> str:
    return "SAME" if call["auto_pad"] == "SAME_UPPER" else "VALID"


def _tf_conv(call: Call, x: str, weight: str, bias: str | None = None) -> str:
    axes, padding = sweeps(call), _tf_padding(call)

    def convolved(t: str) -> str:
        text = (
            f"tf.nn.convolution({t if padding == 'SAME' else _tf_padded(call, t)}, "
            f"tf.transpose({weight}, {[*range(2, call.x.rank), 1, 0]}), "
            f"{[axis.stride for axis in axes]}, {padding!r}, "
            f"dilations={[axis.dilation for axis in axes]})"
        )
        return f"{text} + {bias}" if bias else text

    return channels_last(call, x, convolved)


def _tf_conv_requires(call: Call) -> Conditions:
    axes = sweeps(call)
    yield call["group"] == 1
    yield (prod(axis.stride for axis in axes) == 1) | (prod(axis.dilation for axis in axes) == 1)


def _convolution(name: str, count: int) -> Op:
    return define(
        "Conv",
        name=name,
        dtypes=FLOATS,
        ranks=range(count + 2, count + 3),
        operands=(
            Operand("x"),
            Operand("weight", usually_constant=True),
            Operand("bias", usually_constant=True),
        ),
        attrs=WINDOW_ATTRS | {"group": 1},
        sizes=WINDOW_SIZES | {"group": 1},
        aliases=window_aliases(count)
        | {
            "in_channels": lambda call: call.x.shape[1],
            "out_channels": lambda call: call.inputs[1].shape[0],
        },
        draw=_draw_conv,
        requires=_conv_requires,
        infer=_windowed_type,
        work=_conv_terms,
        reference=_conv,
        bounds=summing(_conv_terms),
        traits=window_traits,
        weight=6 * count,
        torch=_torch_conv,
        tf=Spelling(_tf_conv, _tf_conv_requires),
    )


def _pool_requires(call: Call) -> Conditions:
    """ONNX gives no value to a window that holds nothing but padding."""
    axes = sweeps(call)
    yield from window_requires(axes)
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


def _max_pool(call: Call, x: Any) -> Any:
    return _per_window(np.maximum, call, x, -np.inf if x.dtype.kind == "f" else call.x.dtype.lowest)


def _divisors(call: Call) -> Any:
    ones = np.ones((1, 1, *call.x.shape[2:]))
    return _per_window(np.add, call, ones, call["count_include_pad"], overhang=0)


def _average_pool(call: Call, x: Any) -> Any:
    return _per_window(np.add, call, x, 0.0) / _divisors(call)


_window_mean = summing(_kernel_area, mean=True)


def _average_pool_bounds(call: Call, x: Value) -> Value:
    """Whether `count_include_pad` counts what a last window covers beyond the padding is open.

    ONNX's own test counts it. ONNX Runtime, TVM and the reference here do not. Either is right.
    """
    value = _window_mean(call, x)
    if not (call["ceil_mode"] and call["count_include_pad"]):
        return value
    share = _divisors(call) / _kernel_area(call)
    lo, hi = hull([value.lo, value.hi, value.lo * share, value.hi * share])
    return Value(x.dtype, value.ref, lo, hi)


_TORCH_LACKS = {("MaxPool", 1): (I8, U8), ("AveragePool", 3): (F16, BF16)}


def _torch_pool(call: Call, x: str) -> str:
    axes = sweeps(call)
    window = [[getattr(axis, part) for axis in axes] for part in ("kernel", "stride", "before")]
    operands = f"{x}, {', '.join(map(str, window))}"
    ceil = bool(call["ceil_mode"])
    if call.op.onnx == "MaxPool":
        return f"F.max_pool{len(axes)}d({operands}, {[axis.dilation for axis in axes]}, {ceil})"
    return f"F.avg_pool{len(axes)}d({operands}, {ceil}, {bool(call['count_include_pad'])})"


def _torch_pool_requires(call: Call) -> Conditions:
    for axis in sweeps(call):
        yield (axis.before == axis.after) & (2 * axis.before <= axis.kernel)
        if call.op.onnx == "AveragePool":
            yield axis.dilation == 1
            yield (axis.kernel <= axis.size) | (call.x.rank < 5)


def _tf_pool(call: Call, x: str) -> str:
    axes, is_max = sweeps(call), call.op.onnx == "MaxPool"
    # SAME leaves the padding out of an average.
    padding = "VALID" if call.attrs.get("count_include_pad") else _tf_padding(call)
    lowest = f", constant_values=tf.{call.x.dtype}.min" * is_max
    return channels_last(
        call,
        x,
        lambda t: (
            f"tf.nn.{'max' if is_max else 'avg'}_pool"
            f"({t if padding == 'SAME' else _tf_padded(call, t, lowest)}, "
            f"{[axis.kernel for axis in axes]}, {[axis.stride for axis in axes]}, {padding!r})"
        ),
    )


def _tf_pool_requires(call: Call) -> Conditions:
    yield not call["ceil_mode"]
    counts_padding = call.op.onnx == "MaxPool" or call["count_include_pad"]
    for axis in sweeps(call):
        yield axis.dilation == 1
        if not counts_padding and _tf_padding(call) != "SAME":
            yield axis.before + axis.after == 0


def _pooling(
    onnx: str,
    name: str,
    dtypes: tuple[DType, ...],
    reference: Callable[..., Any],
    bounds: Rule,
    flag: str,
    **fields: Any,
) -> list[Op]:
    def draw_pool(draw: Draw, x: TensorType) -> Drawn:
        attrs = draw_window(draw, x.shape[2:], pad_beyond_kernel=False)
        if "auto_pad" not in attrs:
            attrs |= some_of(draw, {"ceil_mode": (0, 1)}, 0.5)
        return attrs | some_of(draw, {flag: (0, 1)}, 0.5), [x]

    return [
        define(
            onnx,
            name=f"{name}{count}d",
            dtypes=dtypes,
            ranks=range(count + 2, count + 3),
            attrs=WINDOW_ATTRS | {"ceil_mode": 0, flag: 0},
            sizes=WINDOW_SIZES,
            aliases=window_aliases(count),
            draw=draw_pool,
            requires=_pool_requires,
            infer=_windowed_type,
            work=_kernel_area,
            reference=reference,
            bounds=bounds,
            traits=window_traits,
            weight=6,
            torch=Spelling(_torch_pool, _torch_pool_requires, _TORCH_LACKS.get((onnx, count), ())),
            tf=Spelling(_tf_pool, _tf_pool_requires, (F16, F64, I8, U8) * (count == 3)),
            **fields,
        )
        for count in (1, 2, 3)
    ]


def _global_pooling(onnx: str, function: Callable[..., Any], bounds: Rule, **fields: Any) -> Op:
    name = function.__name__
    return define(
        onnx,
        dtypes=FLOATS,
        ranks=ranks_from(3),
        infer=lambda call: call.x.with_shape(call.x.shape[:2] + (1,) * (call.x.rank - 2)),
        reference=lambda call, x: function(x, tuple(range(2, x.ndim)), keepdims=True),
        bounds=bounds,
        torch=lambda call, x: (
            f"F.adaptive_{name.replace('mean', 'avg')}_pool{call.x.rank - 2}d({x}, 1)"
        ),
        tf=lambda call, x: f"tf.reduce_{name}({x}, {list(range(2, call.x.rank))}, True)",
        **fields,
    )


OPS = (
    _convolution("Conv1d", 1),
    _convolution("NCHWConv2d", 2),
    _convolution("Conv3d", 3),
    *_pooling(
        "MaxPool",
        "MaxPool",
        (*FLOATS, I8, U8),
        _max_pool,
        ordered,
        "storage_order",
        kinks=_kinks.ties,
    ),
    *_pooling(
        "AveragePool",
        "AvgPool",
        FLOATS,
        _average_pool,
        _average_pool_bounds,
        "count_include_pad",
    ),
    _global_pooling("GlobalMaxPool", np.max, ordered, kinks=_kinks.ties),
    _global_pooling(
        "GlobalAveragePool", np.mean, summing(lambda call: prod(call.x.shape[2:]), mean=True)
    ),
)
