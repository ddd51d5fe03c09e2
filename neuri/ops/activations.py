"""Activation functions, and Clip."""

import math
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BOOL, F32, F64, FLOATS, NUMBERS, SIGNED, WIDE_NUMBERS
from neuri.abstract.intervals import BoundedValue, Undefined, correctly_rounded, rounded
from neuri.abstract.nonfinite import NonFiniteSupport
from neuri.abstract.op import RESULTS, Call, Conditions, Drawn, Lowering, Operand, Rule
from neuri.abstract.tensor import TensorType
from neuri.ops._family import (
    always,
    constant,
    define,
    partner_shape,
    single,
    some_of,
    stretches_to,
    unary,
    within,
)
from neuri.ops._interval_rules import by_kind, coarse, corners, extremes, ordered, smooth
from neuri.ops._lowering import torch_function
from neuri.ops._nondifferentiable import AT_ZERO, at_points, crossings
from neuri.ops.unary import LIBRARY_ULPS, erf


def _softplus(x: Any) -> Any:
    return np.logaddexp(0.0, x)


def _elu(x: Any, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _hard_sigmoid(x: Any, alpha: float, beta: float) -> Any:
    return np.minimum(np.maximum(alpha * x + beta, 0.0), 1.0)


def _gelu(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def _at_minus_infinity(call: Call, x: BoundedValue) -> Any:
    """Mark where a gated activation's formula gives NaN, and its limit is 0. Either is right."""
    return np.isneginf(x.ref)


def _gated(lowest_at: float) -> Rule:
    """Bound x times a gate between 0 and 1. The gate's absolute error is scaled by x."""

    def rule(call: Call, x: BoundedValue) -> BoundedValue:
        # ONNX defines these by function bodies whose constants are float32.
        ulps = LIBRARY_ULPS * coarse(x.dtype)
        slack = x.magnitude() * (ulps * x.dtype.eps)
        return rounded(x.dtype, *extremes(call, x, (lowest_at,)), ulps, slack)

    return rule


def _shrink(x: Any, bias: float, lambd: float) -> Any:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0.0))


def _shrink_bounds(call: Call, x: BoundedValue) -> BoundedValue:
    limit = call["lambd"]
    # It jumps at each limit, so both sides of one that is within reach are candidates.
    turns = [np.nextafter(side * limit, end) for side in (-1, 1) for end in (-np.inf, np.inf)]
    return correctly_rounded(x.dtype, *extremes(call, x, turns)).only_where(x.determined())


def _dropout(call: Call, x: Any, *switches: Any) -> Any:
    return [x, np.ones(x.shape, bool)] if call[RESULTS] > 1 else x


def _dropout_bounds(call: Call, x: BoundedValue, ratio: Any = None, training: Any = None) -> Any:
    if ratio is not None and not 0 <= ratio.lo <= ratio.hi < 1:
        raise Undefined("a ratio outside [0, 1)")
    is_random = training is not None and training.hi and (ratio is None or ratio.hi or ratio.lo)
    mask = BoundedValue.exactly(BOOL, np.ones(x.ref.shape, bool))
    # Before opset 12, nothing is said about the mask outside training.
    mask = mask.only_where(mask.ref & (not is_random and call.opset >= 12))
    x = x.only_where(np.False_) if is_random else x
    return [x, mask] if call[RESULTS] > 1 else x


def _draw_dropout(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {RESULTS: (2,), "seed": (0, 7)}, 0.15)
    if draw.opset < 12:
        attrs |= some_of(draw, {"ratio": (0.0, 0.25)}, 0.5)
    switches = [TensorType(draw.pick((F32, x.dtype)), ()), TensorType(BOOL, ())]
    return attrs, [x, *switches[: draw.between(0, 2) * (draw.opset >= 12)]]


def _draw_prelu(draw: Draw, x: TensorType) -> Drawn:
    return {}, [x, x.with_shape(partner_shape(draw, x.shape, enlarge=False))]


def _prelu_bounds(call: Call, x: BoundedValue, slope: BoundedValue) -> BoundedValue:
    ref, lo, hi = corners(call, x, slope)
    if not x.exact:
        spans_zero = (x.lo < 0) & (x.hi > 0)
        lo = np.where(spans_zero, np.minimum(lo, 0.0), lo)
    # An implementation may multiply first and select afterwards.
    return correctly_rounded(x.dtype, ref, lo, hi).only_where(slope.determined())


def _draw_clip(draw: Draw, x: TensorType) -> Drawn:
    return {}, [x, *[x.with_shape(()) if draw.chance(0.8) else None for _ in range(2)]]


def _clip(call: Call, x: Any, low: Any = None, high: Any = None) -> Any:
    low, high = call["min"] if low is None else low, call["max"] if high is None else high
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _torch_hard_sigmoid(call: Call, x: str) -> str:
    if (call["alpha"], call["beta"]) == single(1 / 6, 0.5):
        return f"F.hardsigmoid({x})"
    return f"torch.clamp({call['alpha']} * {x} + {call['beta']}, 0, 1)"


def _tf_elu(x: str, alpha: float) -> str:
    return f"tf.nn.elu({x})" if alpha == 1 else f"tf.where({x} > 0, {x}, {alpha} * tf.nn.elu({x}))"


def _torch_shrink(call: Call, x: str) -> str:
    bias, limit = call["bias"], call["lambd"]
    if bias == limit:
        return f"F.softshrink({x}, {limit})"
    if not bias:
        return f"F.hardshrink({x}, {limit})"
    return f"torch.where({x}.abs() > {limit}, {x} - {x}.sign() * {bias}, 0)"


def _torch_prelu(call: Call, x: str, slope: str) -> str:
    shape = call.inputs[1].shape
    per_channel = call.x.rank > 1 and shape == (call.x.shape[1],) + (1,) * (call.x.rank - 2)
    if call.x.dtype.is_float and (per_channel or call.inputs[1].size == 1):
        return f"F.prelu({x}, {slope}.flatten())"
    return f"torch.where({x} < 0, {x} * {slope}, {x})"


def _tf_clip(call: Call, x: str, low: str | None = None, high: str | None = None) -> str:
    # tf.clip_by_value lets the lower limit win where ONNX lets the upper one.
    text = f"tf.maximum({x}, {low})" if low else f"tf.identity({x})"
    return f"tf.minimum({text if low else x}, {high})" if high else text


def _plain_dropout(call: Call) -> Conditions:
    return [len(call.inputs) == call[RESULTS] == 1]


_SELU = single(1.67326319, 1.05070102)
# exp(x) - 1 cancels near zero, and the attributes scale what is left by up to six.
_exponential_unit = smooth(LIBRARY_ULPS, absolute=8, turns=(0.0,), float32_constants=True)

OPS = (
    unary(
        "Relu",
        lambda x: np.maximum(x, 0),
        ordered,
        FLOATS + SIGNED,
        name="ReLU",
        selects=True,
        weight=4,
        nondifferentiable=AT_ZERO,
        torch=torch_function("relu"),
        tf="tf.nn.relu({0})",
    ),
    unary(
        "LeakyRelu",
        lambda x, alpha: np.where(x < 0, alpha * x, x),
        smooth(2, turns=(0.0,), float32_constants=True),
        # With no slope it is Relu, which gives 0 there.
        implementation_defined=lambda call, x: _at_minus_infinity(call, x) & (call["alpha"] == 0),
        name="LeakyReLU",
        selects=True,
        choices={"alpha": single(0.01, 0.0, 0.1, 0.2, 1.0, 2.0, -0.5)},
        nondifferentiable=AT_ZERO,
        torch=Lowering("F.leaky_relu({0}, {alpha})", in_place="F.leaky_relu_({0}, {alpha})"),
        tf="tf.nn.leaky_relu({0}, {alpha})",
    ),
    unary(
        "ThresholdedRelu",
        lambda x, alpha: x * (x > alpha),
        ordered,
        # Thresholds that every float type holds exactly.
        choices={"alpha": (1.0, 0.0, 0.25, 0.5, 2.0)},
        since=10,
        requires=lambda call: [call["alpha"] >= 0],
        takes=NonFiniteSupport.FINITE,
        nondifferentiable=at_points(lambda call: [call["alpha"]]),
        torch=Lowering("F.threshold({0}, {alpha}, 0)", in_place="F.threshold_({0}, {alpha}, 0)"),
        tf="tf.where({0} > {alpha}, {0}, tf.zeros_like({0}))",
    ),
    unary(
        "Sigmoid",
        lambda x: 1 / (1 + np.exp(-x)),
        smooth(LIBRARY_ULPS, absolute=2),
        weight=3,
        torch=torch_function("sigmoid"),
        tf="tf.sigmoid({0})",
    ),
    unary(
        "HardSigmoid",
        _hard_sigmoid,
        smooth(2, absolute=2, float32_constants=True),
        choices={"alpha": single(0.2, 1 / 6, 0.5, 1.0, -0.25), "beta": single(0.5, 0.0, 0.6, 1.0)},
        nondifferentiable=at_points(
            lambda call: [(end - call["beta"]) / call["alpha"] for end in (0, 1)]
        ),
        torch=_torch_hard_sigmoid,
        tf="tf.clip_by_value({alpha} * {0} + {beta}, 0, 1)",
    ),
    unary(
        "HardSwish",
        lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
        _gated(-1.5),
        implementation_defined=_at_minus_infinity,
        since=14,
        nondifferentiable=at_points([-3.0, 3.0]),
        torch="F.hardswish({0})",
        tf="{0} * (tf.nn.relu6({0} + 3) / 6)",
    ),
    unary(
        "Softplus",
        _softplus,
        # ONNX's own formula, log(exp(x) + 1), overflows where exp does.
        smooth(LIBRARY_ULPS, absolute=2, defined=lambda x: x.hi < math.log(x.dtype.highest)),
        # Past its threshold PyTorch returns x, and the default of 20 is too low for float64.
        torch=lambda call, x: f"F.softplus({x}{', threshold=40' if call.x.dtype is F64 else ''})",
        tf="tf.nn.softplus({0})",
    ),
    unary(
        "Softsign",
        lambda x: x / (1 + np.abs(x)),
        smooth(LIBRARY_ULPS),
        implementation_defined=lambda call, x: np.isinf(x.ref),
        torch="F.softsign({0})",
        tf="tf.nn.softsign({0})",
    ),
    unary(
        "Elu",
        _elu,
        _exponential_unit,
        choices={"alpha": single(1.0, 0.1, 0.5, 2.0)},
        nondifferentiable=AT_ZERO,
        torch=Lowering("F.elu({0}, {alpha})", in_place="F.elu_({0}, {alpha})"),
        tf=lambda call, x: _tf_elu(x, call["alpha"]),
    ),
    unary(
        "Selu",
        lambda x, alpha, gamma: gamma * _elu(x, alpha),
        _exponential_unit,
        choices={"alpha": (_SELU[0], 1.0, 2.0), "gamma": (_SELU[1], 0.5, 3.0)},
        nondifferentiable=AT_ZERO,
        torch=lambda call, x: (
            f"F.selu({x})"
            if (call["alpha"], call["gamma"]) == _SELU
            else f"{call['gamma']} * F.elu({x}, {call['alpha']})"
        ),
        tf=lambda call, x: (
            f"tf.nn.selu({x})"
            if (call["alpha"], call["gamma"]) == _SELU
            else f"{call['gamma']} * {_tf_elu(x, call['alpha'])}"
        ),
    ),
    unary(
        "Celu",
        lambda x, alpha: alpha * _elu(x / alpha, 1.0),
        _exponential_unit,
        choices={"alpha": single(1.0, 0.3, 0.5, 2.0)},
        since=12,
        torch="F.celu({0}, {alpha})",
        tf="{alpha} * tf.nn.elu({0} / {alpha})",
    ),
    unary(
        "Gelu",
        _gelu,
        _gated(-0.752),
        implementation_defined=_at_minus_infinity,
        name="GELU",
        choices={"approximate": ("none", "tanh")},
        since=20,
        torch="F.gelu({0}, approximate={approximate!r})",
        tf=lambda call, x: f"tf.nn.gelu({x}, approximate={call['approximate'] == 'tanh'})",
    ),
    unary(
        "Mish",
        lambda x: x * np.tanh(_softplus(x)),
        _gated(-1.1924),
        implementation_defined=_at_minus_infinity,
        since=18,
        torch="F.mish({0})",
        tf="{0} * tf.tanh(tf.nn.softplus({0}))",
    ),
    unary(
        "Swish",
        lambda x, alpha: x / (1 + np.exp(-alpha * x)),
        lambda call, x: _gated(-1.2785 / call["alpha"])(call, x),
        implementation_defined=_at_minus_infinity,
        choices={"alpha": single(1.0, 0.5, 1.702)},
        since=24,
        requires=lambda call: [call["alpha"] > 0],
        torch=lambda call, x: (
            f"F.silu({x})" if call["alpha"] == 1 else f"{x} * torch.sigmoid({call['alpha']} * {x})"
        ),
        tf="tf.nn.silu({0}, {alpha})",
    ),
    unary(
        "Shrink",
        _shrink,
        _shrink_bounds,
        choices={"bias": (0.0, 0.5, 1.5), "lambd": (0.5, 0.0, 1.5)},
        since=9,
        weight=1,
        takes=NonFiniteSupport.FINITE,
        nondifferentiable=at_points(lambda call: [-call["lambd"], call["lambd"]]),
        torch=_torch_shrink,
        tf="tf.where(tf.abs({0}) > {lambd}, {0} - tf.sign({0}) * {bias}, tf.zeros_like({0}))",
    ),
    define(
        "Dropout",
        dtypes=FLOATS,
        operands=(
            Operand("x"),
            constant("ratio", within(0, 0.75)),
            constant("training_mode", within(0, 0)),
        ),
        attrs={"seed": None, "ratio": None, RESULTS: 1},
        draw=_draw_dropout,
        requires=lambda call: [
            call.opset >= 10 or call[RESULTS] == 1,
            *[switch is None or not switch.rank for switch in call.inputs[1:]],
        ],
        infer=lambda call: [call.x, call.x._replace(dtype=BOOL)] if call[RESULTS] > 1 else call.x,
        reference=_dropout,
        selects=True,
        bounds=_dropout_bounds,
        traits=lambda call: ["mask"] if call[RESULTS] > 1 else [],
        torch=Lowering("F.dropout({0}, 0.5, False)", _plain_dropout, view=None),
        tf=Lowering("tf.nn.dropout({0}, 0.0)", _plain_dropout),
    ),
    define(
        "PRelu",
        name="PReLU",
        selects=True,
        dtypes=WIDE_NUMBERS,
        operands=(Operand("x"), constant("slope")),
        draw=_draw_prelu,
        requires=lambda call: stretches_to(call.inputs[1].shape, call.x.shape),
        any_shapes=True,
        reference=lambda call, x, slope: np.where(x < 0, x * slope, x),
        bounds=by_kind(_prelu_bounds),
        traits=lambda call: [f"slope of rank {call.inputs[1].rank}"],
        nondifferentiable=AT_ZERO,
        torch=_torch_prelu,
        tf="tf.where({0} < 0, {0} * {1}, {0})",
        empty=always,
    ),
    define(
        "Clip",
        # Before opset 11 the limits are attributes.
        attrs={"min": None, "max": None},
        dtypes=NUMBERS,
        operands=(Operand("x"), constant("min", within(-3, 1)), constant("max", within(0, 6))),
        draw=_draw_clip,
        requires=lambda call: [limit is None or limit.rank == 0 for limit in call.inputs[1:]],
        reference=_clip,
        selects=True,
        bounds=ordered,
        traits=lambda call: ["with a limit"] if any(call.inputs[1:]) else [],
        nondifferentiable=crossings,
        torch=Lowering(
            lambda call, x, *limits: f"torch.clamp({x}, {', '.join(map(str, limits))})",
            lambda call: [any(call.inputs[1:])],
            in_place=lambda call, x, *limits: f"{x}.clamp_({', '.join(map(str, limits))})",
        ),
        tf=_tf_clip,
        weight=3,
        elementwise=True,
        empty=always,
    ),
)
