"""Elementwise mathematical functions of one operand."""

import math
from typing import Any

import numpy as np

from neuri.abstract.algebra import fixed
from neuri.abstract.dtypes import ALL, NUMBERS, U8, DType
from neuri.abstract.intervals import BoundedValue, rounded, widened
from neuri.abstract.nonfinite import NonFiniteSupport
from neuri.abstract.op import Call, Lowering, Op
from neuri.ops._family import unary, within
from neuri.ops._interval_rules import by_kind, extremes, ordered, smooth
from neuri.ops._lowering import torch_function
from neuri.ops._nondifferentiable import AT_ZERO, at_points

# ONNX states no accuracy. Vectorised maths libraries promise about this many ulps.
LIBRARY_ULPS = 4


def erf(x: Any) -> Any:
    flat = np.fromiter(map(math.erf, np.ravel(x).tolist()), np.float64, np.size(x))
    return flat.reshape(np.shape(x))


def exp_fits(x: BoundedValue) -> Any:
    """Mark where exp(|x|), as a step in a formula, cannot overflow."""
    return x.magnitude() < math.log(x.dtype.highest)


def _sign_change(call: Call, x: BoundedValue) -> BoundedValue:
    return BoundedValue(x.dtype, *extremes(call, x, turns=(0.0,)))


def _argument_error(x: BoundedValue) -> Any:
    """Return the error in an angle. Reducing it modulo pi costs about one more rounding."""
    return x.radius() + np.abs(x.ref) * x.dtype.eps


def _wave(call: Call, x: BoundedValue) -> BoundedValue:
    ref = call.apply(x.ref)
    return rounded(x.dtype, ref, ref, ref, LIBRARY_ULPS, _argument_error(x) + x.dtype.eps)


def _tangent(call: Call, x: BoundedValue) -> BoundedValue:
    reach = _argument_error(x)
    lo, hi = np.tan(x.ref - reach), np.tan(x.ref + reach)
    same_branch = (reach < 1) & (lo <= hi)
    return rounded(x.dtype, np.tan(x.ref), lo, hi, LIBRARY_ULPS).only_where(same_branch)


def _exponential(call: Call, x: BoundedValue) -> BoundedValue:
    # Computing 2 ** (x * log2(e)) rounds the exponent, which costs |x| epsilons.
    ref, lo, hi = extremes(call, x)
    return widened(x.dtype, ref, lo, hi, hi * (LIBRARY_ULPS + x.magnitude()) * x.dtype.eps, hi)


_library = smooth(LIBRARY_ULPS)
# For functions that are commonly a polynomial fit, or built from exp or log with a cancellation.
_fitted = smooth(LIBRARY_ULPS, absolute=2)
_POSITIVE = within(0, math.inf, nonzero=True)


def _function(onnx: str, *arguments: Any, tf_lacks: tuple[DType, ...] = (), **fields: Any) -> Op:
    """Define an operator that both frameworks have under its ONNX name in lower case."""
    name = onnx.lower()
    fields.setdefault("tf", Lowering(f"tf.math.{name}({{0}})", lacks=tf_lacks))
    return unary(onnx, *arguments, torch=torch_function(name), **fields)


_AT_ONE = at_points([-1.0, 1.0])

OPS = (
    unary(
        "Identity",
        lambda x: x,
        ordered,
        ALL,
        selects=True,
        torch="{0}.clone()",
        tf="tf.identity({0})",
    ),
    _function(
        "Abs",
        np.abs,
        by_kind(_sign_change),
        NUMBERS,
        selects=True,
        nondifferentiable=AT_ZERO,
        tf_lacks=(U8,),
    ),
    _function(
        "Neg",
        np.negative,
        by_kind(_sign_change),
        NUMBERS,
        selects=True,
        tf=Lowering("-{0}", lacks=(U8,)),
    ),
    _function(
        "Sign", np.sign, ordered, NUMBERS, since=9, tf_lacks=(U8,), takes=NonFiniteSupport.INFINITE
    ),
    _function("Floor", np.floor, ordered),
    _function("Ceil", np.ceil, ordered),
    _function("Round", np.rint, ordered, since=11),
    _function(
        "Reciprocal",
        np.reciprocal,
        smooth(2, defined=lambda x: (x.lo > 0) | (x.hi < 0)),
        domain=within(-math.inf, math.inf, nonzero=True),
        algebra=fixed(1, multiplies=True, divisors=(0,)),
        weight=3,
    ),
    _function(
        "Sqrt", np.sqrt, smooth(2), domain=within(0, math.inf), nondifferentiable=AT_ZERO, weight=6
    ),
    _function("Exp", np.exp, _exponential),
    _function("Log", np.log, _fitted, domain=_POSITIVE, weight=6),
    _function("Expm1", np.expm1, smooth(LIBRARY_ULPS, defined=exp_fits), since=29, weight=6),
    _function("Log1p", np.log1p, _library, domain=within(-0.999, math.inf), since=29, weight=10),
    _function("Erf", erf, _fitted, since=9),
    _function("Sin", np.sin, _wave),
    _function("Cos", np.cos, _wave),
    _function("Tan", np.tan, _tangent),
    _function(
        "Asin", np.arcsin, _fitted, domain=within(-1, 1), nondifferentiable=_AT_ONE, weight=5
    ),
    _function(
        "Acos", np.arccos, _fitted, domain=within(-1, 1), nondifferentiable=_AT_ONE, weight=5
    ),
    _function("Atan", np.arctan, _library),
    _function("Sinh", np.sinh, smooth(LIBRARY_ULPS, absolute=2, defined=exp_fits), since=9),
    _function("Cosh", np.cosh, smooth(LIBRARY_ULPS, turns=(0.0,), defined=exp_fits), since=9),
    _function("Tanh", np.tanh, _fitted),
    _function("Asinh", np.arcsinh, _fitted, since=9),
    _function(
        "Acosh",
        np.arccosh,
        _fitted,
        domain=within(1, math.inf),
        nondifferentiable=_AT_ONE,
        since=9,
        weight=6,
    ),
    _function("Atanh", np.arctanh, _fitted, domain=within(-0.999, 0.999), since=9, weight=5),
)
