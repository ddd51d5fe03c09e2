"""Operators that read an image at positions that are data, and AffineGrid, which makes such."""

from math import prod
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS, I64
from neuri.abstract.intervals import BoundedValue, Undefined, rounded
from neuri.abstract.op import Call, Conditions, Domain, Drawn, Operand, StaticOperand
from neuri.abstract.tensor import Array, Dim, Shape, TensorType
from neuri.ops._composing import either, filled, indices_within, joined, moved, sliced, steps_of
from neuri.ops._family import (
    constant,
    define,
    divisor_of,
    optional,
    present,
    same_shape,
    some_of,
    within,
)
from neuri.ops._interpolation import Positions, interpolated
from neuri.ops._interval_rules import coarse
from neuri.ops._moments import reshaped
from neuri.ops._window import WINDOW_ATTRS, WINDOW_SIZES, sweeps, window_traits, windowed_type
from neuri.ops.convolution import CONV_2D

_PADDINGS = ("zeros", "border", "reflection")
_CORNERS = {"align_corners": (0, 1)}


def _modes(opset: int) -> tuple[str, ...]:
    return ("linear", "nearest", "cubic") if opset >= 20 else ("bilinear", "nearest", "bicubic")


def _position_error(value: BoundedValue, reach: Any, factor: Any) -> Any:
    """Bound the error of positions that are `value` times `factor`, and as large as `reach`.

    Small multiples of a quarter go through any formula for a position without rounding.
    """
    is_round = (value.lo == value.hi) & (value.ref * 4 % 1 == 0) & (reach < 64)
    rounding = 3 * reach * value.dtype.eps * coarse(value.dtype)
    return value.radius() * factor + np.where(is_round, 0.0, rounding)


def _draw_grid_sample(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, _CORNERS | {"mode": _modes(draw.opset), "padding_mode": _PADDINGS})
    sizes = [draw.dim() for _ in x.shape[2:]]
    return attrs, [x, x.with_shape((x.shape[0], *sizes, x.rank - 2))]


def _grid_sample_requires(call: Call) -> Conditions:
    x, grid = call.inputs
    yield grid.rank == x.rank and grid.dtype is x.dtype and (x.rank == 4 or call.opset >= 20)
    yield "mode" not in call.attrs or call["mode"] in _modes(call.opset)
    yield call["padding_mode"] in _PADDINGS
    yield (grid.shape[0] == x.shape[0]) & (grid.shape[-1] == x.rank - 2)


def _grid_sample(call: Call, x: BoundedValue, grid: BoundedValue) -> BoundedValue:
    mode, padding = call["mode"].removeprefix("bi"), call["padding_mode"]
    axes, is_agreed = [], np.ones((len(x.ref), 1), bool)
    for axis, size in enumerate(x.ref.shape[2:]):
        own = moved(lambda data: data[..., -1 - axis].reshape(len(data), -1), grid)  # noqa: B023
        half = (size - call["align_corners"]) / 2
        at = (own.ref + 1) * half - (not call["align_corners"]) / 2
        error = _position_error(own, (own.magnitude() + 1) * half + 1, half)
        axes.append(Positions(at, error))
        # Outside the image, ONNX does not say whether the position is moved in, or each pixel that
        # it reads. That matters for these two. In the first, onnx.reference moves the position,
        # while PyTorch and ONNX Runtime move each pixel.
        is_inside = (at - error >= 0) & (at + error <= size - 1)
        if (mode, padding) == ("cubic", "border"):
            is_agreed = is_agreed & is_inside
        elif (mode, padding) == ("nearest", "reflection"):
            is_agreed = is_agreed & (is_inside | (at % 1 != 0.5))
    if padding == "reflection":
        padding = "reflect" if call["align_corners"] else "symmetric"
    result = interpolated(x, axes, mode, padding).only_where(is_agreed[:, None])
    return reshaped(result, call.outputs[0].shape)


def _draw_affine_grid(draw: Draw, x: TensorType) -> Drawn | None:
    if x.shape[1:] not in ((2, 3), (3, 4)):
        return None
    size = (x.shape[0], *[draw.dim() for _ in range(x.shape[2])])
    return some_of(draw, _CORNERS) | {"size": size}, [x]


def _affine_grid_requires(call: Call) -> Conditions:
    batch, channels, *sizes = call["size"]
    yield len(sizes) in (2, 3) and channels > 0
    yield from same_shape(call.x.shape, (batch, len(sizes), len(sizes) + 1))
    # One pixel has no two corners to align.
    yield from (size > call["align_corners"] for size in sizes)


def _affine_grid(call: Call, theta: BoundedValue) -> BoundedValue:
    sizes = call["size"][2:]
    ends = [1 if call["align_corners"] else 1 - 1 / size for size in sizes]
    lines = [np.linspace(-end, end, size) for end, size in zip(ends, sizes, strict=True)]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1)
    points = points.reshape(-1, len(sizes) + 1)
    # ONNX's function adds up a step in float32.
    error = (max(sizes) + 2) * theta.dtype.eps * coarse(theta.dtype)
    base = rounded(theta.dtype, points, points, points, 0, error)
    grid = steps_of(call)("MatMul", base, moved(lambda data: data.swapaxes(1, 2), theta))
    return reshaped(grid, call.outputs[0].shape)


_BINS = ("output_height", "output_width")
_SHIFTS = {"half_pixel": 0.5, "output_half_pixel": 0.0}


def _draw_roi_align(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, dict.fromkeys(_BINS, (1, 2, 3)), 0.8)
    attrs |= some_of(draw, {"sampling_ratio": range(4), "spatial_scale": (1.0, 0.5, 2.0)})
    attrs |= some_of(draw, {"coordinate_transformation_mode": tuple(_SHIFTS), "mode": ("avg",)})
    count = draw.between(1, 3)
    return attrs, [x, x.with_shape((count, 4)), TensorType(I64, (count,))]


def _roi_align_requires(call: Call) -> Conditions:
    _, regions, images = call.inputs
    # For `max`, ONNX's text takes the largest sample, and its tests the largest term of one.
    yield call["mode"] == "avg" and call["coordinate_transformation_mode"] in _SHIFTS
    yield images.rank == 1 and call["sampling_ratio"] >= 0 and call["spatial_scale"] > 0
    yield from same_shape(regions.shape, (*images.shape, 4))


def _region_domain(call: Call) -> Domain:
    least = 0.5 / call["spatial_scale"]

    def fit(regions: Array) -> Array:
        corners = np.sort(regions.reshape(-1, 2, 2), 1)
        corners[:, 1] = np.maximum(corners[:, 1], corners[:, 0] + least)
        return corners.reshape(-1, 4)

    return Domain(0, min(call.x.shape[2:]) / call["spatial_scale"] - least, fit=fit)


def _samples(call: Call, ends: BoundedValue, bins: int) -> Positions:
    """Return the positions along one axis of a region, in the shape (bin, sample)."""
    scale, shift = call["spatial_scale"], _SHIFTS[call["coordinate_transformation_mode"]]
    start, end = ends.ref * scale - shift
    reach = ends.magnitude().max() * scale + 1
    error = 2 * np.max(_position_error(ends, reach, scale))
    width = end - start if shift else max(end - start, 1.0)
    if not error < width < 1e4:
        raise Undefined("a region that may be empty")
    counts = {int(np.ceil((width + side * error) / bins)) for side in (-1, 1)}
    if len(counts) > 1 and not call["sampling_ratio"]:
        raise Undefined("a number of samples that rounding decides")
    count = call["sampling_ratio"] or counts.pop()
    at = start + (np.arange(bins * count).reshape(bins, count) + 0.5) * (width / bins / count)
    return Positions(at, error + 3 * reach * ends.dtype.eps * coarse(ends.dtype))


def _region(call: Call, image: BoundedValue, corners: BoundedValue) -> BoundedValue:
    rows, columns = (
        _samples(call, sliced(corners, np.s_[first::2]), call[bins])
        for first, bins in zip((1, 0), _BINS, strict=True)
    )
    grids = np.broadcast_arrays(rows.at[:, None, :, None], columns.at[None, :, None, :])
    axes = [
        Positions(grid.reshape(1, -1), own.error)
        for grid, own in zip(grids, (rows, columns), strict=True)
    ]
    # ONNX says nothing of a sample that is more than a pixel beyond the image.
    is_near = [
        (at - error > -1) & (at + error < size)
        for (at, error), size in zip(axes, image.ref.shape[2:], strict=True)
    ]
    found = interpolated(image, axes, "linear", "border").only_where(np.all(is_near, 0)[:, None])
    found = reshaped(found, (1, image.ref.shape[1], *grids[0].shape[:2], -1))
    return steps_of(call)("ReduceMean", found, axes=(-1,), keepdims=0)


def _roi_align(
    call: Call, x: BoundedValue, regions: BoundedValue, images: BoundedValue
) -> BoundedValue:
    numbers = indices_within(images, 0, len(x.ref) - 1)
    found = [_region(call, sliced(x, [n]), sliced(regions, at)) for at, n in enumerate(numbers)]
    return joined(0, *found)


def _as_conv(call: Call) -> Call:
    attrs = {name: value for name, value in call.attrs.items() if name != "offset_group"}
    return Call(CONV_2D, attrs, [*call.inputs[:2], *filter(None, [optional(call, 3)])], call.opset)


def _mask_shape(conv: Call, groups: Dim) -> Shape:
    batch, _, *sizes = windowed_type(conv).shape
    return (batch, groups * prod(conv.inputs[1].shape[2:]), *sizes)


def _draw_deformable(draw: Draw, x: TensorType) -> Drawn | None:
    attrs, (_, weight, *bias) = CONV_2D.draw(draw, x) or ({}, [])
    attrs.pop("auto_pad", None)
    if draw.chance(0.8):
        attrs["pads"] = tuple([max(pad, 1) for pad in attrs.get("pads", (0,) * 4)])
    attrs |= some_of(draw, {"offset_group": (divisor_of(draw, x.shape[1]),)})
    batch, taps, *sizes = _mask_shape(
        Call(CONV_2D, attrs, [x, weight], draw.opset), attrs.get("offset_group", 1)
    )
    mask = x.with_shape((batch, taps, *sizes)) if draw.chance(0.5) else None
    return attrs, [x, weight, x.with_shape((batch, 2 * taps, *sizes)), (*bias, None)[0], mask]


def _deformable_requires(call: Call) -> Conditions:
    yield from CONV_2D.requires(conv := _as_conv(call))
    yield call["offset_group"] > 0 and call.x.shape[1] % call["offset_group"] == 0
    batch, taps, *sizes = _mask_shape(conv, call["offset_group"])
    yield from same_shape(call.inputs[2].shape, (batch, 2 * taps, *sizes))
    if mask := optional(call, 4):
        yield from same_shape(mask.shape, (batch, taps, *sizes))


def _deformed_columns(call: Call, x: BoundedValue, offsets: BoundedValue) -> BoundedValue:
    """Return what the kernel reads, in the shape (batch and offset group, channel, point)."""
    window, images = sweeps(_as_conv(call)), len(x.ref) * call["offset_group"]
    places = np.indices([*[axis.kernel for axis in window], *[axis.steps for axis in window]])
    offsets = reshaped(offsets, (images, prod(places.shape[1:3]), 2, -1))
    axes, is_inside = [], True
    for number, axis in enumerate(window):
        own = reshaped(sliced(offsets, np.s_[:, :, number]), (images, -1))
        plain = places[number] * axis.dilation + places[2 + number] * axis.stride - axis.before
        at = plain.ravel() + own.ref
        error = _position_error(own, np.abs(plain.ravel()) + own.magnitude() + axis.size, 1)
        axes.append(Positions(at, error))
        is_inside &= (at - error >= -axis.before) & (at + error <= axis.size + axis.after - 1)
    found = interpolated(reshaped(x, (images, -1, *x.ref.shape[2:])), axes, "linear", "zeros")
    # Just outside the padded image, ONNX's text gives zero, and its tests a part of the last pixel.
    return either(found, moved(lambda data: data * np.asarray(is_inside)[:, None], found))


def _deformable(
    call: Call,
    x: BoundedValue,
    weight: BoundedValue,
    offsets: BoundedValue,
    bias: BoundedValue | None = None,
    mask: BoundedValue | None = None,
) -> BoundedValue:
    step, columns = steps_of(call), _deformed_columns(call, x, offsets)
    if mask:
        columns = step("Mul", columns, reshaped(mask, (len(columns.ref), 1, -1)))
    groups, terms = call["group"], prod(weight.ref.shape[1:])
    columns = reshaped(columns, (len(x.ref), groups, terms, -1))
    # The bias is one more term of the sum.
    columns = joined(2, columns, filled(x.dtype, columns.ref[:, :, :1].shape, 1))
    bias = reshaped(bias or filled(x.dtype, weight.ref.shape[:1]), (groups, -1, 1))
    weight = joined(2, reshaped(weight, (groups, -1, terms)), bias)
    return reshaped(step("MatMul", weight, columns), call.outputs[0].shape)


OPS = (
    define(
        "GridSample",
        since=16,
        dtypes=FLOATS,
        ranks=range(3, 6),
        operands=(Operand("x"), Operand("grid", within(-3, 3))),
        attrs={"align_corners": 0, "mode": "linear", "padding_mode": "zeros"},
        draw=_draw_grid_sample,
        requires=_grid_sample_requires,
        infer=lambda call: call.x.with_shape((*call.x.shape[:2], *call.inputs[1].shape[1:-1])),
        work=lambda call: 4 ** (call.x.rank - 2),
        bounds=_grid_sample,
        may_be_partly_undefined=True,
        weight=4,
    ),
    define(
        "AffineGrid",
        since=20,
        dtypes=FLOATS,
        ranks=range(3, 4),
        operands=(Operand("theta"), StaticOperand("size")),
        attrs={"align_corners": 0, "size": None},
        sizes={"size": 1},
        draw=_draw_affine_grid,
        requires=_affine_grid_requires,
        infer=lambda call: call.x.with_shape(
            (call.x.shape[0], *call["size"][2:], len(call["size"]) - 2)
        ),
        bounds=_affine_grid,
        is_composite=True,
        traits=lambda call: [f"{len(call['size']) - 2} spatial axes"],
        weight=24,
    ),
    define(
        "RoiAlign",
        since=16,
        dtypes=FLOATS,
        ranks=range(4, 5),
        operands=(
            Operand("x"),
            Operand("regions", _region_domain),
            Operand("images", lambda call: Domain(0, call.x.shape[0] - 1), traps=True),
        ),
        attrs=dict.fromkeys(_BINS, 1)
        | {"coordinate_transformation_mode": "half_pixel", "mode": "avg"}
        | {"sampling_ratio": 0, "spatial_scale": 1.0},
        sizes=dict.fromkeys(_BINS, 1),
        draw=_draw_roi_align,
        requires=_roi_align_requires,
        infer=lambda call: call.x.with_shape(
            (call.inputs[1].shape[0], call.x.shape[1], *[call[bins] for bins in _BINS])
        ),
        work=lambda call: 36,
        bounds=_roi_align,
        is_composite=True,
        weight=5,
    ),
    define(
        "DeformConv",
        since=19,
        dtypes=FLOATS,
        ranks=range(4, 5),
        operands=(
            Operand("x"),
            constant("weight"),
            Operand("offsets", within(-3, 3)),
            constant("bias"),
            Operand("mask"),
        ),
        attrs={name: usual for name, usual in WINDOW_ATTRS.items() if name != "auto_pad"}
        | {"group": 1, "offset_group": 1},
        sizes=WINDOW_SIZES,
        draw=_draw_deformable,
        requires=_deformable_requires,
        infer=lambda call: _as_conv(call).outputs[0],
        work=lambda call: 4 * prod(call.inputs[1].shape[1:]),
        bounds=_deformable,
        is_composite=True,
        traits=lambda call: [*window_traits(call), *present({"mask": optional(call, 4)})],
        weight=5,
    ),
)
