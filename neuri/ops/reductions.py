"""Reductions over axes."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from neuri.abstract.algebra import Algebra, sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BOOL, FLOATS, I8, INTEGERS, U8, WIDE_NUMBERS, DType
from neuri.abstract.intervals import BoundedValue, rounded
from neuri.abstract.nonfinite import NonFiniteSupport
from neuri.abstract.op import Call, Drawn, Lowering, Op, Operand, Rule, StaticOperand
from neuri.abstract.tensor import TensorType
from neuri.ops._family import define, normal_axes, reduced, some_of, valid_axes
from neuri.ops._interval_rules import (
    by_kind,
    extremes,
    growth,
    integer_magnitude,
    multiplying,
    ordered,
    summing,
)
from neuri.ops._nondifferentiable import AT_ZERO, ties
from neuri.ops.unary import LIBRARY_ULPS


def _axes(call: Call) -> tuple[int, ...]:
    if call["axes"]:
        return normal_axes(call["axes"], call.x.rank)
    return () if call["noop_with_empty_axes"] else tuple(range(call.x.rank))


def _count(call: Call) -> int:
    return prod([call.x.shape[axis] for axis in _axes(call)])


def _over(function: np.ufunc, call: Call, x: Any) -> Any:
    return function.reduce(x, _axes(call), x.dtype, keepdims=bool(call["keepdims"]))


def _reduction(
    onnx: str,
    reference: Callable[[Call, Any], Any],
    bounds: Rule,
    dtypes: tuple[DType, ...] = WIDE_NUMBERS,
    *,
    axes_since: int = 18,
    plain: bool = True,
    has_identity: bool = False,
    **fields: Any,
) -> Op:
    """Define a Reduce operator. With `has_identity`, it may reduce an empty axis.

    `plain` says that reducing over no axis returns the operand. For the others, such as ReduceL1,
    ONNX releases disagree on whether it still takes |x|.
    """

    def draw_axes(draw: Draw, x: TensorType) -> Drawn:
        attrs = some_of(draw, {"keepdims": (0, 0, 1)})
        if x.rank and draw.chance(0.88):
            count = 1 if draw.chance(0.6) else draw.between(1, x.rank)
            attrs["axes"] = draw.axes(x.rank, count)
        elif draw.opset >= axes_since:
            attrs |= some_of(draw, {"axes": ((),)}, 0.3)
        if draw.opset >= axes_since and (plain or attrs.get("axes")):
            share = 0.05 if attrs.get("axes") else 0.4
            attrs |= some_of(draw, {"noop_with_empty_axes": (1,)}, share)
        return attrs, [x]

    return define(
        onnx,
        dtypes=dtypes,
        operands=(Operand("x"), StaticOperand("axes", since=axes_since)),
        attrs={"axes": None, "keepdims": 1, "noop_with_empty_axes": 0},
        draw=draw_axes,
        requires=lambda call: [
            valid_axes(call["axes"] or (), call.x.rank),
            plain or bool(call["axes"]) or not call["noop_with_empty_axes"],
        ],
        empty=lambda call: has_identity or _count(call) > 0,
        infer=lambda call: call.x.with_shape(reduced(call.x.shape, _axes(call), call["keepdims"])),
        reference=reference,
        bounds=bounds,
        **fields,
    )


def _sum(call: Call, x: Any) -> Any:
    return _over(np.add, call, x)


def _mean(call: Call, x: Any) -> Any:
    total, count = _sum(call, x), _count(call)
    return total / count if x.dtype.kind == "f" else (total - np.fmod(total, count)) // count


def _integer_mean(call: Call, x: BoundedValue) -> BoundedValue:
    """Accept either rounding of a mean of integers, since ONNX does not say which."""
    total, count = _sum(call, x.ref), _count(call)
    value = BoundedValue(x.dtype, _mean(call, x.ref), total // count, -(-total // count))
    return value.only_where(_sum(call, integer_magnitude(x)) < x.dtype.highest)


def _sum_square(call: Call, x: Any) -> Any:
    return _sum(call, x * x)


def _l2_norm(call: Call, x: BoundedValue) -> BoundedValue:
    squares = Call(_SUM_SQUARE, call.attrs, call.inputs, call.opset).evaluate([x])[0]
    lo, hi = np.sqrt(np.maximum(squares.lo, 0.0)), np.sqrt(squares.hi)
    return rounded(x.dtype, call.apply(x.ref), lo, hi, ulps=2)


def _log_sum(call: Call, x: BoundedValue) -> BoundedValue:
    total = Call(_SUM, call.attrs, call.inputs, call.opset).evaluate([x])[0]
    lo, hi = np.log(np.where(total.lo > 0, total.lo, np.nan)), np.log(total.hi)
    return rounded(x.dtype, np.log(total.ref), lo, hi, LIBRARY_ULPS, 2 * x.dtype.eps)


def _log_sum_exp(call: Call, x: Any) -> Any:
    top = x.max(_axes(call), keepdims=True)
    logarithm = np.log(_sum(call, np.exp(x - top)))
    return logarithm + top.reshape(logarithm.shape)


def _log_sum_exp_bounds(call: Call, x: BoundedValue) -> BoundedValue:
    count, dtype = _count(call), x.dtype
    largest = _over(np.maximum, call, x.magnitude())
    slack = growth(count, dtype) + (2 * LIBRARY_ULPS + largest) * dtype.eps
    value = rounded(dtype, *extremes(call, x), LIBRARY_ULPS, slack)
    # ONNX's own formula does not subtract the maximum first, so it overflows and underflows.
    normal = np.log(np.finfo(dtype.numpy).tiny)
    known = (value.hi < np.log(dtype.highest)) & (value.lo > normal + np.log(count))
    return value.only_where(known)


def _torch(text: str | Callable[[Call], str], **fields: Any) -> Lowering:
    """Lower to `text`, which has the fields {x}, {axes}, {keep} and, for integers, {dtype}."""

    def emit(call: Call, x: str) -> str:
        # PyTorch widens the sum or product of integers unless it is told not to.
        dtype = f", dtype=torch.{call.x.dtype}" if call.x.dtype.is_integer else ""
        template = text(call) if callable(text) else text
        return template.format(x=x, axes=list(_axes(call)), keep=_keep(call), dtype=dtype)

    # To PyTorch, no axes means all of them.
    return Lowering(emit, lambda call: [bool(_axes(call)) or not call.x.rank], **fields)


def _keep(call: Call) -> bool:
    return bool(call["keepdims"])


def _torch_product(call: Call) -> str:
    steps = [f".prod({axis}, {{keep}}{{dtype}})" for axis in sorted(_axes(call), reverse=True)]
    return "{x}" + ("".join(steps) or ".prod(0{dtype})")


def _tf(function: str, operand: str = "{}", for_bool: str = "") -> Callable[[Call, str], str]:
    return lambda call, x: (
        f"tf.{for_bool if call.x.dtype is BOOL else function}"
        f"({operand.format(x)}, {list(_axes(call))}, {_keep(call)})"
    )


def _extremum(onnx: str, function: np.ufunc, name: str, for_bool: str) -> Op:
    return _reduction(
        onnx,
        lambda call, x: _over(function, call, x),
        ordered,
        (*WIDE_NUMBERS, I8, U8, BOOL),
        selects=True,
        nondifferentiable=ties,
        takes=NonFiniteSupport.INFINITE,
        torch=_torch(f"{{x}}.a{name}({{axes}}, {{keep}})"),
        tf=_tf(f"reduce_{name}", for_bool=for_bool),
    )


_SUM_SQUARE = _reduction(
    "ReduceSumSquare",
    _sum_square,
    summing(_count),
    algebra=sum_of(_count, multiplies=True),
    plain=False,
    has_identity=True,
    torch=_torch("{x}.square().sum({axes}, {keep}{dtype})"),
    tf=_tf("reduce_sum", "tf.square({})"),
)

_SUM = _reduction(
    "ReduceSum",
    _sum,
    summing(_count),
    algebra=sum_of(_count),
    axes_since=13,
    has_identity=True,
    weight=3,
    torch=_torch("{x}.sum({axes}, {keep}{dtype})"),
    tf=_tf("reduce_sum"),
)

OPS = (
    _SUM,
    _reduction(
        "ReduceLogSum",
        lambda call, x: np.log(_sum(call, x)),
        _log_sum,
        FLOATS,
        plain=False,
        torch=_torch("{x}.sum({axes}, {keep}).log()"),
        tf=lambda call, x: f"tf.math.log({_tf('reduce_sum')(call, x)})",
    ),
    _reduction(
        "ReduceMean",
        _mean,
        by_kind(summing(_count, mean=True), _integer_mean),
        algebra=sum_of(_count, averages=True),
        weight=3,
        torch=_torch("{x}.mean({axes}, {keep})", lacks=INTEGERS),
        tf=_tf("reduce_mean"),
    ),
    _extremum("ReduceMax", np.maximum, "max", "reduce_any"),
    _extremum("ReduceMin", np.minimum, "min", "reduce_all"),
    _reduction(
        "ReduceProd",
        lambda call, x: _over(np.multiply, call, x),
        lambda call, x: multiplying(call, _count(call), x),
        algebra=lambda call, x: Algebra(_count(call), multiplies=True),
        has_identity=True,
        torch=_torch(_torch_product),
        tf=_tf("reduce_prod"),
    ),
    _reduction(
        "ReduceL1",
        lambda call, x: _sum(call, np.abs(x)),
        summing(_count),
        algebra=sum_of(_count),
        plain=False,
        has_identity=True,
        nondifferentiable=AT_ZERO,
        torch=_torch("{x}.abs().sum({axes}, {keep}{dtype})"),
        tf=_tf("reduce_sum", "tf.abs({})"),
    ),
    _reduction(
        "ReduceL2",
        lambda call, x: np.sqrt(_sum_square(call, x)),
        _l2_norm,
        FLOATS,
        has_identity=True,
        plain=False,
        nondifferentiable=AT_ZERO,
        torch=_torch("torch.linalg.vector_norm({x}, 2, {axes}, {keep})"),
        tf=_tf("math.reduce_euclidean_norm"),
    ),
    _SUM_SQUARE,
    _reduction(
        "ReduceLogSumExp",
        _log_sum_exp,
        _log_sum_exp_bounds,
        FLOATS,
        plain=False,
        torch=_torch(lambda call: f"{{x}}.logsumexp({list(_axes(call)) or 0}, {{keep}})"),
        tf=_tf("reduce_logsumexp"),
    ),
)
