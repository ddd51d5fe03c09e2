"""Operators that read a tensor's shape, or make a tensor from a shape."""

import math
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, F16, F32, FLOATS, I16, I32, I64
from neuri.abstract.graph import Scalar
from neuri.abstract.intervals import BoundedValue, widened
from neuri.abstract.op import (
    PARAM_DTYPE,
    Attrs,
    Call,
    Conditions,
    Drawn,
    Lowering,
    Op,
    StaticOperand,
)
from neuri.abstract.tensor import TensorType
from neuri.ops._family import always, define, some_of
from neuri.ops._interval_rules import growth
from neuri.ops._lowering import output_shape


def _of_types(onnx: str, reference: Any, **fields: Any) -> Op:
    """Define an operator whose result depends on no operand's values."""

    def bounds(call: Call, *values: BoundedValue) -> BoundedValue:
        dtype = call.outputs[0].dtype
        return BoundedValue.finite(dtype, dtype.cast(np.asarray(reference(call))))

    return define(onnx, dtypes=ALL, bounds=bounds, weight=1, **fields)


def _dims(call: Call) -> tuple[Any, ...]:
    return call.x.shape[call["start"] : call["end"]]


def _draw_shape(draw: Draw, x: TensorType) -> Drawn:
    ends = {"start": range(-x.rank - 1, x.rank), "end": range(-x.rank, x.rank + 2)}
    return some_of(draw, ends, 0.4 * (draw.opset >= 15)), [x]


def _draw_constant(draw: Draw, x: TensorType) -> Drawn:
    value = {"value": Scalar(x.dtype, draw.pick((0, 1, 1, 2, 7)))}
    return {"shape": x.shape} | ({} if x.dtype is F32 and draw.chance(0.2) else value), []


def _filled(call: Call) -> Any:
    return np.full(call["shape"], call["value"].value)


def _draw_eye(draw: Draw, x: TensorType) -> Drawn:
    return some_of(draw, {"k": range(-2, 3), "dtype": draw.dtypes}), [x]


def _eye_text(template: str) -> Lowering:
    def text(call: Call, x: str) -> str:
        rows, columns = call.x.shape
        return template.format(x=x, n=rows, m=columns, dtype=call.outputs[0].dtype)

    return Lowering(text, lambda call: [not call["k"]])


def _draw_range(draw: Draw, x: TensorType) -> Drawn:
    unit = draw.pick((1.0, 0.5, 0.25)) if x.dtype.is_float else 1
    start, delta = draw.between(-4, 4) * unit, draw.pick((1, 1, 1, 2, 3, -1, -2)) * unit
    count = min(x.shape[-1], 200)
    # The limit may fall short of the next step.
    short = draw.between(0, abs(round(delta / unit)) - 1) * unit * (1 if delta > 0 else -1)
    attrs: Attrs = {"start": start, "limit": start + count * delta - short, "delta": delta}
    attrs |= {} if x.dtype is I64 else {PARAM_DTYPE: x.dtype}
    return attrs | some_of(draw, {"stash_type": (1,)}, 0.2 * (draw.opset >= 27)), []


def _range_requires(call: Call) -> Conditions:
    yield call["delta"] != 0
    dtype, ends = (
        call.attrs.get(PARAM_DTYPE, I64),
        [call[end] for end in ("start", "limit", "delta")],
    )
    yield dtype.is_float or all(end == int(end) for end in ends)


def _range_type(call: Call) -> TensorType:
    count = max(math.ceil((call["limit"] - call["start"]) / call["delta"]), 0)
    return TensorType(call.attrs.get(PARAM_DTYPE, I64), (count,))


def _range(call: Call) -> Any:
    steps = call["start"] + np.arange(call.x.size) * call["delta"]
    return steps.astype(np.float64 if call.x.dtype.is_float else call.x.dtype.numpy)


def _range_bounds(call: Call) -> BoundedValue:
    """Allow for adding the step repeatedly, with a rounding each time."""
    dtype, ref = call.x.dtype, _range(call)
    if not dtype.is_float or (dtype.cast(ref) == ref).all():
        return BoundedValue.exactly(dtype, ref)
    peak = np.abs(ref).max()
    return widened(dtype, ref, ref, ref, peak * growth(np.arange(ref.size), dtype), peak)


_RANGE_ENDS = "{start}, {limit}, {delta}"

OPS = (
    _of_types(
        "Shape",
        _dims,
        attrs={"start": 0, "end": None},
        draw=_draw_shape,
        infer=lambda call: TensorType(I64, (len(_dims(call)),)),
        empty=always,
        # A trace keeps `torch.tensor` as a constant, so a write to it would outlast the call.
        torch=lambda call, x: (
            f"torch.tensor({x}.shape[{call['start']}:{call['end']}], device={x}.device).clone()"
        ),
        tf="tf.shape({0}, tf.int64)[{start}:{end}]",
    ),
    _of_types(
        "Size",
        lambda call: call.x.size,
        infer=lambda call: TensorType(I64, ()),
        empty=always,
        torch="torch.full([], {0}.numel(), device={0}.device)",
        tf="tf.size({0}, tf.int64)",
    ),
    _of_types(
        "EyeLike",
        lambda call: np.eye(call.x.shape[0], call.x.shape[1], call["k"]),
        since=9,
        ranks=range(2, 3),
        attrs={"k": 0, "dtype": None},
        draw=_draw_eye,
        infer=lambda call: TensorType(call["dtype"] or call.x.dtype, call.x.shape),
        traits=lambda call: [f"{call.outputs[0].dtype} result"],
        torch=_eye_text("torch.eye({n}, {m}, dtype=torch.{dtype}, device={x}.device)"),
        tf=_eye_text("tf.eye({n}, {m}, dtype=tf.{dtype})"),
    ),
    _of_types(
        "ConstantOfShape",
        _filled,
        since=9,
        operands=(StaticOperand("shape"),),
        attrs={"shape": None, "value": Scalar(F32, 0)},
        sizes={"shape": 1},
        draw=_draw_constant,
        infer=lambda call: TensorType(call["value"].dtype, call["shape"]),
        empty=always,
        tf=lambda call: (
            f"tf.fill({output_shape(call)}, tf.cast({call['value'].value}, tf.{call.x.dtype}))"
        ),
    ),
    define(
        "Range",
        since=11,
        dtypes=(*FLOATS, I16, I32, I64),
        ranks=range(1, 2),
        operands=tuple(StaticOperand(name, flexible=True) for name in ("start", "limit", "delta")),
        attrs={"start": None, "limit": None, "delta": None, "stash_type": 1},
        draw=_draw_range,
        requires=_range_requires,
        infer=_range_type,
        reference=_range,
        bounds=_range_bounds,
        empty=always,
        weight=1,
        tf=Lowering(
            lambda call: f"tf.range({_RANGE_ENDS.format(**call.attrs)}, tf.{call.x.dtype})",
            lacks=(F16, I16),
        ),
    ),
)
