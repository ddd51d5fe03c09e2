"""The discrete Fourier transform, its short-time form, and the windows for that."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import F32, FLOATS
from neuri.abstract.intervals import BoundedValue, rounded, widened
from neuri.abstract.op import Attrs, Call, Conditions, Drawn, Op, Operand, StaticOperand
from neuri.abstract.tensor import Dim, TensorType
from neuri.ops._composing import moved, steps_of
from neuri.ops._family import (
    constant,
    define,
    optional,
    present,
    ranks_from,
    replaced,
    same_shape,
    single,
    some_narrow,
    some_of,
)
from neuri.ops._interval_rules import coarse

# Bluestein's algorithm, for a length that is no power of two, rounds angles of up to length * pi.
_ULPS_PER_SAMPLE, _LEAST_SAMPLES = 4, 8


def _bins(length: Dim, is_onesided: int) -> Dim:
    return length // 2 + 1 if is_onesided else length


def _transformed(
    x: BoundedValue, axis: int, length: int, is_onesided: int, is_inverse: int = 0
) -> BoundedValue:
    """Transform a signal whose last axis holds the real part, and perhaps the imaginary one."""
    x = moved(lambda data: data.take(range(min(length, data.shape[axis])), axis), x)
    signal = x.ref @ np.array([1, 1j])[: x.ref.shape[-1]]
    spectrum = (np.fft.ifft if is_inverse else np.fft.fft)(signal, length, axis)
    spectrum = spectrum.take(range(_bins(length, is_onesided)), axis)
    ref = np.stack([spectrum.real, spectrum.imag], -1)

    def total(data: Any) -> Any:
        return np.broadcast_to(data, x.ref.shape).sum((axis, -1), keepdims=True)

    peak, ulps = total(x.magnitude()), _ULPS_PER_SAMPLE * (length + _LEAST_SAMPLES)
    error = total(x.radius()) + peak * (ulps * x.dtype.eps * coarse(x.dtype))
    return widened(x.dtype, ref, ref, ref, error / (length if is_inverse else 1), peak * length)


def _signal_requires(call: Call) -> Conditions:
    parts = call.x.shape[-1]
    yield (parts == 1) | ((parts == 2) & (not call["onesided"]))


def _axis(call: Call) -> int:
    usual = -2 if call.opset >= 20 else 1
    return int(usual if call["axis"] is None else call["axis"])


def _length(call: Call) -> Dim:
    return call.x.shape[_axis(call)] if call["dft_length"] is None else call["dft_length"]


def _draw_dft(draw: Draw, x: TensorType) -> Drawn | None:
    if x.shape[-1] > 2:
        return None
    axis = draw.maybe_negative(draw.between(0, x.rank - 2), x.rank)
    attrs = some_of(draw, {"axis": (axis,)}, 0.7 if x.rank > 2 else 1)
    attrs |= some_of(draw, {draw.pick(("inverse", "onesided")[: 3 - x.shape[-1]]): (0, 1, 1)})
    if draw.chance(0.4):
        attrs |= {"dft_length": draw.pick((*draw.dims, 16))} | some_narrow(draw)
    return attrs, [x]


def _dft_requires(call: Call) -> Conditions:
    rank = call.x.rank
    yield -rank <= _axis(call) < rank - 1 and _axis(call) != -1
    yield not (call["inverse"] and call["onesided"]) and _length(call) > 0
    yield from _signal_requires(call)


def _dft_type(call: Call) -> TensorType:
    shape = replaced(call.x.shape, _axis(call), _bins(_length(call), call["onesided"]))
    return call.x.with_shape((*shape[:-1], 2))


def _dft(call: Call, x: BoundedValue) -> BoundedValue:
    axis = _axis(call) % call.x.rank
    return _transformed(x, axis, _length(call), call["onesided"], call["inverse"])


def _frame_length(call: Call) -> Dim:
    window = optional(call, 1)
    usual = window.shape[0] if window else call.x.shape[1]
    return usual if call["frame_length"] is None else call["frame_length"]


def _draw_stft(draw: Draw, x: TensorType) -> Drawn | None:
    if x.shape[-1] > 2:
        return None
    length, has_window = draw.between(1, min(x.shape[1], 16)), draw.chance(0.6)
    attrs: Attrs = {"frame_step": draw.between(1, 3)} | some_narrow(draw)
    attrs |= some_of(draw, {"frame_length": (length,)}, 0.6 if has_window else 0.9)
    attrs |= {"onesided": 0} if x.shape[-1] == 2 else some_of(draw, {"onesided": (0, 1)})
    return attrs, [x, x.with_shape((length,)) if has_window else None]


def _stft_requires(call: Call) -> Conditions:
    yield from _signal_requires(call)
    window, length = optional(call, 1), _frame_length(call)
    yield from same_shape(window.shape, (length,)) if window else ()
    yield call["frame_step"] > 0 and (length > 0) & (length <= call.x.shape[1])


def _stft_type(call: Call) -> TensorType:
    (batch, samples, _), length = call.x.shape, _frame_length(call)
    frames = (samples - length) // call["frame_step"] + 1
    return call.x.with_shape((batch, frames, _bins(length, call["onesided"]), 2))


def _stft(call: Call, x: BoundedValue, window: BoundedValue | None = None) -> BoundedValue:
    length, starts = _frame_length(call), np.arange(call.outputs[0].shape[1]) * call["frame_step"]
    frames = moved(lambda data: data[:, starts[:, None] + np.arange(length)], x)
    if window:
        frames = steps_of(call)("Mul", frames, moved(lambda data: data[:, None], window))
    return _transformed(frames, 2, length, call["onesided"])


def _window(onnx: str, coefficients: Callable[[Call], Sequence[float]], **attrs: float) -> Op:
    """Define a window that is a sum of cosines, whose signs alternate."""

    def draw_window(draw: Draw, x: TensorType) -> Drawn:
        drawn = {"size": min(x.shape[0], 200)} | some_of(draw, {"periodic": (0, 1)})
        drawn |= some_of(draw, {"output_datatype": (x.dtype,)}, 0.2 if x.dtype is F32 else 1)
        drawn |= some_of(draw, dict.fromkeys(attrs, (0.5, 0.25)), 0.3 * (draw.opset >= 29))
        return drawn | some_narrow(draw), []

    def bounds(call: Call) -> BoundedValue:
        dtype, size = call.x.dtype, call["size"]
        angles = 2 * math.pi * np.arange(size) / (size - 1 + call["periodic"])
        ref = sum(a * np.cos(n * angles) * (-1) ** n for n, a in enumerate(coefficients(call)))
        # ONNX's function computes in float32, where an angle of 2 pi errs by several epsilons.
        return rounded(dtype, ref, ref, ref, 1, 8 * F32.eps)

    return define(
        onnx,
        since=17,
        dtypes=FLOATS,
        ranks=range(1, 2),
        operands=(StaticOperand("size", flexible=True),),
        attrs={"size": None, "periodic": 1, "output_datatype": F32, **attrs},
        sizes={"size": 2},
        draw=draw_window,
        requires=lambda call: [call["size"] > 1, call["periodic"] in (0, 1)],
        infer=lambda call: TensorType(call["output_datatype"], (call["size"],)),
        bounds=bounds,
    )


def _hamming(call: Call) -> Sequence[float]:
    return (call["alpha"], call["beta"]) if call.opset >= 29 else (25 / 46, 21 / 46)


def _signal_traits(call: Call) -> list[str]:
    flags = {name: call[name] for name in ("onesided", "inverse") if name in call.op.attrs}
    return present(flags | {"complex": call.x.shape[-1] == 2})


OPS = (
    define(
        "DFT",
        since=17,
        dtypes=FLOATS,
        ranks=ranks_from(2),
        operands=(
            Operand("x"),
            StaticOperand("dft_length", flexible=True),
            StaticOperand("axis", since=20),
        ),
        attrs={"axis": None, "dft_length": None, "inverse": 0, "onesided": 0},
        sizes={"dft_length": 1},
        draw=_draw_dft,
        requires=_dft_requires,
        infer=_dft_type,
        work=lambda call: 16,
        bounds=_dft,
        traits=_signal_traits,
        weight=5,
    ),
    define(
        "STFT",
        since=17,
        dtypes=FLOATS,
        ranks=range(3, 4),
        operands=(
            Operand("x"),
            StaticOperand("frame_step", flexible=True),
            constant("window"),
            StaticOperand("frame_length", flexible=True),
        ),
        attrs={"frame_step": None, "frame_length": None, "onesided": 1},
        sizes={"frame_length": 1},
        draw=_draw_stft,
        requires=_stft_requires,
        infer=_stft_type,
        work=lambda call: 16,
        bounds=_stft,
        is_composite=True,
        traits=_signal_traits,
        weight=8,
    ),
    _window("HannWindow", lambda call: (0.5, 0.5)),
    _window("HammingWindow", _hamming, alpha=single(0.54)[0], beta=single(0.46)[0]),
    _window("BlackmanWindow", lambda call: (0.42, 0.5, 0.08)),
)
