"""Bounding an operator by the records of the simpler ones that ONNX defines it with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuri import ops
from neuri.abstract.dtypes import DType
from neuri.abstract.intervals import BoundedValue, Undefined, rounded
from neuri.abstract.onnx_schema import OPSETS
from neuri.abstract.op import Call
from neuri.abstract.tensor import Array, Shape, TensorType
from neuri.ops._interval_rules import coarse

Step = Callable[..., BoundedValue]


def steps_of(call: Call) -> Step:
    """Return a function that applies a record by name, as in `step("Softmax", x, axis=1)`.

    The call's record must have `is_composite`, so that a back end's numerics reach each step.
    """

    def step(name: str, /, *values: BoundedValue | None, **attrs: Any) -> BoundedValue:
        types = [value and TensorType(value.dtype, value.ref.shape) for value in values]
        inner = Call(ops.get_op(f"core.{name}"), attrs, types, OPSETS[-1])
        return call.evaluate_statement(inner, values)[0]

    return step


def moved(move: Callable[..., Any], *values: BoundedValue) -> BoundedValue:
    """Apply a function that only moves, repeats or selects elements."""
    ref = move(*[value.ref for value in values])
    if all(value.exact for value in values):
        return BoundedValue.exactly(values[0].dtype, ref)
    lo, hi = move(*[value.lo for value in values]), move(*[value.hi for value in values])
    return BoundedValue(values[0].dtype, ref, lo, hi)


def sliced(value: BoundedValue, index: Any) -> BoundedValue:
    return moved(lambda data: data[index], value)


def joined(axis: int, *values: BoundedValue) -> BoundedValue:
    return moved(lambda *parts: np.concatenate(parts, axis), *values)


def padded(values: Sequence[Any], count: int) -> list[Any]:
    """Return so many operands, with None for those that are omitted at the end."""
    return [*values, *[None] * (count - len(values))]


def filled(dtype: DType, shape: Shape, number: float = 0.0) -> BoundedValue:
    return BoundedValue.exactly(dtype, np.full(shape, float(number)))


def float32_constant(dtype: DType, data: Any, ulps: float = 1) -> BoundedValue:
    """Return numbers that an implementation holds in float32, or in a narrower `dtype`."""
    data = np.asarray(data, np.float64)
    return rounded(dtype, data, data, data, ulps * coarse(dtype))


def either(one: BoundedValue, other: BoundedValue) -> BoundedValue:
    """Allow two readings of the specification. The first gives the reference value."""
    lo, hi = np.minimum(one.lo, other.lo), np.maximum(one.hi, other.hi)
    return BoundedValue(one.dtype, one.ref, lo, hi)


def indices_within(value: BoundedValue, low: float, high: float) -> Array:
    """Return integers that must be exactly known, and from `low` to `high`."""
    if ((value.lo != value.hi) | (value.lo < low) | (value.hi > high)).any():
        raise Undefined("an index that may be out of range")
    return value.ref
