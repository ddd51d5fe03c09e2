"""Running sums, products and logarithms of sums."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neuri.abstract.algebra import sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS, WIDE_NUMBERS
from neuri.abstract.intervals import BoundedValue, rounded
from neuri.abstract.op import Call, Drawn, Lowering, Op, Operand, Rule, StaticOperand
from neuri.abstract.tensor import TensorType
from neuri.ops._family import always, on_axes, one_axis, some_axis, some_narrow, some_of
from neuri.ops._interval_rules import extremes, growth, multiplying, summing
from neuri.ops.unary import LIBRARY_ULPS

_FLAGS = {"exclusive": (0, 1), "reverse": (0, 1)}


def _running(function: np.ufunc) -> Callable[[Call, Any], Any]:
    def reference(call: Call, x: Any) -> Any:
        x = x.swapaxes(call["axis"], 0)
        x = x[::-1] if call["reverse"] else x
        if call["exclusive"]:
            x = np.concatenate([np.full_like(x[:1], function.identity), x[:-1]])
        totals = function.accumulate(x, 0, x.dtype)
        return (totals[::-1] if call["reverse"] else totals).swapaxes(0, call["axis"])

    return reference


def _magnitude(call: Call, x: Any) -> Any:
    # An exclusive sum may be computed as the inclusive one less the element.
    return call.apply(x) + x * call["exclusive"]


def _draw(draw: Draw, x: TensorType) -> Drawn:
    return {"axis": draw.axis(x.rank)} | some_of(draw, _FLAGS) | some_narrow(draw), [x]


def _cumulative(onnx: str, function: np.ufunc, bounds: Rule, **fields: Any) -> Op:
    name = onnx.lower()

    def torch(call: Call, x: str) -> str:
        dtype = f", dtype=torch.{call.x.dtype}" if call.x.dtype.is_integer else ""
        flip = f".flip({call['axis']})" if call["reverse"] else ""
        text = f"{x}{flip}.{name}({call['axis']}{dtype}){flip}"
        return f"{text} - {x}" if call["exclusive"] else text

    return on_axes(
        onnx,
        _running(function),
        bounds,
        WIDE_NUMBERS,
        operands=(Operand("x"), StaticOperand("axis", flexible=True)),
        attrs={"axis": None, "exclusive": 0, "reverse": 0},
        draw=_draw,
        requires=one_axis,
        empty=always,
        traits=lambda call: [flag for flag in _FLAGS if call[flag]],
        torch=Lowering(torch, lambda call: [function is np.add or not call["exclusive"]]),
        tf=lambda call, x: (
            f"tf.math.{name}({x}, {call['axis']}, "
            f"{bool(call['exclusive'])}, {bool(call['reverse'])})"
        ),
        **fields,
    )


def _log_sum_exp(call: Call, x: Any) -> Any:
    return np.logaddexp.accumulate(x, call["axis"])


def _log_sum_exp_bounds(call: Call, x: BoundedValue) -> BoundedValue:
    # Each step rounds at the size of the running result, or of the largest element so far.
    size = np.maximum.accumulate(x.magnitude(), call["axis"]) + math.log(call.axis_size) + 1
    slack = size * growth(2 * call.axis_size + LIBRARY_ULPS, x.dtype)
    return rounded(x.dtype, *extremes(call, x), 1, slack)


OPS = (
    _cumulative(
        "CumSum",
        np.add,
        summing(lambda call: call.axis_size, absolute=_magnitude),
        algebra=sum_of(lambda call: call.axis_size, absolute=_magnitude),
        since=11,
    ),
    _cumulative(
        "CumProd", np.multiply, lambda call, x: multiplying(call, call.axis_size, x), since=26
    ),
    on_axes(
        "LogCumSumExp",
        _log_sum_exp,
        _log_sum_exp_bounds,
        FLOATS,
        since=29,
        attrs={"axis": 0},
        draw=lambda draw, x: (some_axis(draw, x, 0.8), [x]),
        requires=one_axis,
        empty=always,
        weight=6,
    ),
)
