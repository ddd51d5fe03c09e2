"""QLinearMatMul and QLinearConv, which take and give quantised tensors."""

from typing import Any

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BF16, F16, F32, I8, I32, U8, DType
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import Call, Conditions, Drawn, Op, Operand
from neuri.abstract.tensor import Shape, TensorType
from neuri.ops._composing import Step, steps_of
from neuri.ops._family import constant, define, optional, present, same_shape, within
from neuri.ops._moments import reshaped
from neuri.ops.convolution import CONV_2D
from neuri.ops.matmul import MAT_MUL

_NARROW = (I8, U8)
# Where the two operands, the result's scale and the bias are. A zero point follows each scale.
_LEFT, _RIGHT, _RESULT_SCALE, _BIAS = 0, 3, 6, 8


def _plain(call: Call) -> Call:
    """Return the same product in floats."""
    tensors = filter(None, [optional(call, at) for at in (_LEFT, _RIGHT, _BIAS)])
    like = CONV_2D if call.op.onnx == "QLinearConv" else MAT_MUL
    return Call(like, call.attrs, [tensor._replace(dtype=F32) for tensor in tensors], call.opset)


def _scaled_axes(like: Op, left: TensorType, right: TensorType) -> tuple[int | None, ...]:
    """Return the axis along which each operand may have several scales."""
    if like is CONV_2D:
        return None, 0
    return 0 if left.rank == 2 else None, 1 if right.rank == 2 else None


def _parameters(scale: DType, zero: DType, shape: Shape) -> list[TensorType]:
    return [TensorType(scale, shape), TensorType(zero, shape)]


def _draw(like: Op, draw: Draw, x: TensorType) -> Drawn | None:
    attrs, operands = like.draw(draw, x) or ({}, [])
    scale = draw.dtype((F16, BF16, F32)) if like is MAT_MUL and draw.opset >= 21 else F32
    pair = [t if t is x else t._replace(dtype=draw.pick(_NARROW)) for t in operands[:2]]
    drawn = []
    for tensor, axis, share in zip(pair, _scaled_axes(like, *pair), (0.15, 0.4), strict=True):
        is_per_axis = axis is not None and draw.chance(share)
        shape = (tensor.shape[axis or 0],) if is_per_axis else ()
        drawn += [tensor, *_parameters(scale, tensor.dtype, shape)]
    result = pair[0].dtype if draw.chance(0.85) else draw.pick(_NARROW)
    biases = [bias._replace(dtype=I32) for bias in operands[2:]]
    return attrs, [*drawn, *_parameters(scale, result, ()), *biases]


def _requires(call: Call) -> Conditions:
    plain = _plain(call)
    yield from plain.op.requires(plain)
    axes = *_scaled_axes(plain.op, *plain.inputs[:2]), None
    for at, axis in zip((_LEFT + 1, _RIGHT + 1, _RESULT_SCALE), axes, strict=True):
        scale, zero = call.inputs[at : at + 2]
        yield from same_shape(zero.shape, scale.shape)
        yield scale.rank < 2
        if scale.rank:
            size = 1 if axis is None else call.inputs[at - 1].shape[axis]
            yield (scale.shape[0] == 1) | (scale.shape[0] == size)


def _per(axis: int | None, *parameters: BoundedValue) -> tuple[list[BoundedValue], dict[str, Any]]:
    """Return a scale and a zero point as quantising takes them, with its attributes."""
    if parameters[0].ref.size == 1:
        return [reshaped(each, ()) for each in parameters], {}
    return list(parameters), {"axis": axis}


def _converted(step: Step, name: str, axis: int | None, *values: BoundedValue) -> BoundedValue:
    parameters, attrs = _per(axis, *values[1:])
    return step(name, values[0], *parameters, **attrs)


def _product(call: Call, *values: BoundedValue) -> BoundedValue:
    """Bound it as dequantising, the product in floats, and quantising, as compilers may run it."""
    step, plain = steps_of(call), _plain(call)
    if not all((values[at].lo > 0).all() for at in (_LEFT + 1, _RIGHT + 1, _RESULT_SCALE)):
        raise Undefined("a scale that may not be positive")
    operands = [
        _converted(step, "DequantizeLinear", axis, *values[at : at + 3])
        for at, axis in zip((_LEFT, _RIGHT), _scaled_axes(plain.op, *plain.inputs[:2]), strict=True)
    ]
    for bias in filter(None, values[_BIAS:]):
        scale = step("Mul", values[_LEFT + 1], values[_RIGHT + 1])
        operands.append(_converted(step, "DequantizeLinear", 0, bias, scale))
    product = step(plain.op.name.removeprefix("core."), *operands, **call.attrs)
    return _converted(step, "QuantizeLinear", None, product, *values[_RESULT_SCALE:_BIAS])


def _traits(call: Call) -> list[str]:
    plain, inputs = _plain(call), call.inputs
    per_axis = {"scale per row": inputs[_LEFT + 1], "scale per channel": inputs[_RIGHT + 1]}
    return [
        *plain.op.traits(plain),
        *present({trait: scale.rank for trait, scale in per_axis.items()}),
        f"{inputs[_RIGHT].dtype} weights",
        f"{inputs[_LEFT + 1].dtype} scales",
        f"{call.outputs[0].dtype} result",
    ]


def _quantized(onnx: str, like: Op, *more: Operand) -> Op:
    def parameters(name: str, least_scale: float) -> list[Operand]:
        return [constant(f"{name}_scale", within(least_scale, 0.9)), constant(f"{name}_zero_point")]

    return define(
        onnx,
        since=10,
        dtypes=_NARROW,
        ranks=like.ranks,
        operands=(
            *[like.operands[0], *parameters("x", 0.03)],
            *[like.operands[1], *parameters("w", 0.03)],
            *parameters("y", 0.11),
            *more,
        ),
        attrs=like.attrs,
        sizes=like.sizes,
        draw=lambda draw, x: _draw(like, draw, x),
        requires=_requires,
        infer=lambda call: call.inputs[_RESULT_SCALE + 1].with_shape(_plain(call).outputs[0].shape),
        work=lambda call: like.work and like.work(_plain(call)),
        bounds=_product,
        is_composite=True,
        traits=_traits,
        weight=6,
    )


OPS = (_quantized("QLinearMatMul", MAT_MUL), _quantized("QLinearConv", CONV_2D, constant("bias")))
