"""LabelEncoder of the domain ai.onnx.ml, from integers to integers or floats."""

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import F32, I64
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.onnx_schema import MACHINE_LEARNING
from neuri.abstract.op import Attrs, Call, Conditions, Drawn
from neuri.abstract.tensor import TensorType
from neuri.ops._family import define, some_of

_LISTS = ("keys_int64s", "values_int64s", "values_floats")


def _draw(draw: Draw, x: TensorType) -> Drawn:
    keys = tuple(draw.sample(range(-2, 5), draw.between(1, 5)))
    values = tuple([draw.between(-2, 4) for _ in keys])
    attrs: Attrs = {"keys_int64s": keys}
    if draw.chance(0.7):
        return attrs | {"values_int64s": values} | some_of(draw, {"default_int64": (0, 3)}), [x]
    halves = tuple([value / 2 for value in values])
    return attrs | {"values_floats": halves} | some_of(draw, {"default_float": (1.5,)}), [x]


def _requires(call: Call) -> Conditions:
    keys, integers, floats = (call[name] or () for name in _LISTS)
    yield bool(integers) != bool(floats) and len(keys) == len(set(keys)) == len(integers or floats)


def _encoded(call: Call, x: BoundedValue) -> BoundedValue:
    dtype, kind = call.outputs[0].dtype, "float" if call["values_floats"] else "int64"
    result = np.full(x.ref.shape, call[f"default_{kind}"], dtype.numpy)
    for key, value in zip(call["keys_int64s"], call[f"values_{kind}s"], strict=True):
        result[x.ref == key] = value
    return BoundedValue.given(dtype, result).only_where(np.asarray(x.lo == x.hi))


OPS = (
    define(
        "LabelEncoder",
        domain=MACHINE_LEARNING,
        dtypes=(I64,),
        attrs=dict.fromkeys(_LISTS) | {"default_int64": -1, "default_float": 0.0},
        draw=_draw,
        requires=_requires,
        infer=lambda call: call.x._replace(dtype=F32 if call["values_floats"] else I64),
        bounds=_encoded,
        weight=1,
    ),
)
