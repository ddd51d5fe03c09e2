"""Resize."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import F32, FLOATS, I8, I32, U8
from neuri.abstract.intervals import BoundedValue, widened
from neuri.abstract.op import Attrs, Call, Conditions, Drawn, Lowering, Operand, StaticOperand
from neuri.abstract.smt_term import choose
from neuri.abstract.tensor import Array, TensorType
from neuri.ops._family import normal_axes, on_axes, some_of, valid_axes
from neuri.ops._interval_rules import coarse, hull
from neuri.ops._lowering import channels_last, output_shape

_TRANSFORM = "coordinate_transformation_mode"
_TRANSFORMS = (
    "half_pixel",
    "asymmetric",
    "align_corners",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
)
_CROP, _POLICY = "tf_crop_and_resize", "keep_aspect_ratio_policy"
# Before opset 13 these cannot be omitted, and are empty instead.
_ONCE_REQUIRED = ("roi", "scales")
_POLICIES = ("stretch", "not_larger", "not_smaller")
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Exact in binary, so that floor(size * scale) is the same at any precision.
_SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.0, 3.0)


class _Sampling(NamedTuple):
    """Where the output's elements lie in the input, along one axis."""

    axis: int
    size: int
    positions: Array
    # How far computing the positions in float32, as scales are given, may move them.
    position_error: float
    # False where ONNX's text and its test cases differ on a fractional output length.
    is_defined: bool
    # The factor by which an antialiasing filter is wider than the plain one.
    stretch: float


def _axes(call: Call) -> tuple[int, ...]:
    return normal_axes(call["axes"] or range(call.x.rank), call.x.rank)


def _draw(draw: Draw, x: TensorType) -> Drawn:
    # ONNX does not say how an interpolated integer rounds.
    mode = draw.pick(("nearest", "linear", "linear", "cubic")) if x.dtype.is_float else "nearest"
    attrs: Attrs = {"mode": mode} if mode != "nearest" or draw.chance(0.5) else {}
    attrs |= some_of(draw, {_TRANSFORM: _TRANSFORMS[: 4 + (draw.opset >= 19)]}, 0.75)
    is_recent = draw.opset >= 18
    if mode != "nearest":
        attrs |= some_of(draw, {"antialias": (0, 1, 1)}, 0.25 * is_recent)
    if mode == "nearest":
        attrs |= some_of(draw, {"nearest_mode": tuple(_ROUNDINGS)})
    elif mode == "cubic":
        attrs |= some_of(draw, {"cubic_coeff_a": (-0.75, -0.5), "exclude_outside": (0, 1)}, 0.4)
    spatial = range(2 if x.rank > 2 else 0, x.rank)
    changed = spatial if draw.chance(0.85) else draw.sample(range(x.rank), min(x.rank, 2))
    axes: Any = range(x.rank)
    if is_recent and draw.chance(0.25):
        axes = changed
        attrs["axes"] = tuple([draw.maybe_negative(axis, x.rank) for axis in axes])
    scales = [draw.pick(_SCALES) if axis in changed else 1.0 for axis in axes]
    if draw.chance(0.5):
        attrs["scales"] = tuple(scales)
    else:
        attrs["sizes"] = tuple(
            max(int(x.shape[axis] * scale) + (axis in changed) * draw.between(-1, 1), 1)
            for axis, scale in zip(axes, scales, strict=True)
        )
        attrs |= some_of(draw, {_POLICY: _POLICIES}, 0.4 * ("axes" in attrs))
        if not attrs.get("antialias") and draw.chance(0.15):
            starts = [draw.pick((0.0, 0.25, -0.25)) if a in changed else 0.0 for a in axes]
            ends = [draw.pick((1.0, 0.75, 1.25)) if a in changed else 1.0 for a in axes]
            attrs |= {_TRANSFORM: _CROP, "roi": (*starts, *ends)}
            attrs |= some_of(draw, {"extrapolation_value": (0.0, 3.0)})
    return (dict.fromkeys(_ONCE_REQUIRED, ()) if draw.opset < 13 else {}) | attrs, [x]


def _requires(call: Call) -> Conditions:
    yield valid_axes(call["axes"] or (), call.x.rank)
    yield bool(call["scales"]) != bool(call["sizes"])
    yield call.opset >= 13 or all(name in call.attrs for name in _ONCE_REQUIRED)
    yield len(call["scales"] or call["sizes"]) == len(_axes(call))
    for axis, scale in zip(_axes(call), call["scales"] or (), strict=False):
        # A product such as 10 * 0.7 is whole in float32 and not in float64.
        size = int(call.x.shape[axis])
        yield int(np.float32(size * scale)) == int(size * scale)
    if call[_TRANSFORM] == _CROP:
        # With scales, ONNX's text and its reference differ on the output's size.
        yield bool(call["sizes"]) and len(call["roi"]) == 2 * len(_axes(call))
        yield not call["antialias"] and call[_POLICY] == "stretch"
    else:
        yield call[_TRANSFORM] in _TRANSFORMS[: 4 + (call.opset >= 19)]
    yield call["mode"] == "nearest" or call.x.dtype.is_float


def _ratios(call: Call) -> list[tuple[Any, Any]]:
    """The scale of each axis, as a numerator and a denominator."""
    if call["scales"]:
        return [scale.as_integer_ratio() for scale in call["scales"]]
    ratios = [(size, call.x.shape[a]) for a, size in zip(_axes(call), call["sizes"], strict=True)]
    if call[_POLICY] == "stretch":
        return ratios
    top, bottom = ratios[0]
    for size, dim in ratios[1:]:
        ours, theirs = size * bottom, top * dim
        takes = ours < theirs if call[_POLICY] == "not_larger" else ours > theirs
        top, bottom = choose(takes, size, top), choose(takes, dim, bottom)
    return [(top, bottom)] * len(ratios)


def _infer(call: Call) -> TensorType:
    dims = list(call.x.shape)
    for index, (axis, (top, bottom)) in enumerate(zip(_axes(call), _ratios(call), strict=True)):
        if call["scales"]:
            dims[axis] = dims[axis] * top // bottom
        elif call[_POLICY] == "stretch":
            dims[axis] = call["sizes"][index]
        else:
            dims[axis] = (2 * dims[axis] * top + bottom) // (2 * bottom)
    return call.x.with_shape(dims)


def _samplings(call: Call) -> Iterator[_Sampling]:
    transform, axes = call[_TRANSFORM], _axes(call)
    for index, (axis, (top, bottom)) in enumerate(zip(axes, _ratios(call), strict=True)):
        size, count, scale = call.x.shape[axis], call.outputs[0].shape[axis], top / bottom
        start, end = call["roi"][index :: len(axes)] if transform == _CROP else (0, 1)
        if (scale, start, end) == (1, 0, 1):
            continue
        length, stretch = size * top / bottom, max(1 / scale, 1.0) if call["antialias"] else 1.0
        # Where a policy rounds the length, ONNX does not say whether the scale follows.
        is_defined = bool(call["scales"]) or length == count
        steps = np.arange(count, dtype=np.float64)
        if transform == _CROP:
            shares = steps / (count - 1) if count > 1 else steps + 0.5
            positions, scale = (start + shares * (end - start)) * (size - 1), 3.0
        elif transform == "align_corners":
            scale = (length - 1) / (size - 1) if size > 1 and length > 1 else math.inf
            positions, is_defined = steps / scale, length == count or count == 1 or size == 1
        elif transform == "asymmetric":
            positions = steps / scale
        elif transform == "pytorch_half_pixel" and count == 1:
            positions, is_defined = steps, length == count or size == 1
        else:
            positions = (steps + 0.5) / scale - 0.5
            if transform == "half_pixel_symmetric":
                positions += size / 2 * (1 - count / length)
        exact = math.frexp(scale)[0] in (0.5, math.inf) and length == count
        position_error = 0.0 if exact else 4 * size * F32.eps
        yield _Sampling(axis, size, positions, position_error, is_defined, stretch)


def _nearest(call: Call, x: Array, sampling: _Sampling, shift: float = 0.0) -> Array:
    indices = _ROUNDINGS[call["nearest_mode"]](sampling.positions + shift)
    return x.take(indices.astype(np.intp), sampling.axis, mode="clip")


def _taps(call: Call, sampling: _Sampling) -> tuple[Array, Array]:
    """The input indices that each output element mixes, and their weights: (taps, outputs)."""
    reach = math.ceil((1 if call["mode"] == "linear" else 2) * sampling.stretch)
    indices = np.floor(sampling.positions) + np.arange(1 - reach, reach + 1)[:, None]
    gap, a = np.abs(indices - sampling.positions) / sampling.stretch, call["cubic_coeff_a"]
    if call["mode"] == "linear":
        weights = np.maximum(1 - gap, 0.0)
    else:
        near = ((a + 2) * gap - (a + 3)) * gap * gap + 1
        weights = np.where(gap <= 1, near, a * (((gap - 5) * gap + 8) * gap - 4) * (gap < 2))
    if call["exclude_outside"]:
        weights = weights * ((indices >= 0) & (indices < sampling.size))
    return indices.astype(np.intp), weights / weights.sum(0)


def _mix(x: Array, axis: int, indices: Array, weights: Array) -> Array:
    spread = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
    return (x.take(indices, axis, mode="clip") * spread).sum(axis)


def _outside(call: Call, samplings: list[_Sampling], margin: float = 0.0) -> Array:
    """The output elements that a region of interest puts beyond the input."""
    mask = np.zeros(call.outputs[0].shape, bool)
    for sampling in samplings:
        positions, last = sampling.positions, sampling.size - 1
        slack = margin * sampling.position_error
        beyond = (positions < -slack) | (positions > last + slack)
        # The first position is the region's start, with no rounding.
        beyond[0] = not 0 <= positions[0] <= last
        mask |= beyond.reshape((-1,) + (1,) * (mask.ndim - 1 - sampling.axis))
    return mask


def _resize(call: Call, x: Array) -> Array:
    for sampling in _samplings(call):
        if call["mode"] == "nearest":
            x = _nearest(call, x, sampling)
        else:
            x = _mix(x, sampling.axis, *_taps(call, sampling))
    return x


def _bounds(call: Call, x: BoundedValue) -> BoundedValue:
    samplings = list(_samplings(call))
    value = _sampled(call, x, samplings)
    if call[_TRANSFORM] != _CROP:
        return value
    # An element within rounding of the edge may count as inside or not.
    fill = np.array(call["extrapolation_value"], value.ref.dtype)
    surely, outside, perhaps = (_outside(call, samplings, margin) for margin in (1, 0, -1))
    lo = np.where(surely, fill, np.where(perhaps, np.minimum(value.lo, fill), value.lo))
    hi = np.where(surely, fill, np.where(perhaps, np.maximum(value.hi, fill), value.hi))
    return BoundedValue(x.dtype, np.where(outside, fill, value.ref), lo, hi)


def _sampled(call: Call, x: BoundedValue, samplings: list[_Sampling]) -> BoundedValue:
    ref = call.apply(x.ref)
    is_defined = np.bool_(all(sampling.is_defined for sampling in samplings))
    if call["mode"] == "nearest":
        # A position within rounding of a tie may go to either neighbour.
        lo, hi = x.lo, x.hi
        for sampling in samplings:
            shifts = (-sampling.position_error, sampling.position_error)
            lo, hi = hull([_nearest(call, end, sampling, by) for end in (lo, hi) for by in shifts])
        return BoundedValue(x.dtype, ref, lo, hi).only_where(is_defined)
    # Weights are computed in float32 or in the tensor's type, whichever is coarser.
    weight_error = (4 if call["mode"] == "linear" else 16) * x.dtype.eps * coarse(x.dtype)
    peak = x.magnitude()
    # An axis of scale 1 may still be interpolated, and zero times an unknown is unknown.
    error = x.radius() + peak * weight_error + 0 * peak.sum()
    for sampling in samplings:
        indices, weights = _taps(call, sampling)
        reach = np.concatenate([indices[:1] - 1, indices, indices[-1:] + 1])
        peak = peak.take(reach, sampling.axis, mode="clip").max(sampling.axis) * 1.5
        error = _mix(error, sampling.axis, indices, np.abs(weights))
        error = error + peak * (weight_error * sampling.stretch + 2 * sampling.position_error)
    return widened(x.dtype, ref, ref, ref, error, peak).only_where(is_defined)


def _traits(call: Call) -> list[str]:
    """Name the resized axes too: compilers tend to resize only known layouts' spatial axes."""
    scales = zip(_axes(call), call["scales"] or (), strict=False)
    moved = {axis for axis, scale in scales if scale != 1}
    pairs = enumerate(zip(call.x.shape, call.outputs[0].shape, strict=True))
    moved |= {axis for axis, (before, after) in pairs if before != after}
    traits = ["scales" if call["scales"] else "sizes"]
    traits += [name for name in ("axes", "antialias", "exclude_outside") if call[name]]
    traits += [f"resizes axis {axis}" for axis in (0, 1) if axis in moved]
    return [*traits, "resizes axis 1 and the last"] if {1, call.x.rank - 1} <= moved else traits


def _convention(call: Call) -> tuple[str, ...]:
    rounding = (call["nearest_mode"],) if call["mode"] == "nearest" else ()
    return (call["mode"], call[_TRANSFORM], *rounding)


def _by_size(call: Call) -> Conditions:
    """Require what the frameworks do: resize spatial axes, with the scale taken from the size."""
    yield not call["antialias"] and call[_POLICY] == "stretch"
    scales = dict(zip(_axes(call), call["scales"] or (), strict=False))
    for axis, (before, after) in enumerate(zip(call.x.shape, call.outputs[0].shape, strict=True)):
        if axis < 2:
            yield before == after
        if axis in scales:
            numerator, denominator = scales[axis].as_integer_ratio()
            yield before * numerator == after * denominator


_TORCH_NEAREST: dict[tuple[str, ...], str] = {
    ("nearest", "asymmetric", "floor"): "nearest",
    ("nearest", "half_pixel", "round_prefer_ceil"): "nearest-exact",
}


def _torch(call: Call, x: str) -> str:
    size = output_shape(call)[2:]
    if mode := _TORCH_NEAREST.get(_convention(call)):
        return f"F.interpolate({x}, {size}, mode={mode!r})"
    mode = ("", "bi", "tri")[len(size) - 1] + call["mode"]
    aligned = call[_TRANSFORM] == "align_corners"
    return f"F.interpolate({x}, {size}, mode={mode!r}, align_corners={aligned})"


def _torch_requires(call: Call) -> Conditions:
    yield call.x.rank > 2
    if call["mode"] == "nearest":
        yield _convention(call) in _TORCH_NEAREST
    else:
        yield call[_TRANSFORM] in ("half_pixel", "align_corners")
    if call["mode"] == "cubic":
        yield call.x.rank == 4 and call["cubic_coeff_a"] == -0.75 and not call["exclude_outside"]
    yield from _by_size(call)


_TF_FLAGS = {
    ("linear", "asymmetric"): "",
    ("linear", "half_pixel"): ", half_pixel_centers=True",
    ("linear", "align_corners"): ", align_corners=True",
    ("nearest", "asymmetric", "floor"): "",
    ("nearest", "half_pixel", "round_prefer_ceil"): ", half_pixel_centers=True",
    ("nearest", "align_corners", "round_prefer_ceil"): ", align_corners=True",
}


def _tf(call: Call, x: str) -> str:
    function = "bilinear" if call["mode"] == "linear" else "nearest_neighbor"
    rest = f"{output_shape(call)[2:]}{_TF_FLAGS[_convention(call)]}"
    return channels_last(call, x, lambda t: f"tf.compat.v1.image.resize_{function}({t}, {rest})")


def _tf_requires(call: Call) -> Conditions:
    yield call.x.rank == 4 and _convention(call) in _TF_FLAGS
    # TensorFlow's interpolation returns float32 for any input.
    yield call["mode"] == "nearest" or call.x.dtype is F32
    yield from _by_size(call)


OPS = (
    on_axes(
        "Resize",
        _resize,
        _bounds,
        (*FLOATS, I8, I32, U8),
        since=11,
        operands=(
            Operand("x"),
            StaticOperand("roi", F32),
            StaticOperand("scales", F32),
            StaticOperand("sizes"),
        ),
        attrs={
            "scales": None,
            "sizes": None,
            "axes": None,
            "mode": "nearest",
            _TRANSFORM: "half_pixel",
            "nearest_mode": "round_prefer_floor",
            "cubic_coeff_a": -0.75,
            "exclude_outside": 0,
            "roi": None,
            "extrapolation_value": 0.0,
            "antialias": 0,
            _POLICY: "stretch",
        },
        sizes={"sizes": 1},
        draw=_draw,
        requires=_requires,
        infer=_infer,
        work=lambda call: 16,
        traits=_traits,
        torch=Lowering(_torch, _torch_requires, lacks=(I8, I32)),
        tf=Lowering(_tf, _tf_requires),
        weight=4,
    ),
)
