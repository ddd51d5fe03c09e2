"""Elementwise mathematical functions of one operand."""

import math
from typing import Any

import numpy as np

from neuri.abstract.dtypes import ALL, FLOATS, NUMBERS, SIGNED
from neuri.abstract.intervals import Value, rounded, widened
from neuri.abstract.op import Call
from neuri.ops._family import unary, within
from neuri.ops._rules import by_kind, extremes, ordered, smooth

# ONNX states no accuracy. Vectorised maths libraries promise about so many ulps.
LIBRARY_ULPS = 4


def erf(x: Any) -> Any:
    flat = np.fromiter(map(math.erf, np.ravel(x).tolist()), np.float64, np.size(x))
    return flat.reshape(np.shape(x))


def exp_fits(x: Value) -> Any:
    """Where a formula that goes through exp(|x|) cannot overflow on the way."""
    return x.magnitude() < math.log(x.dtype.highest)


def _sign_change(call: Call, x: Value) -> Value:
    return Value(x.dtype, *extremes(call, x, turns=(0.0,)))


def _argument_error(x: Value) -> Any:
    """Reducing the argument modulo pi costs about one rounding of the argument itself."""
    return x.radius() + np.abs(x.ref) * x.dtype.eps


def _wave(call: Call, x: Value) -> Value:
    ref = call.apply(x.ref)
    return rounded(x.dtype, ref, ref, ref, LIBRARY_ULPS, _argument_error(x) + x.dtype.eps)


def _tangent(call: Call, x: Value) -> Value:
    reach = _argument_error(x)
    lo, hi = np.tan(x.ref - reach), np.tan(x.ref + reach)
    same_branch = (reach < 1) & (lo <= hi)
    return rounded(x.dtype, np.tan(x.ref), lo, hi, LIBRARY_ULPS).only_where(same_branch)


def _exponential(call: Call, x: Value) -> Value:
    # Computing 2 ** (x * log2(e)) rounds the exponent, which costs |x| epsilons.
    ref, lo, hi = extremes(call, x)
    return widened(x.dtype, ref, lo, hi, hi * (LIBRARY_ULPS + x.magnitude()) * x.dtype.eps, hi)


_library = smooth(LIBRARY_ULPS)
# For functions that are commonly a polynomial fit, or built from exp or log with a cancellation.
_fitted = smooth(LIBRARY_ULPS, absolute=2)
_POSITIVE = within(0, math.inf, nonzero=True)

OPS = (
    unary("Identity", lambda x: x, ordered, ALL, torch="{0}.clone()", tf="tf.identity({0})"),
    unary("Abs", np.abs, by_kind(_sign_change), NUMBERS, torch="torch.abs({0})", tf="tf.abs({0})"),
    unary("Neg", np.negative, by_kind(_sign_change), FLOATS + SIGNED),
    unary("Sign", np.sign, ordered, NUMBERS, since=9),
    unary("Floor", np.floor, ordered, torch="torch.floor({0})", tf="tf.floor({0})"),
    unary("Ceil", np.ceil, ordered),
    unary("Round", np.rint, ordered, since=11),
    unary(
        "Reciprocal",
        np.reciprocal,
        smooth(2, defined=lambda x: (x.lo > 0) | (x.hi < 0)),
        domain=within(-math.inf, math.inf, nonzero=True),
        weight=3,
    ),
    unary("Sqrt", np.sqrt, smooth(2), domain=within(0, math.inf), weight=6),
    unary("Exp", np.exp, _exponential, torch="torch.exp({0})", tf="tf.exp({0})"),
    unary("Log", np.log, _fitted, domain=_POSITIVE, weight=6),
    unary("Erf", erf, _fitted, since=9),
    unary("Sin", np.sin, _wave),
    unary("Cos", np.cos, _wave),
    unary("Tan", np.tan, _tangent),
    unary("Asin", np.arcsin, _fitted, domain=within(-1, 1), weight=5),
    unary("Acos", np.arccos, _fitted, domain=within(-1, 1), weight=5),
    unary("Atan", np.arctan, _library),
    unary("Sinh", np.sinh, smooth(LIBRARY_ULPS, absolute=2, defined=exp_fits), since=9),
    unary("Cosh", np.cosh, smooth(LIBRARY_ULPS, turns=(0.0,), defined=exp_fits), since=9),
    unary("Tanh", np.tanh, _fitted),
    unary("Asinh", np.arcsinh, _fitted, since=9),
    unary("Acosh", np.arccosh, _fitted, domain=within(1, math.inf), since=9, weight=6),
    unary("Atanh", np.arctanh, _fitted, domain=within(-0.999, 0.999), since=9, weight=5),
)
