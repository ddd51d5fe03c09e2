"""Operators on the bits of their operand: BitCast, and packing codes into words."""

from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BOOL, NUMPY_DTYPES, U8, U32, DType
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import Attrs, Call, Conditions, Domain, Drawn, Operand, StaticOperand
from neuri.abstract.tensor import Array, Dim, TensorType
from neuri.ops._composing import indices_within
from neuri.ops._family import (
    always,
    define,
    one_axis,
    present,
    ranks_from,
    replaced,
    some_axis,
    some_of,
)

_CODING = {"axis": -1, "bits": None, "radix": None, "group_size": None}


def _draw_bit_cast(draw: Draw, x: TensorType) -> Drawn | None:
    size = x.dtype.numpy.itemsize
    alike = [each for each in NUMPY_DTYPES if each.numpy.itemsize == size and each in draw.dtypes]
    return ({"to": draw.pick(alike)}, [x]) if alike else None


def _bit_patterns(call: Call) -> Domain | None:
    """Return integers whose bits are a bool, or an ordinary float."""
    source, target = call.x.dtype, call["to"]
    if target.is_float and source.is_integer:
        low, high = np.array([0.25, 4], target.numpy).view(source.numpy).tolist()
        return Domain(low, high)
    return Domain(0, 1) if target is BOOL else None


def _bit_cast(call: Call, x: BoundedValue) -> BoundedValue:
    target: DType = call["to"]
    data, known = x.stored().view(target.numpy), x.lo == x.hi
    if x.dtype.is_float:
        # The sign of a zero is not tracked.
        known = known & (x.ref != 0)
    if target.is_float:
        known = known & np.isfinite(data) & (np.abs(data) >= np.finfo(target.numpy).tiny)
    elif target is BOOL:
        data, known = x.ref != 0, known & (x.ref >= 0) & (x.ref <= 1)
    return BoundedValue.finite(target, np.nan_to_num(data)).only_where(np.asarray(known))


def _coding(call: Call) -> tuple[int, int, int]:
    """Return the radix, the codes in a group, and the bits that a group takes."""
    radix, size = (2 ** call["bits"], 1) if call["bits"] else (call["radix"], call["group_size"])
    return radix, size, (radix**size - 1).bit_length()


def _words(call: Call, codes: Dim, word: DType) -> Dim:
    (_, size, width), bits = _coding(call), 8 * word.numpy.itemsize
    return ((codes + size - 1) // size * width + bits - 1) // bits


def _draw_coding(draw: Draw, x: TensorType) -> Attrs:
    attrs = some_axis(draw, x, 0.5)
    if draw.chance(0.75):
        return attrs | {"bits": draw.pick((1, 2, 3, 4, 4, 5, 7, 8))}
    return attrs | {"radix": draw.pick((2, 3, 5, 16)), "group_size": draw.between(1, 5)}


def _coding_requires(call: Call) -> Conditions:
    yield from one_axis(call)
    if call["bits"] is not None:
        yield 1 <= call["bits"] <= 8 and call["radix"] is call["group_size"] is None
    else:
        radix, size = call["radix"], call["group_size"]
        yield 2 <= radix <= 256 and 1 <= size < 63 and radix**size < 2**63


def _bits_of(numbers: Array, width: int) -> Array:
    """Lay out the bits of the last axis's numbers in a row, the least significant first."""
    return ((numbers[..., None] >> np.arange(width)) & 1).reshape(*numbers.shape[:-1], -1)


def _joined(digits: Array, size: int, radix: int) -> Array:
    """Read each run of so many digits of the last axis as a number, padding the last run."""
    padded = np.pad(digits, [*[(0, 0)] * (digits.ndim - 1), (0, -digits.shape[-1] % size)])
    return np.asarray(padded.reshape(*digits.shape[:-1], -1, size) @ radix ** np.arange(size))


def _rows(call: Call, x: BoundedValue, highest: int) -> Array:
    return np.moveaxis(indices_within(x, 0, highest), call.axis, -1).astype(np.int64)


def _result(call: Call, rows: Array) -> BoundedValue:
    dtype = call.outputs[0].dtype
    return BoundedValue.exactly(dtype, dtype.cast(np.moveaxis(rows, -1, call.axis)))


def _packed_type(call: Call) -> TensorType:
    word = call["output_type"]
    return TensorType(word, replaced(call.x.shape, call.axis, _words(call, call.axis_size, word)))


def _pack(call: Call, x: BoundedValue) -> BoundedValue:
    radix, size, width = _coding(call)
    bits = _bits_of(_joined(_rows(call, x, radix - 1), size, radix), width)
    return _result(call, _joined(bits, 8 * call["output_type"].numpy.itemsize, 2))


def _draw_unpack(draw: Draw, x: TensorType) -> Drawn:
    call = Call(OPS[-1], attrs := _draw_coding(draw, x), [x], draw.opset)
    _, size, width = _coding(call)
    most = call.axis_size * 8 * x.dtype.numpy.itemsize // width * size
    return attrs | {"count": max(most - draw.pick((0, 0, 1)), 0)}, [x]


def _unpack(call: Call, x: BoundedValue) -> BoundedValue:
    (radix, size, width), count = _coding(call), call["count"]
    bits = _bits_of(_rows(call, x, x.dtype.highest), 8 * x.dtype.numpy.itemsize)
    groups = _joined(bits, width, 2)[..., : -(-count // size)]
    indices_within(BoundedValue.exactly(x.dtype, groups), 0, radix**size - 1)
    codes = groups[..., None] // radix ** np.arange(size) % radix
    return _result(call, codes.reshape(*groups.shape[:-1], -1)[..., :count])


_PACKING: dict[str, Any] = {
    "since": 29,
    "ranks": ranks_from(1),
    "traits": lambda call: present({"groups": call["radix"]}),
    "weight": 6,
}

OPS = (
    define(
        "BitCast",
        since=26,
        dtypes=NUMPY_DTYPES,
        operands=(Operand("x", _bit_patterns),),
        attrs={"to": None},
        draw=_draw_bit_cast,
        requires=lambda call: [
            call["to"] in NUMPY_DTYPES,
            call["to"].numpy.itemsize == call.x.dtype.numpy.itemsize,
        ],
        infer=lambda call: TensorType(call["to"], call.x.shape),
        bounds=_bit_cast,
        empty=always,
        traits=lambda call: [f"{call['to']} result"],
    ),
    define(
        "Pack",
        dtypes=(U8,),
        operands=(Operand("codes", lambda call: Domain(0, _coding(call)[0] - 1), traps=True),),
        attrs=_CODING | {"output_type": U8},
        draw=lambda draw, x: (
            _draw_coding(draw, x) | some_of(draw, {"output_type": (U8, U32)}),
            [x],
        ),
        requires=_coding_requires,
        infer=_packed_type,
        bounds=_pack,
        **_PACKING,
    ),
    define(
        "Unpack",
        dtypes=(U8, U32),
        operands=(Operand("words", traps=True), StaticOperand("count")),
        attrs=_CODING | {"count": None},
        sizes={"count": 1},
        draw=_draw_unpack,
        requires=lambda call: [
            *_coding_requires(call),
            call.axis_size == _words(call, call["count"], call.x.dtype),
        ],
        infer=lambda call: TensorType(U8, replaced(call.x.shape, call.axis, call["count"])),
        bounds=_unpack,
        **_PACKING,
    ),
)
