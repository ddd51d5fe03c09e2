"""Quantising, dequantising, and products of quantised integers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuri.abstract.algebra import fixed
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BF16, F16, F32, F64, FLOATS, I8, I16, I32, U8, U16, DType
from neuri.abstract.intervals import BoundedValue, rounded
from neuri.abstract.op import Attrs, Call, Conditions, Domain, Drawn, Lowering, Op, Operand
from neuri.abstract.tensor import Shape, TensorType
from neuri.ops import convolution, matmul
from neuri.ops._family import constant, define, one_axis, replaced, same_shape, some_of, within
from neuri.ops._interval_rules import hull

_NARROW = (I8, U8)
_SCALE = constant("scale", within(1 / 32, 0.5))


def _zero_point(name: str = "zero_point") -> Operand:
    def domain(call: Call) -> Domain:
        """Allow any zero point, except for int32, where ONNX requires zero."""
        is_wide = call.op.onnx == "DequantizeLinear" and call.x.dtype is I32
        return Domain(0, 0) if is_wide else Domain(-math.inf, math.inf)

    return constant(name, domain)


def _draw_granularity(draw: Draw, x: TensorType) -> tuple[Attrs, Shape]:
    if not x.rank or draw.opset < 13 or draw.chance(0.65):
        return {}, ()
    axis = draw.axis(x.rank)
    attrs, size = {} if axis == 1 and draw.chance(0.5) else {"axis": axis}, x.shape[axis]
    if draw.opset < 21 or draw.chance(0.7):
        return attrs, (size,)
    block = draw.between(2, 4)
    return attrs | {"block_size": block}, replaced(x.shape, axis, -(-size // block))


def _granularity_requires(call: Call) -> Conditions:
    x, scale, *zero = call.inputs
    block = call["block_size"]
    wanted: Shape = ()
    if scale.rank or block:
        yield call.opset >= 13
        yield from one_axis(call)
        size = x.shape[call["axis"]]
        wanted = replaced(x.shape, call["axis"], (size + block - 1) // block) if block else (size,)
    for other in filter(None, (scale, *zero)):
        yield from same_shape(other.shape, wanted)


def _spread(call: Call, data: Any) -> Any:
    """Reshape a scale or a zero point so that it broadcasts with the tensor."""
    if not data.ndim:
        return data
    axis = call.axis
    if call["block_size"]:
        return data.take(np.arange(call.x.shape[axis]) // call["block_size"], axis)
    return data.reshape((-1,) + (1,) * (call.x.rank - 1 - axis))


def _ends(call: Call, value: BoundedValue | None) -> list[Any]:
    parts = (value.ref, value.lo, value.hi) if value else (np.zeros(()),) * 3
    return [_spread(call, part.astype(np.float64)) for part in parts]


def _step_size(call: Call, x: BoundedValue, scale: BoundedValue, zero: Any = None) -> Any:
    return _spread(call, scale.ref)


def _traits(call: Call) -> list[str]:
    kind = "blocked" if call["block_size"] else "per axis" if call.inputs[1].rank else "per tensor"
    traits = [kind, f"{call.outputs[0].dtype} result"]
    return [*traits, "no zero point"] if len(call.inputs) < 3 else traits


def _draw_quantize(draw: Draw, x: TensorType) -> Drawn:
    (attrs, shape), dtype = _draw_granularity(draw, x), draw.pick((*_NARROW * 4, I16, U16))
    attrs |= some_of(draw, {"saturate": (1,), "precision": (x.dtype,)}, 0.05)
    attrs |= some_of(draw, {"output_dtype": (dtype,)}, 0.15)
    zero = [TensorType(dtype, shape)] if draw.chance(0.85) else []
    return attrs, [x, x.with_shape(shape), *zero]


def _quantized_type(call: Call) -> TensorType:
    zero = call.inputs[2] if len(call.inputs) > 2 else None
    return TensorType(zero.dtype if zero else call["output_dtype"] or U8, call.x.shape)


def _to_steps(dtype: DType, quotient: BoundedValue, zero: list[Any]) -> BoundedValue:
    ends = zip((quotient.ref, quotient.lo, quotient.hi), zero, strict=True)
    steps = [np.rint(np.nan_to_num(end)) + shift for end, shift in ends]
    ref, lo, hi = (np.clip(x, dtype.lowest, dtype.highest).astype(dtype.numpy) for x in steps)
    return BoundedValue(dtype, ref, lo, hi).only_where(quotient.determined())


def _quantize(
    call: Call, x: BoundedValue, scale: BoundedValue, zero: BoundedValue | None = None
) -> BoundedValue:
    step, *steps = _ends(call, scale)
    lo, hi = hull([end / divisor for end in (x.lo, x.hi) for divisor in steps])
    # Multiplying by the reciprocal is as good as dividing.
    quotient = rounded(x.dtype, x.ref / step, lo, hi, 2)
    known = (steps[0] > 0) & (quotient.magnitude() < 2**30)
    return _to_steps(call.outputs[0].dtype, quotient.only_where(known), _ends(call, zero))


def _draw_dequantize(draw: Draw, x: TensorType) -> Drawn:
    (attrs, shape), dtype = _draw_granularity(draw, x), draw.dtype((F16, BF16, F32))
    attrs |= some_of(draw, {"output_dtype": (dtype,)}, 0.15)
    zero = [x.with_shape(shape)] if draw.chance(0.8) else []
    return attrs, [x, TensorType(dtype, shape), *zero]


def _dequantize(
    call: Call, x: BoundedValue, scale: BoundedValue, zero: BoundedValue | None = None
) -> BoundedValue:
    (step, *steps), (shift, low, high) = _ends(call, scale), _ends(call, zero)
    lo, hi = hull([end * factor for end in (x.lo - high, x.hi - low) for factor in steps])
    # An implementation may scale the two terms separately.
    peak = (np.abs(x.ref.astype(np.float64)) + np.abs(shift)) * np.abs(step)
    dtype = call.outputs[0].dtype
    value = rounded(dtype, (x.ref - shift) * step, lo, hi, 2, peak * dtype.eps)
    return value.only_where(np.abs(x.ref.astype(np.float64)) < dtype.highest)


def _absolute_dequantize(call: Call, x: Any, scale: Any, zero: Any = None) -> Any:
    return (x if zero is None else x + _spread(call, zero)) * _spread(call, scale)


def _nonzero_wide_zero_point(
    call: Call, x: BoundedValue, scale: BoundedValue, zero: BoundedValue | None = None
) -> str:
    if x.dtype is I32 and zero is not None and (zero.lo.any() or zero.hi.any()):
        return "an int32 zero point other than 0"
    return ""


def _per_tensor(call: Call) -> Conditions:
    return [not call.inputs[1].rank, len(call.inputs) == 3, call.inputs[1].dtype in (F32, F64)]


def _clamping(template: str, **fields: Any) -> Lowering:
    def text(call: Call, *names: str) -> str:
        dtype = call.outputs[0].dtype
        return template.format(*names, dtype=dtype, low=dtype.lowest, high=dtype.highest)

    return Lowering(text, _per_tensor, **fields)


def _dynamic_quantize(call: Call, x: BoundedValue) -> list[BoundedValue]:
    def span(lows: Any, highs: Any) -> Any:
        return (max(highs.max(), 0.0) - min(lows.min(), 0.0)) / U8.highest

    scale = rounded(F32, span(x.ref, x.ref), span(x.hi, x.lo), span(x.lo, x.hi), 2)
    scale = scale.only_where(np.asarray((scale.lo > 0) & x.determined().all()))

    def divided(ref: Any, *ends: Any) -> BoundedValue:
        lo, hi = hull([end / step for end in ends for step in (scale.lo, scale.hi)])
        return rounded(F32, ref / scale.ref, lo, hi, 2)

    lows = [-min(part.min(), 0.0) for part in (x.ref, x.lo, x.hi)]
    zero = _to_steps(U8, divided(*lows), [0, 0, 0])
    shifts = [part.astype(np.float64) for part in (zero.ref, zero.lo, zero.hi)]
    return [_to_steps(U8, divided(x.ref, x.lo, x.hi), shifts), scale, zero]


def _integer_product(onnx: str, like: Op, **fields: Any) -> Op:
    """Define `like` in int32, on two operands minus their zero points."""

    def plain(call: Call) -> Call:
        return Call(like, call.attrs, [t._replace(dtype=I32) for t in call.inputs[:2]], call.opset)

    def draw_operands(draw: Draw, x: TensorType) -> Drawn | None:
        attrs, operands = like.draw(draw, x) or ({}, [])
        pair = [t if t is x else t._replace(dtype=draw.pick(_NARROW)) for t in operands[:2]]
        zeros = [
            t.with_shape(draw.pick(((), (), (1,)))) if draw.chance(0.6) else None for t in pair
        ]
        for at, tensor in enumerate(pair):
            if zeros[at] and (size := lines(pair, at)) > 1 and draw.chance(0.3):
                zeros[at] = tensor.with_shape((size,))
        return attrs, [*pair, *zeros]

    def lines(pair: Sequence[TensorType], at: int) -> Any:
        """Count what may each have a zero point: a first matrix's rows, or a second's columns."""
        is_matrix = like is matmul.MAT_MUL and pair[at].rank == 2 <= pair[1 - at].rank
        return pair[at].shape[at] if is_matrix else 1

    def traits(call: Call) -> list[str]:
        zeros = zip(("row", "column"), call.inputs[2:], strict=False)
        several = [f"zero point per {line}" for line, zero in zeros if zero and zero.size > 1]
        return [*like.traits(plain(call)), f"{call.inputs[1].dtype} weights", *several]

    def requires(call: Call) -> Conditions:
        for at, zero in enumerate(call.inputs[2:]):
            if zero:
                yield zero.rank < 2
                yield (zero.size == 1) | (zero.size == lines(call.inputs, at))
        yield from like.requires(plain(call))

    def bounds(
        call: Call, a: BoundedValue, b: BoundedValue, *zeros: BoundedValue | None
    ) -> BoundedValue:
        shifts = [0 if zero is None else zero.ref.squeeze() for zero in (*zeros, None, None)]
        shifts[0] = np.reshape(shifts[0], (-1, 1)) if np.ndim(shifts[0]) else shifts[0]
        centred = [x.ref.astype(np.int32) - shift for x, shift in zip((a, b), shifts, strict=False)]
        ref = np.asarray(plain(call).apply(*centred)).astype(np.int32)
        known = all(value is None or (value.lo == value.hi).all() for value in (a, b, *zeros))
        return BoundedValue.exactly(I32, ref).only_where(np.bool_(known))

    return define(
        onnx,
        since=10,
        dtypes=_NARROW,
        ranks=like.ranks,
        operands=(*like.operands[:2], _zero_point("x_zero_point"), _zero_point("w_zero_point")),
        attrs=like.attrs,
        sizes=like.sizes,
        draw=draw_operands,
        requires=requires,
        infer=lambda call: plain(call).outputs[0],
        work=like.work,
        bounds=bounds,
        traits=traits,
        **fields,
    )


def _widened(template: str, product: str) -> Lowering:
    def text(call: Call, a: str, b: str, *zeros: str | None) -> str:
        operands = [
            f"({template.format(x)} - {template.format(zero)})" if zero else template.format(x)
            for x, zero in zip((a, b), (*zeros, None, None), strict=False)
        ]
        return product.format(*operands)

    def requires(call: Call) -> Conditions:
        yield min(tensor.rank for tensor in call.inputs[:2]) > 1
        yield from (zero.size == 1 for zero in call.inputs[2:3] if zero)

    return Lowering(text, requires)


OPS = (
    define(
        "QuantizeLinear",
        since=10,
        # ONNX has no float64 here, but gradients are judged in it.
        dtypes=FLOATS,
        operands=(Operand("x"), _SCALE, _zero_point()),
        attrs={"axis": 1, "block_size": 0, "output_dtype": None, "saturate": 1, "precision": None},
        draw=_draw_quantize,
        requires=lambda call: [
            *_granularity_requires(call),
            call.inputs[1].dtype is call.x.dtype is (call["precision"] or call.x.dtype),
            call["output_dtype"] in (None, call.outputs[0].dtype),
        ],
        infer=_quantized_type,
        bounds=_quantize,
        step_size=_step_size,
        traits=_traits,
        torch=_clamping("(({0} / {1}).round() + {2}).clamp({low}, {high}).to(torch.{dtype})"),
        tf=_clamping("tf.saturate_cast(tf.round({0} / {1}) + tf.cast({2}, {1}.dtype), tf.{dtype})"),
    ),
    define(
        "DequantizeLinear",
        since=10,
        dtypes=(*_NARROW, I16, U16, I32),
        operands=(Operand("x"), _SCALE, _zero_point()),
        attrs={"axis": 1, "block_size": 0, "output_dtype": None},
        draw=_draw_dequantize,
        requires=lambda call: [
            *_granularity_requires(call),
            call["output_dtype"] in (None, call.inputs[1].dtype),
        ],
        infer=lambda call: call.inputs[1].with_shape(call.x.shape),
        forbidden=_nonzero_wide_zero_point,
        bounds=_dequantize,
        algebra=fixed(2, adds=True, multiplies=True, absolute=_absolute_dequantize),
        step_size=_step_size,
        traits=_traits,
        weight=6,
        torch=Lowering("({0}.int() - {2}.int()) * {1}", _per_tensor),
        tf=Lowering("(tf.cast({0}, {1}.dtype) - tf.cast({2}, {1}.dtype)) * {1}", _per_tensor),
    ),
    define(
        "DynamicQuantizeLinear",
        since=11,
        dtypes=(F32,),
        infer=lambda call: [call.x._replace(dtype=U8), TensorType(F32, ()), TensorType(U8, ())],
        bounds=_dynamic_quantize,
        weight=1,
    ),
    _integer_product(
        "MatMulInteger",
        matmul.MAT_MUL,
        weight=6,
        torch=_widened("{}.int()", "torch.matmul({}, {})"),
        tf=_widened("tf.cast({}, tf.int32)", "tf.matmul({}, {})"),
    ),
    _integer_product("ConvInteger", convolution.CONV_2D, weight=6),
)
