"""PyTorch's writes into a tensor or a view of it. ONNX has no such operators.

Here each gives a new tensor. Written in place, it changes its first operand.
"""

from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BOOL
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import Attrs, Call, Conditions, Drawn, Lowering, Operand
from neuri.abstract.tensor import Shape, TensorType
from neuri.ops import arithmetic
from neuri.ops._family import define, on_axes, replaced, same_shape, valid_axes
from neuri.ops._interval_rules import ordered
from neuri.ops._lowering import span, subscript

_COMBINED = {op.onnx.lower(): op for op in arithmetic.OPS if op.onnx in ("Add", "Mul")}


def _draw_update(draw: Draw, x: TensorType) -> Drawn:
    axis = draw.between(0, x.rank - 1)
    action = "copy" if x.dtype is BOOL else draw.pick(("copy", "copy", *_COMBINED))
    attrs: Attrs = {"axis": axis, "start": draw.between(0, x.shape[axis] - 1), "action": action}
    if draw.chance(0.6):
        attrs["end"] = draw.between(attrs["start"] + 1, x.shape[axis])
        attrs["step"] = draw.between(1, 2)
    return attrs, [x, x.with_shape(_view_shape(x.shape, attrs))]


def _view_shape(shape: Shape, attrs: Attrs) -> Shape:
    """With no end, it selects one index and drops the axis."""
    axis = attrs["axis"]
    if "end" not in attrs:
        return shape[:axis] + shape[axis + 1 :]
    return replaced(shape, axis, len(range(attrs["start"], attrs["end"], attrs["step"])))


def _update_requires(call: Call) -> Conditions:
    yield call["axis"] >= 0 and valid_axes([call["axis"]], call.x.rank)
    yield call["action"] == "copy" or (call["action"] in _COMBINED and call.x.dtype is not BOOL)
    yield call["start"] >= 0 and call["step"] > 0
    yield (call["end"] or call["start"] + 1) <= call.axis_size
    yield from same_shape(_view_shape(call.x.shape, call.attrs), call.inputs[1].shape)


def _index(call: Call) -> tuple[Any, ...]:
    part = slice(call["start"], call["end"], call["step"]) if call["end"] else call["start"]
    return (slice(None),) * call["axis"] + (part,)


def _scatter(call: Call, x: Any, part: Any) -> Any:
    result = np.array(x)
    result[_index(call)] = part
    return result


def _update_bounds(call: Call, x: BoundedValue, source: BoundedValue) -> BoundedValue:
    if op := _COMBINED.get(call["action"]):
        index = _index(call)
        view = BoundedValue(x.dtype, x.ref[index], x.lo[index], x.hi[index])
        (source,) = Call(op, {}, [call.inputs[1]] * 2, call.opset).evaluate([view, source])
    return ordered(call, x, source)


def _view(call: Call, x: str) -> str:
    part = span(call["start"], call["end"], call["step"]) if call["end"] else str(call["start"])
    return subscript(x, [":"] * call["axis"] + [part])


def _torch_scatter(call: Call, x: str, source: str) -> str:
    if call["action"] != "copy":
        source = f"{_view(call, x)}.{call['action']}({source})"
    if call["end"]:
        ends = f"{call['start']}, {call['end']}, {call['step']}"
        return f"torch.slice_scatter({x}, {source}, {call['axis']}, {ends})"
    return f"torch.select_scatter({x}, {source}, {call['axis']}, {call['start']})"


OPS = (
    on_axes(
        "",
        _scatter,
        _update_bounds,
        ALL,
        name="ViewUpdate",
        operands=(Operand("x"), Operand("source")),
        attrs={"axis": None, "start": None, "end": None, "step": 1, "action": "copy"},
        draw=_draw_update,
        requires=_update_requires,
        weight=14,
        torch=Lowering(
            _torch_scatter,
            in_place=lambda call, x, source: f"{_view(call, x)}.{call['action']}_({source})",
        ),
    ),
    define(
        "",
        name="Fill",
        dtypes=ALL,
        attrs={"value": None},
        draw=lambda draw, x: ({"value": draw.pick((0, 1, 2, 7))}, [x]),
        reference=lambda call, x: np.full(x.shape, call["value"], x.dtype),
        bounds=lambda call, x: BoundedValue.exactly(x.dtype, call.apply(x.ref)),
        # High, since most draws are rejected for their constant result.
        weight=12,
        torch=Lowering("torch.full_like({0}, {value})", in_place="{0}.fill_({value})"),
    ),
)
