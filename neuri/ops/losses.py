"""The losses of a classifier."""

import math
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import RESULTS, Call, Conditions, Domain, Drawn, Op, Operand, Rule
from neuri.abstract.tensor import TensorType
from neuri.ops._composing import filled, indices_within, moved, steps_of
from neuri.ops._family import (
    constant,
    define,
    index_dtype,
    optional,
    present,
    ranks_from,
    reduced,
    same_shape,
    some_of,
    within,
)

_REDUCTIONS = ("mean", "sum", "none")


def _draw(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"reduction": _REDUCTIONS}, 0.8)
    attrs |= some_of(draw, {"ignore_index": range(-1, min(x.shape[1], 3) + 1)}, 0.4)
    labels = TensorType(index_dtype(draw), reduced(x.shape, (1,), keep=0))
    return attrs, [x, labels, x.with_shape(x.shape[1:2]) if draw.chance(0.4) else None]


def _draw_cross_entropy(draw: Draw, x: TensorType) -> Drawn:
    attrs, operands = _draw(draw, x)
    return attrs | some_of(draw, {RESULTS: (2,)}, 0.3), operands


def _requires(call: Call) -> Conditions:
    yield call["reduction"] in _REDUCTIONS
    yield from same_shape(call.inputs[1].shape, reduced(call.x.shape, (1,), keep=0))
    if weights := optional(call, 2):
        yield from same_shape(weights.shape, call.x.shape[1:2])


def _types(call: Call) -> list[TensorType]:
    loss = call.x.with_shape(call.inputs[1].shape if call["reduction"] == "none" else ())
    return [loss, call.x][: call.attrs.get(RESULTS, 1)]


def _label_domain(call: Call) -> Domain:
    ignored = call["ignore_index"] or 0
    return Domain(min(ignored, 0), max(ignored, call.x.shape[1] - 1))


def _likelihood_loss(
    call: Call, x: BoundedValue, labels: BoundedValue, weights: BoundedValue | None = None
) -> BoundedValue:
    step, count = steps_of(call), call.x.shape[1]
    classes = indices_within(labels, -math.inf, math.inf)
    is_kept = classes != call["ignore_index"]
    classes = np.where(is_kept, classes, 0)
    if classes.min() < 0 or classes.max() >= count:
        raise Undefined("a label that is out of range")
    picked = moved(lambda data: np.take_along_axis(data, classes[:, None], 1)[:, 0], x)
    weights = moved(
        lambda data: np.where(is_kept, data[classes], 0.0), weights or filled(x.dtype, (count,), 1)
    )
    losses = step("Mul", step("Neg", picked), weights)
    if call["reduction"] == "none":
        return losses
    total = step("ReduceSum", losses, keepdims=0)
    if call["reduction"] == "sum":
        return total
    return step("Div", total, step("ReduceSum", weights, keepdims=0))


def _cross_entropy(call: Call, x: BoundedValue, *others: Any) -> list[BoundedValue]:
    logarithms = steps_of(call)("LogSoftmax", x, axis=1)
    return [_likelihood_loss(call, logarithms, *others), logarithms][: call[RESULTS]]


def _loss(onnx: str, bounds: Rule, draw: Any, **attrs: int) -> Op:
    return define(
        onnx,
        since=12,
        dtypes=FLOATS,
        ranks=ranks_from(2),
        operands=(
            Operand("x"),
            Operand("labels", _label_domain, traps=True),
            constant("weights", within(0, math.inf, nonzero=True)),
        ),
        attrs={"reduction": "mean", "ignore_index": None, **attrs},
        draw=draw,
        requires=_requires,
        infer=_types,
        bounds=bounds,
        is_composite=True,
        traits=lambda call: present(
            {"ignore_index": call["ignore_index"] is not None, "weights": optional(call, 2)}
        ),
        weight=1,
    )


OPS = (
    _loss("NegativeLogLikelihoodLoss", _likelihood_loss, _draw),
    _loss("SoftmaxCrossEntropyLoss", _cross_entropy, _draw_cross_entropy, **{RESULTS: 1}),
)
