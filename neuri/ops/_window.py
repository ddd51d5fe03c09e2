"""The geometry of a sliding window, shared by convolution and pooling."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.op import Attrs, Call, Conditions
from neuri.abstract.tensor import Array, Dim, Shape, TensorType

WINDOW_ATTRS = {
    "auto_pad": "NOTSET",
    "dilations": None,
    "kernel_shape": None,
    "pads": None,
    "strides": None,
}
WINDOW_SIZES = {"dilations": 1, "kernel_shape": 1, "pads": 0, "strides": 1}


class Sweep(NamedTuple):
    """How the window moves along one spatial axis."""

    size: Dim
    kernel: Dim
    stride: Dim
    dilation: Dim
    before: Dim
    after: Dim
    span: Dim
    steps: Dim


def sweeps(call: Call) -> list[Sweep]:
    sizes = call.x.shape[2:]
    count = len(sizes)
    kernels = call.inputs[1].shape[2:] if len(call.inputs) > 1 else call["kernel_shape"]
    strides, dilations = call["strides"] or (1,) * count, call["dilations"] or (1,) * count
    pads, auto_pad = call["pads"] or (0,) * (2 * count), call["auto_pad"]
    result = []
    for axis, size in enumerate(sizes):
        kernel, stride, dilation = kernels[axis], strides[axis], dilations[axis]
        span = (kernel - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            steps = (size + stride - 1) // stride
            total = (steps - 1) * stride + span - size
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        else:
            before, after = pads[axis], pads[axis + count]
            room = size + before + after - span
            steps = (room + stride - 1 if call.attrs.get("ceil_mode") else room) // stride + 1
        result.append(Sweep(size, kernel, stride, dilation, before, after, span, steps))
    return result


def one_padding(call: Call) -> Conditions:
    """ONNX forbids `pads` beside `auto_pad`, and its text and tests differ on `ceil_mode` there."""
    return [call["auto_pad"] == "NOTSET" or not (call["pads"] or call.attrs.get("ceil_mode"))]


def window_requires(call: Call, axes: Sequence[Sweep]) -> Conditions:
    yield from one_padding(call)
    for axis in axes:
        yield axis.span <= axis.size + axis.before + axis.after
        # With a stride beyond the window, ONNX's formula for SAME gives a negative padding,
        # and it does not say whether that crops or counts as zero.
        yield (axis.before >= 0) & (axis.after >= 0)


def draw_window(draw: Draw, sizes: Shape, pad_beyond_kernel: bool) -> Attrs:
    count = len(sizes)
    attrs: Attrs = {}
    if draw.chance(0.6):
        attrs["strides"] = tuple([draw.pick((1, 1, 2, 2, 3)) for _ in sizes])
    if draw.chance(0.3):
        attrs["dilations"] = tuple([draw.pick((1, 2, 2, 3)) for _ in sizes])
    padded = draw.chance(0.55)
    if not padded and draw.chance(0.3):
        attrs["auto_pad"] = draw.pick(("SAME_UPPER", "SAME_LOWER", "VALID"))
    kernels, pads = [], [0] * (2 * count)
    for axis, size in enumerate(sizes):
        dilation = attrs.get("dilations", (1,) * count)[axis]
        fits = (size + 2 * padded - 1) // dilation + 1
        kernels.append(min(draw.pick((1, 2, 2, 3, 3, 3, 4, 5, 7)), fits))
        most = 3 if pad_beyond_kernel and draw.chance(0.2) else min(kernels[-1] - 1, 3)
        pads[axis] = draw.between(0, most)
        pads[axis + count] = pads[axis] if draw.chance(0.5) else draw.between(0, most)
    attrs["kernel_shape"] = tuple(kernels)
    return attrs | {"pads": tuple(pads)} if padded else attrs


def windows(x: Array, axes: Sequence[Sweep], fill: Any, overhang: Any = None) -> Array:
    """View `x` as (batch, channel, *kernel, *steps).

    `overhang` fills what a last window covers beyond the padding, under `ceil_mode`.
    """
    padded_sizes = [axis.before + axis.size + axis.after for axis in axes]
    reaches = [(axis.steps - 1) * axis.stride + axis.span for axis in axes]
    buffer = np.full((*x.shape[:2], *map(max, padded_sizes, reaches)), fill, x.dtype)
    if overhang is not None:
        for index, size in enumerate(padded_sizes):
            buffer[(slice(None),) * (2 + index) + (slice(size, None),)] = overhang
    inside: Any = (..., *[slice(axis.before, axis.before + axis.size) for axis in axes])
    buffer[inside] = x
    units = list(zip(axes, buffer.strides[2:], strict=True))
    shape = (*x.shape[:2], *[axis.kernel for axis in axes], *[axis.steps for axis in axes])
    strides = (
        *buffer.strides[:2],
        *[axis.dilation * unit for axis, unit in units],
        *[axis.stride * unit for axis, unit in units],
    )
    return np.ndarray(shape, x.dtype, buffer, 0, strides)


def window_aliases(count: int) -> dict[str, Callable[[Call], Any]]:
    """Names for patches, such as `kernel_h_size`, that hold whether or not the attribute is set."""

    def part(name: str, axis: int) -> Callable[[Call], Any]:
        return lambda call: getattr(sweeps(call)[axis], name)

    def whole(*names: str) -> Callable[[Call], Any]:
        return lambda call: tuple(getattr(axis, name) for name in names for axis in sweeps(call))

    aliases = {
        "kernel_shape": whole("kernel"),
        "strides": whole("stride"),
        "dilations": whole("dilation"),
        "pads": whole("before", "after"),
    }
    for axis, letter in enumerate(("_h", "_w") if count == 2 else ("",)):
        aliases[f"kernel{letter}_size"] = part("kernel", axis)
        aliases[f"stride{letter}"] = part("stride", axis)
        aliases[f"dilation{letter}"] = part("dilation", axis)
    return aliases


def only_the_batch(call: Call) -> bool:
    """Whether no dimension other than the batch is empty."""
    others = [dim for tensor in call.inputs[1:] for dim in tensor.shape]
    return all((*call.x.shape[1:], *others, *call.outputs[0].shape[1:]))


def window_traits(call: Call) -> list[str]:
    traits = ["dilated"] if any(dilation > 1 for dilation in call["dilations"] or ()) else []
    return traits + [name for name in ("ceil_mode", "count_include_pad") if call.attrs.get(name)]


def windowed_type(call: Call) -> TensorType:
    channels = call.inputs[1].shape[0] if len(call.inputs) > 1 else call.x.shape[1]
    return call.x.with_shape((call.x.shape[0], channels, *[axis.steps for axis in sweeps(call)]))


def tf_padded(call: Call, x: str, value: str = "") -> str:
    """Write the call's padding of `x`, which has its channels last."""
    pads = [[0, 0], *[[axis.before, axis.after] for axis in sweeps(call)], [0, 0]]
    return f"tf.pad({x}, {pads}{value})" if any(map(any, pads)) else x


def tf_padding(call: Call) -> str:
    return "SAME" if call["auto_pad"] == "SAME_UPPER" else "VALID"
