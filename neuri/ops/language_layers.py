"""Layers of language models other than attention: gated units, experts and causal convolution."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BF16, F16, F32, FLOATS
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import Call, Conditions, Domain, Drawn, Op, Operand
from neuri.abstract.tensor import Shape, TensorType
from neuri.ops._composing import filled, indices_within, joined, moved, sliced, steps_of
from neuri.ops._family import (
    always,
    constant,
    define,
    index_dtype,
    optional,
    same_shape,
    some_of,
)

_ACTIVATIONS = ("none", "silu", "swish")


def _gated(onnx: str, activation: str, choices: Mapping[str, Sequence[Any]], since: int) -> Op:
    """Define `activation(gate) * value`. An attribute's first choice is its default."""

    def bounds(call: Call, gate: BoundedValue, value: BoundedValue) -> BoundedValue:
        step = steps_of(call)
        return step("Mul", step(activation, gate, **call.attrs), value)

    return define(
        onnx,
        since=since,
        dtypes=FLOATS,
        operands=(Operand("gate"), Operand("value")),
        attrs={name: options[0] for name, options in choices.items()},
        draw=lambda draw, x: (some_of(draw, choices), [x, x.with_shape(x.shape)]),
        requires=lambda call: same_shape(*[tensor.shape for tensor in call.inputs]),
        bounds=bounds,
        is_composite=True,
        elementwise=True,
        empty=always,
        weight=4,
    )


def _draw_experts(draw: Draw, x: TensorType) -> Drawn:
    attrs, experts, columns = some_of(draw, {"transB": (0, 1)}), draw.dim(), draw.dim()
    matrix = (x.shape[1], columns)[:: -1 if attrs.get("transB") else 1]
    chosen = TensorType(index_dtype(draw), (x.shape[0], draw.between(1, 3)))
    bias = x.with_shape((experts, columns)) if draw.chance(0.5) else None
    return attrs, [x, x.with_shape((experts, *matrix)), chosen, bias]


def _expert_matrix(call: Call) -> Shape:
    return tuple(call.inputs[1].shape[1:][:: -1 if call["transB"] else 1])


def _experts_require(call: Call) -> Conditions:
    x, weights, chosen, *_ = call.inputs
    yield weights.rank == 3 and chosen.rank == 2
    inner, columns = _expert_matrix(call)
    yield (inner == x.shape[1]) & (chosen.shape[0] == x.shape[0])
    if bias := optional(call, 3):
        yield from same_shape(bias.shape, (weights.shape[0], columns))


def _experts(
    call: Call,
    x: BoundedValue,
    weights: BoundedValue,
    chosen: BoundedValue,
    bias: BoundedValue | None = None,
) -> BoundedValue:
    step, numbers = steps_of(call), indices_within(chosen, 0, len(weights.ref) - 1)
    matrices = moved(lambda data: data.swapaxes(1, 1 + bool(call["transB"]))[numbers], weights)
    product = sliced(step("MatMul", sliced(x, np.s_[:, None, None]), matrices), np.s_[:, :, 0])
    return step("Add", product, sliced(bias, numbers)) if bias else product


def _draw_causal(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"activation": _ACTIVATIONS})
    attrs |= some_of(draw, {"dilation": (1, 2, 3)}, 0.5 * (draw.opset >= 29))
    kernel = draw.between(2, 4)
    state = (*x.shape[:2], (kernel - 1) * attrs.get("dilation", 1))
    others = [x.with_shape(shape) if draw.chance(0.6) else None for shape in (x.shape[1:2], state)]
    return attrs, [x, x.with_shape((x.shape[1], 1, kernel)), *others]


def _state_shape(call: Call) -> Shape:
    return (*call.x.shape[:2], (call.inputs[1].shape[2] - 1) * call["dilation"])


def _causal_requires(call: Call) -> Conditions:
    yield call["activation"] in _ACTIVATIONS and call.inputs[1].rank == 3
    yield from same_shape(call.inputs[1].shape[:2], (call.x.shape[1], 1))
    for tensor, shape in zip(
        call.inputs[2:], (call.x.shape[1:2], _state_shape(call)), strict=False
    ):
        yield from same_shape(tensor.shape, shape) if tensor else ()


def _causal(
    call: Call,
    x: BoundedValue,
    weight: BoundedValue,
    bias: BoundedValue | None = None,
    state: BoundedValue | None = None,
) -> list[BoundedValue]:
    step, (_, channels, length) = steps_of(call), call.x.shape
    whole = joined(2, state or filled(x.dtype, _state_shape(call)), x)
    operands = filter(None, (whole, weight, bias))
    result = step("Conv1d", *operands, group=channels, dilations=(call["dilation"],))
    result = result if call["activation"] == "none" else step("Swish", result)
    return [result, sliced(whole, np.s_[..., length:])]


OPS = (
    _gated("SwiGLU", "Swish", {"alpha": (1.0, 0.5, 2.0)}, since=28),
    _gated("GeGLU", "GELU", {"approximate": ("none", "tanh")}, since=29),
    define(
        "GroupedMatMul",
        since=29,
        dtypes=FLOATS,
        ranks=range(2, 3),
        operands=(
            Operand("x"),
            constant("weights"),
            Operand("experts", lambda call: Domain(0, call.inputs[1].shape[0] - 1), traps=True),
            constant("bias"),
        ),
        attrs={"transB": 0},
        draw=_draw_experts,
        requires=_experts_require,
        infer=lambda call: call.x.with_shape((*call.inputs[2].shape, _expert_matrix(call)[1])),
        work=lambda call: call.x.shape[1],
        bounds=_experts,
        is_composite=True,
        weight=6,
    ),
    define(
        "CausalConvWithState",
        since=27,
        dtypes=(F16, BF16, F32),
        ranks=range(3, 4),
        operands=(Operand("x"), constant("weight"), constant("bias"), Operand("state")),
        attrs={"activation": "none", "dilation": 1},
        draw=_draw_causal,
        requires=_causal_requires,
        infer=lambda call: [call.x, call.x.with_shape(_state_shape(call))],
        work=lambda call: call.inputs[1].shape[2],
        bounds=_causal,
        is_composite=True,
        weight=6,
    ),
)
