"""Softmax and BatchNormalization."""

import math
from typing import Any

import numpy as np

from neuri.abstract.algebra import Algebra
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS
from neuri.abstract.intervals import BoundedValue, rounded, widened
from neuri.abstract.op import RESULTS, Call, Conditions, Drawn, Lowering, Op, Operand, Rule
from neuri.abstract.tensor import TensorType
from neuri.ops._family import (
    always,
    constant,
    on_axes,
    one_axis,
    present,
    ranks_from,
    same_shape,
    single,
    some_axis,
    some_of,
    within,
)
from neuri.ops._interval_rules import coarse, growth, hull
from neuri.ops._lowering import one_result
from neuri.ops._moments import EPSILONS, affine, reshaped, standardised
from neuri.ops.unary import LIBRARY_ULPS


def _log_softmax(call: Call, x: Any) -> Any:
    shifted = x - x.max(call["axis"], keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(call["axis"], keepdims=True))


def _log_error(call: Call, x: BoundedValue, logarithm: Any) -> Any:
    """Return the greatest error in the logarithm of a softmax."""
    axis, dtype = call["axis"], x.dtype
    error = growth(x.ref.shape[axis], dtype) + (2 * LIBRARY_ULPS - logarithm) * dtype.eps
    return error if x.exact else error + 2 * x.radius().max(axis, keepdims=True)


def _softmax_bounds(call: Call, x: BoundedValue) -> BoundedValue:
    logarithm = _log_softmax(call, x.ref)
    ref, factor = np.exp(logarithm), np.exp(_log_error(call, x, logarithm))
    return rounded(x.dtype, ref, ref / factor, ref * factor, ulps=1)


def _log_softmax_bounds(call: Call, x: BoundedValue) -> BoundedValue:
    ref = call.apply(x.ref)
    # x - (max + log(sum)) rounds at the size of x.
    slack = _log_error(call, x, ref) + x.magnitude() * x.dtype.eps
    return rounded(x.dtype, ref, ref, ref, 1, slack)


def _along_one_axis(call: Call) -> Conditions:
    """Require that one axis is normalised. Before opset 13, all from `axis` on are."""
    yield from one_axis(call)
    if call.opset < 13:
        yield "axis" in call.attrs and math.prod(call.x.shape[call.axis + 1 :]) == 1


def _along_axis(onnx: str, reference: Any, bounds: Rule, **fields: Any) -> Op:
    return on_axes(
        onnx,
        reference,
        bounds,
        FLOATS,
        attrs={"axis": -1},
        draw=lambda draw, x: (some_axis(draw, x, 0.8), [x]),
        requires=_along_one_axis,
        empty=always,
        **fields,
    )


def _draw_batch_norm(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"epsilon": EPSILONS, "momentum": single(0.9, 0.1)}, 0.4)
    if draw.opset >= 14 and draw.chance(0.1):
        attrs |= {"training_mode": 1, RESULTS: 3} if draw.chance(0.8) else {"training_mode": 0}
    return attrs, [x, *[x.with_shape(x.shape[1:2]) for _ in range(4)]]


def _batch_norm_traits(call: Call) -> list[str]:
    is_mixed = any(operand.dtype is not call.x.dtype for operand in call.inputs)
    return present({"training": call["training_mode"], "mixed dtypes": is_mixed})


def _batch_norm_requires(call: Call) -> Conditions:
    yield call[RESULTS] == (3 if call["training_mode"] else 1)
    for statistic in call.inputs[1:]:
        yield from same_shape(statistic.shape, (call.x.shape[1],))


def _per_channel(call: Call, vector: Any) -> Any:
    return np.reshape(vector, (-1,) + (1,) * (call.x.rank - 2))


def _batch_norm(call: Call, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    gain = _per_channel(call, scale / np.sqrt(variance + call["epsilon"]))
    return (x - _per_channel(call, mean)) * gain + _per_channel(call, bias)


# Inference: a sum, a root and a quotient for the gain, and then a difference, a product and a sum.
_BATCH_NORM_ALGEBRA = Algebra(
    6,
    adds=True,
    multiplies=True,
    divisors=(4,),
    absolute=lambda call, x, scale, bias, mean, variance: _batch_norm(
        call, x, scale, bias, -mean, variance
    ),
)


def _training_bounds(
    call: Call, x: BoundedValue, scale: BoundedValue, bias: BoundedValue, *running: BoundedValue
) -> Any:
    """Bound training mode, which uses the batch's statistics and updates the running ones."""
    dtype, momentum, spread = x.dtype, call["momentum"], (-1,) + (1,) * (call.x.rank - 2)
    found = standardised(x, (0, *range(2, call.x.rank)), call["epsilon"])
    results = [affine(found, reshaped(scale, spread), reshaped(bias, spread))]
    for old, new in zip(running, (found.mean, found.variance), strict=True):
        new = reshaped(new, (-1,))
        ref = old.ref * momentum + new.ref * (1 - momentum)
        peak = old.magnitude() + new.magnitude()
        error = old.radius() + new.radius() + peak * (4 * dtype.eps * coarse(dtype))
        results.append(widened(dtype, ref, ref, ref, error, peak))
    return results


def _batch_norm_bounds(call: Call, x: BoundedValue, *vectors: BoundedValue) -> BoundedValue:
    """Bound inference, also in the form x * gain + (bias - mean * gain), which cancels more."""
    scale, bias, mean, variance = vectors
    dtype, epsilon = x.dtype, call["epsilon"]
    ref = call.apply(x.ref, scale.ref, bias.ref, mean.ref, variance.ref)
    # Epsilon itself may be rounded to the tensor's type, or be the default in double precision.
    slack = epsilon * dtype.eps * coarse(dtype) + dtype.tiny
    roots = np.sqrt(variance.lo + (epsilon - slack)), np.sqrt(variance.hi + (epsilon + slack))
    low, high = hull([end / root for end in (scale.lo, scale.hi) for root in roots])
    gain = _per_channel(call, np.maximum(-low, high))
    reach = x.magnitude() + _per_channel(call, mean.magnitude())
    peak = reach * gain + _per_channel(call, bias.magnitude())
    error = (
        (x.radius() + _per_channel(call, mean.radius())) * gain
        + reach * _per_channel(call, high - low)
        + _per_channel(call, bias.radius())
        + peak * (6 * dtype.eps)
        + (reach + gain) * dtype.tiny
    )
    normalised = reach * _per_channel(call, np.maximum(1 / roots[0], 1.0))
    return widened(dtype, ref, ref, ref, error, np.maximum(peak, normalised))


def _tf_batch_norm(call: Call, x: str, scale: str, bias: str, mean: str, variance: str) -> str:
    spread = f"[:{', None' * (call.x.rank - 2)}]" if call.x.rank > 2 else ""
    vectors = ", ".join(name + spread for name in (mean, variance, bias, scale))
    return f"tf.nn.batch_normalization({x}, {vectors}, {call['epsilon']})"


OPS = (
    _along_axis(
        "Softmax",
        lambda call, x: np.exp(_log_softmax(call, x)),
        _softmax_bounds,
        weight=3,
        torch="torch.softmax({0}, {axis})",
        tf="tf.nn.softmax({0}, {axis})",
    ),
    _along_axis(
        "LogSoftmax",
        _log_softmax,
        _log_softmax_bounds,
        torch="torch.log_softmax({0}, {axis})",
        tf="tf.nn.log_softmax({0}, {axis})",
    ),
    on_axes(
        "BatchNormalization",
        _batch_norm,
        lambda call, *values: (_training_bounds if call["training_mode"] else _batch_norm_bounds)(
            call, *values
        ),
        FLOATS,
        name="BatchNorm",
        ranks=ranks_from(2),
        operands=(
            Operand("x"),
            constant("scale"),
            constant("bias"),
            constant("mean"),
            constant("variance", within(0, math.inf, nonzero=True)),
        ),
        attrs={"epsilon": EPSILONS[0], "momentum": single(0.9)[0], "training_mode": 0, RESULTS: 1},
        draw=_draw_batch_norm,
        requires=_batch_norm_requires,
        algebra=lambda call, *values: None if call["training_mode"] else _BATCH_NORM_ALGEBRA,
        infer=lambda call: [call.x, *call.inputs[3:]] if call["training_mode"] else call.x,
        traits=_batch_norm_traits,
        # PyTorch refuses statistics that need a gradient.
        torch=Lowering(
            "F.batch_norm({0}, {3}.detach(), {4}.detach(), {1}, {2}, eps={epsilon})", one_result
        ),
        tf=Lowering(_tf_batch_norm, one_result),
        weight=3,
    ),
)
