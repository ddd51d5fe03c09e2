"""Conv."""

from math import prod
from operator import eq
from typing import Any

from neuri.abstract.algebra import sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS
from neuri.abstract.op import Call, Conditions, Drawn, Lowering, Op, Operand
from neuri.abstract.tensor import Dim, TensorType
from neuri.ops._family import constant, define, same_shape
from neuri.ops._interval_rules import summing
from neuri.ops._lowering import channels_last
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


def _draw_conv(draw: Draw, x: TensorType) -> Drawn:
    attrs = draw_window(draw, x.shape[2:], pad_beyond_kernel=True)
    kernel = attrs["kernel_shape"] if draw.chance(0.6) else attrs.pop("kernel_shape")
    channels, groups = x.shape[1], 1
    if draw.chance(0.4):
        divisors = [count for count in (1, 2, 3, 4) if channels % count == 0]
        groups = attrs["group"] = draw.pick([*divisors, channels or 1])
    filters = groups * (draw.dim() if groups == 1 else draw.between(1, 2))
    operands = [x, x.with_shape((filters, channels // groups, *kernel))]
    return attrs, [*operands, x.with_shape((filters,))] if draw.chance(0.5) else operands


def _conv_requires(call: Call) -> Conditions:
    x, weight, *bias = call.inputs
    yield weight.rank == x.rank
    yield x.shape[1] == weight.shape[1] * call["group"]
    yield weight.shape[0] % call["group"] == 0
    yield from map(eq, call["kernel_shape"] or (), weight.shape[2:])
    for vector in bias:
        yield from same_shape(vector.shape, (weight.shape[0],))
    yield from window_requires(call, sweeps(call))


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


def _tf_conv(call: Call, x: str, weight: str, bias: str | None = None) -> str:
    axes, padding = sweeps(call), tf_padding(call)

    def convolved(t: str) -> str:
        text = (
            f"tf.nn.convolution({t if padding == 'SAME' else tf_padded(call, t)}, "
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
        operands=(Operand("x"), constant("weight"), constant("bias")),
        attrs=WINDOW_ATTRS | {"group": 1},
        sizes=WINDOW_SIZES | {"group": 1},
        aliases=window_aliases(count)
        | {
            "in_channels": lambda call: call.x.shape[1],
            "out_channels": lambda call: call.inputs[1].shape[0],
        },
        draw=_draw_conv,
        requires=_conv_requires,
        infer=windowed_type,
        work=_conv_terms,
        reference=_conv,
        bounds=summing(_conv_terms),
        algebra=sum_of(_conv_terms, multiplies=True),
        traits=window_traits,
        empty=only_the_batch,
        weight=6 * count,
        torch=_torch_conv,
        tf=Lowering(_tf_conv, _tf_conv_requires),
    )


CONV_2D = _convolution("NCHWConv2d", 2)
OPS = (_convolution("Conv1d", 1), CONV_2D, _convolution("Conv3d", 3))
