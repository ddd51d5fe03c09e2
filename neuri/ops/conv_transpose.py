"""ConvTranspose."""

from itertools import product
from math import prod
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.algebra import sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS
from neuri.abstract.op import Attrs, Call, Conditions, Drawn, Lowering, Operand
from neuri.abstract.tensor import Dim, TensorType
from neuri.ops._family import constant, on_axes, present, ranks_from, same_shape, some_of
from neuri.ops._interval_rules import summing
from neuri.ops._lowering import channels_last, output_shape
from neuri.ops._window import WINDOW_ATTRS, WINDOW_SIZES, one_padding, tf_padding, window_traits


class _Spread(NamedTuple):
    """The geometry along one spatial axis. The result is `full` long before it is cropped."""

    kernel: Dim
    stride: Dim
    dilation: Dim
    extra: Dim
    full: Dim
    before: Dim
    after: Dim


def _spreads(call: Call) -> list[_Spread]:
    sizes, count, auto_pad = call.x.shape[2:], call.x.rank - 2, call["auto_pad"]
    strides, dilations = call["strides"] or (1,) * count, call["dilations"] or (1,) * count
    pads, extras = call["pads"] or (0,) * (2 * count), call["output_padding"] or (0,) * count
    found = []
    for axis, (size, kernel) in enumerate(zip(sizes, call.inputs[1].shape[2:], strict=True)):
        stride, dilation, extra = strides[axis], dilations[axis], extras[axis]
        full = stride * (size - 1) + extra + (kernel - 1) * dilation + 1
        before, after = pads[axis], pads[axis + count]
        if call["output_shape"] or auto_pad.startswith("SAME"):
            total = full - (call["output_shape"][axis] if call["output_shape"] else size * stride)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        found.append(_Spread(kernel, stride, dilation, extra, full, before, after))
    return found


def _draw(draw: Draw, x: TensorType) -> Drawn:
    def each(options: Any) -> tuple[int, ...]:
        return tuple([draw.pick(options) for _ in x.shape[2:]])

    kernel, strides, channels = each((1, 2, 2, 3, 3, 4)), each((1, 2, 2, 3)), x.shape[1]
    attrs: Attrs = some_of(draw, {"strides": (strides,), "kernel_shape": (kernel,)})
    attrs |= some_of(draw, {"dilations": (each((1, 2)),)}, 0.25)
    if "strides" in attrs and draw.chance(0.3):
        attrs["output_padding"] = tuple([draw.between(0, stride - 1) for stride in strides])
    groups = draw.pick([count for count in (1, 1, 1, 2, 3, channels) if channels % count == 0])
    attrs |= {"group": groups} if groups > 1 else {}
    filters = draw.between(1, 3)
    operands = [x, x.with_shape((channels, filters, *kernel))]
    if draw.chance(0.25):
        whole = _spreads(Call(OPS[0], attrs, operands, draw.opset))
        attrs["output_shape"] = tuple([axis.full - draw.between(0, 3) for axis in whole])
    elif draw.chance(0.5):
        attrs["pads"] = (
            each((0, 1, 1, 2)) * 2 if draw.chance(0.6) else each((0, 1)) + each((0, 1, 2))
        )
    if "pads" not in attrs and draw.chance(0.3):
        attrs["auto_pad"] = draw.pick(("SAME_UPPER", "SAME_LOWER", "VALID"))
    return attrs, [*operands, x.with_shape((filters * groups,))] if draw.chance(0.5) else operands


def _requires(call: Call) -> Conditions:
    x, weight, *bias = call.inputs
    yield weight.rank == x.rank
    yield (x.shape[1] == weight.shape[0]) & (x.shape[1] % call["group"] == 0)
    yield from map(eq, call["kernel_shape"] or (), weight.shape[2:])
    for vector in bias:
        yield from same_shape(vector.shape, (weight.shape[1] * call["group"],))
    yield from one_padding(call)
    # ONNX does not say what a negative padding means, nor VALID beside an output shape.
    yield not (call["output_shape"] and call["auto_pad"] == "VALID")
    # In the next two cases, ONNX's shape inference departs from its text.
    yield not (call["auto_pad"].startswith("SAME") and call["output_padding"])
    yield from (a >= b for a, b in zip(call["output_shape"] or (), x.shape[2:], strict=False))
    for axis in _spreads(call):
        yield (axis.before >= 0) & (axis.after >= 0) & (axis.extra < axis.stride)


def _infer(call: Call) -> TensorType:
    sizes = [axis.full - axis.before - axis.after for axis in _spreads(call)]
    return call.x.with_shape((call.x.shape[0], call.inputs[1].shape[1] * call["group"], *sizes))


def _reference(call: Call, x: Any, weight: Any, bias: Any = None) -> Any:
    axes, groups, (batch, channels, *sizes) = _spreads(call), call["group"], x.shape
    grouped = weight.reshape(groups, channels // groups, -1).swapaxes(1, 2)
    taps = grouped @ x.reshape(batch, groups, channels // groups, -1)
    taps = taps.reshape(batch, -1, *weight.shape[2:], *sizes)
    result: Any = np.zeros((*taps.shape[:2], *[axis.full for axis in axes]))
    for tap in product(*[range(axis.kernel) for axis in axes]):
        places = [
            slice(
                at * axis.dilation, at * axis.dilation + (size - 1) * axis.stride + 1, axis.stride
            )
            for at, axis, size in zip(tap, axes, sizes, strict=True)
        ]
        result[(..., *places)] += taps[(slice(None), slice(None), *tap)]
    result = result[(..., *[slice(axis.before, axis.full - axis.after) for axis in axes])]
    return result if bias is None else result + bias.reshape(-1, *[1] * len(axes))


def _terms(call: Call) -> Dim:
    return call.x.shape[1] // call["group"] * prod(call.inputs[1].shape[2:]) + 1


def _torch(call: Call, x: str, weight: str, bias: str | None = None) -> str:
    axes = _spreads(call)
    stride, padding, extra, dilation = (
        [getattr(axis, part) for axis in axes] for part in ("stride", "before", "extra", "dilation")
    )
    rest = f"{stride}, {padding}, {extra}, {call['group']}, {dilation}"
    return f"torch.conv_transpose{len(axes)}d({x}, {weight}, {bias}, {rest})"


def _tf(call: Call, x: str, weight: str, bias: str | None = None) -> str:
    batch, filters, *sizes = output_shape(call)
    rest = f"{[batch, *sizes, filters]}, {[axis.stride for axis in _spreads(call)]}"
    padding = tf_padding(call)
    kernel = f"tf.transpose({weight}, {[*range(2, call.x.rank), 1, 0]})"
    added = f" + {bias}" if bias else ""
    return channels_last(
        call, x, lambda t: f"tf.nn.conv_transpose({t}, {kernel}, {rest}, {padding!r}){added}"
    )


def _tf_requires(call: Call) -> Conditions:
    yield call["group"] == 1 and not call["output_shape"]
    for axis in _spreads(call):
        yield (axis.dilation == 1) & (axis.extra == 0)
        if call["auto_pad"] != "SAME_UPPER":
            yield axis.before + axis.after == 0


OPS = (
    on_axes(
        "ConvTranspose",
        _reference,
        summing(_terms),
        FLOATS,
        since=11,
        algebra=sum_of(_terms, multiplies=True),
        ranks=ranks_from(3),
        operands=(Operand("x"), constant("weight"), constant("bias")),
        attrs=WINDOW_ATTRS | {"group": 1, "output_padding": None, "output_shape": None},
        sizes=WINDOW_SIZES | {"group": 1, "output_padding": 0, "output_shape": 1},
        draw=_draw,
        requires=_requires,
        infer=_infer,
        work=_terms,
        traits=lambda call: (
            window_traits(call)
            + present({"grouped": call["group"] > 1, "output_shape": call["output_shape"]})
        ),
        weight=6,
        torch=Lowering(_torch, lambda call: [axis.before == axis.after for axis in _spreads(call)]),
        tf=Lowering(_tf, _tf_requires),
    ),
)
