"""Evaluating a call with the precision, accuracy and overflow that a back end may have."""

import math
from collections.abc import Sequence

import numpy as np

from neuri.abstract.dtypes import DType
from neuri.abstract.intervals import BoundedValue, correctly_rounded
from neuri.abstract.numerics import Accuracy, Numerics
from neuri.abstract.op import Call
from neuri.oracles.regrouping import absolute_result, single_term

Operands = Sequence[BoundedValue | None]

_CONVOLUTIONS = ("Conv", "ConvTranspose")
# An estimate, which no GPU has yet been asked to confirm.
_TRANSFORM_ROUNDINGS = 32


def relabelled(value: BoundedValue, dtype: DType) -> BoundedValue:
    """Return the same numbers under another float dtype."""
    if dtype is value.dtype:
        return value
    return BoundedValue(dtype, value.ref, value.lo, value.hi, value.special)


def _less_accurate(value: BoundedValue, accuracy: Accuracy) -> BoundedValue:
    reach = value.magnitude() * accuracy.relative + accuracy.absolute
    return BoundedValue(value.dtype, value.ref, value.lo - reach, value.hi + reach, value.special)


def _of_a_transform(call: Call, values: Operands) -> Accuracy:
    """Bound a convolution's error by its largest operands, since a transform mixes them all."""
    x, weight = (value.magnitude() for value in values[:2] if value)
    terms = weight.size / max(call.outputs[0].shape[1], 1)
    largest = float(x.max(initial=0) * weight.max(initial=0))
    reach = _TRANSFORM_ROUNDINGS * call.x.dtype.eps * largest * math.sqrt(terms)
    return Accuracy(0, math.inf if math.isnan(reach) else reach)


class StatedNumerics:
    """Applies one back end's Numerics."""

    def __init__(self, numerics: Numerics) -> None:
        self._narrower, self._accuracy = dict(numerics.computes_in), dict(numerics.accuracy)
        self._wraps = numerics.wraps
        self._transformed = _CONVOLUTIONS if numerics.transforms_convolutions else ()

    def float_type(self, dtype: DType) -> DType:
        """Return the dtype that a float is computed in. Any other dtype is returned as it is."""
        return self._narrower.get(dtype, dtype) if dtype.is_float else dtype

    def held(self, value: BoundedValue) -> BoundedValue:
        """Return the value as the back end holds it: rounded, or unknown where it does not fit."""
        if (narrow := self._narrower.get(value.dtype)) is None:
            return value
        if not narrow.is_float:
            return value.only_where((value.lo >= narrow.lowest) & (value.hi <= narrow.highest))
        found = correctly_rounded(narrow, value.ref, value.lo, value.hi)
        return BoundedValue(value.dtype, value.ref, found.lo, found.hi, value.special)

    def evaluate(self, call: Call, values: Operands) -> list[BoundedValue]:
        """Return the call's results, under the dtypes that the graph declares."""
        attrs = {
            name: self.float_type(attr) if isinstance(attr, DType) else attr
            for name, attr in call.attrs.items()
        }
        types = [t and t._replace(dtype=self.float_type(t.dtype)) for t in call.inputs]
        narrow = [value and relabelled(value, self.float_type(value.dtype)) for value in values]
        found = Call(call.op, attrs, types, call.opset).evaluate(narrow)
        results = []
        for value, (dtype, _) in zip(found, call.outputs, strict=True):
            if dtype.is_integer:
                value = self._without_overflow(call, values, value)
            if dtype.is_float and (accuracy := self._accuracy.get(call.op.name)):
                value = _less_accurate(value, accuracy)
            if dtype.is_float and call.op.kind in self._transformed:
                value = _less_accurate(value, _of_a_transform(call, values))
            # A result that still has the declared dtype has not been rounded to the narrower one.
            results.append(self.held(value) if value.dtype is dtype else relabelled(value, dtype))
        return results

    def _without_overflow(self, call: Call, values: Operands, result: BoundedValue) -> BoundedValue:
        """Leave integer arithmetic undetermined where the back end's own may overflow."""
        dtype, algebra = result.dtype, call.op.algebra and call.op.algebra(call, *values)
        if not algebra or algebra.divisors:
            return result
        if call.op.elementwise:
            if dtype.lowest < 0 or self._wraps:
                return result
            exact = call.apply(*[value and value.ref.astype(np.float64) for value in values])
            return result.only_where((exact >= 0) & (exact <= dtype.highest))
        if dtype not in self._narrower:
            return result
        peak = absolute_result(call, algebra, [v and single_term(v).peak for v in values])
        undivided = algebra.roundings if algebra.averages else 1
        return result.only_where(peak * undivided <= self._narrower[dtype].highest)
