"""Operators whose operands' values decide the size of their result.

A rule here finds the result whatever the call's count is, and raises Undefined where rounding or
an open tie would decide it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BOOL, F32, I64
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import (
    COUNT,
    RESULTS,
    Attrs,
    Call,
    Conditions,
    Drawn,
    Lowering,
    Op,
    Operand,
    Rule,
    StaticOperand,
)
from neuri.abstract.tensor import Array, Dim, TensorType
from neuri.ops._composing import moved
from neuri.ops._family import (
    always,
    define,
    one_axis,
    present,
    ranks_from,
    replaced,
    same_shape,
    single,
    some_axis,
    some_of,
    within,
)

# Two numbers are apart if their intervals would be so even at so many times their width.
_APART = 16
# An overlap that is so near the threshold may be computed on either side of it.
_OVERLAP_ERROR = 1e-3
_MOST_BOXES = 64


def _counting(onnx: str, bounds: Rule, axis: Callable[[Call], int], **fields: Any) -> Op:
    fields.setdefault("ranks", ranks_from(1))
    return define(onnx, bounds=bounds, counted_axis=axis, has_open_size=True, **fields)


def _count(call: Call) -> Dim:
    """Return the size that values decide. Until they are known, it is 1."""
    return call.attrs.get(COUNT, 1)


def _exactly(value: BoundedValue) -> Array:
    if not (value.lo == value.hi).all():
        raise Undefined("a size that rounding decides")
    return value.ref


def _indices(data: Any) -> BoundedValue:
    return BoundedValue.exactly(I64, np.asarray(data, np.int64))


def _non_zero(call: Call, x: BoundedValue) -> list[BoundedValue]:
    if not x.dtype.is_float:
        _exactly(x)
    elif not ((x.lo == x.hi) | (np.abs(x.ref) > _APART * x.radius())).all():
        raise Undefined("a size that rounding decides")
    return [_indices(np.nonzero(x.ref))]


def _axis_or_first(call: Call) -> int:
    return int(call["axis"] or 0)


def _counted_type(call: Call) -> TensorType:
    if call["axis"] is None:
        return call.x.with_shape((_count(call),))
    return call.x.with_shape(replaced(call.x.shape, call["axis"], _count(call)))


def _length(call: Call) -> Dim:
    return call.x.size if call["axis"] is None else call.axis_size


def _axis_requires(call: Call) -> Conditions:
    return () if call["axis"] is None else one_axis(call)


def _taken(call: Call, x: BoundedValue, places: Array) -> BoundedValue:
    return moved(lambda data: data.take(places, call["axis"]), x)


def _draw_unique(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_axis(draw, x, 0.4) | some_of(draw, {"sorted": (0, 1)})
    return attrs | some_of(draw, {RESULTS: (2, 3, 4, 4)}), [x]


def _unique_types(call: Call) -> list[TensorType]:
    each, inverse = TensorType(I64, (_count(call),)), TensorType(I64, (_length(call),))
    return [_counted_type(call), each, inverse, each][: call[RESULTS]]


def _unique(call: Call, x: BoundedValue) -> list[BoundedValue]:
    keys = _exactly(x).ravel()
    if call["axis"] is not None:
        # Number the slices by their order. NumPy's own way with an axis is slow on long slices.
        rows = np.moveaxis(x.ref, call.axis, 0).reshape(call.axis_size, -1).tolist()
        numbers = {row: at for at, row in enumerate(sorted(set(map(tuple, rows))))}
        keys = np.array([numbers[tuple(row)] for row in rows])
    _, first, inverse, counts = np.unique(keys, True, True, True)
    order = np.arange(len(first)) if call["sorted"] else np.argsort(first)
    others = first[order], np.argsort(order)[inverse], counts[order]
    return [_taken(call, x, first[order]), *map(_indices, others)][: call[RESULTS]]


def _draw_mask(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_axis(draw, x, 0.8)
    return attrs, [x, TensorType(BOOL, (x.shape[attrs["axis"]] if attrs else x.size,))]


def _masked(call: Call, x: BoundedValue, condition: BoundedValue) -> list[BoundedValue]:
    return [_taken(call, x, np.flatnonzero(_exactly(condition)))]


def _tf_mask(call: Call, x: str, condition: str) -> str:
    if call["axis"] is None:
        return f"tf.boolean_mask(tf.reshape({x}, [-1]), {condition})"
    return f"tf.boolean_mask({x}, {condition}, axis={call.axis})"


def _draw_suppression(draw: Draw, x: TensorType) -> Drawn:
    attrs: Attrs = some_of(draw, {"center_point_box": (0, 1)})
    attrs |= some_of(draw, {"max_output_boxes_per_class": ((1,), (2,), (3,), 2, (99,))}, 0.95)
    attrs |= some_of(draw, {"iou_threshold": ((0.0,), single(0.1), single(0.3), 0.5)}, 0.9)
    attrs |= some_of(draw, {"score_threshold": (single(-0.4), single(0.1), 0.25)})
    return attrs, [TensorType(F32, (x.shape[0], x.shape[2], 4)), x]


def _scalar(call: Call, name: str, default: float) -> float:
    return default if call[name] is None else float(np.asarray(call[name]).item())


def _suppression_requires(call: Call) -> Conditions:
    yield from same_shape(call.inputs[0].shape, (call.x.shape[0], call.x.shape[2], 4))
    yield call.x.shape[2] <= _MOST_BOXES
    yield 0 <= _scalar(call, "iou_threshold", 0) <= 1 and call["center_point_box"] in (0, 1)
    yield _scalar(call, "max_output_boxes_per_class", 0) >= 0


def _overlaps(call: Call, boxes: Array) -> Array:
    """Return the intersection over union of each pair of a batch's boxes."""
    one, other = boxes[:, :2], boxes[:, 2:]
    if call["center_point_box"]:
        low, high = one - other / 2, one + other / 2
    else:
        low, high = np.minimum(one, other), np.maximum(one, other)
    if not ((high - low) > _OVERLAP_ERROR * np.abs(boxes).max()).all():
        raise Undefined("a box with no area")
    sides = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
    shared, areas = np.maximum(sides, 0).prod(-1), (high - low).prod(-1)
    overlaps = shared / (areas[:, None] + areas - shared)
    # Boxes that are clearly apart do not overlap at any precision.
    return np.where((sides < -_OVERLAP_ERROR).any(-1), -1.0, overlaps)


def _selected(call: Call, scores: Array, error: float, overlaps: Array) -> list[int]:
    limit, least = _scalar(call, "iou_threshold", 0), _scalar(call, "score_threshold", -np.inf)
    if (np.abs(scores - least) <= error).any():
        raise Undefined("a score at the threshold")
    left, kept = [at for at in np.argsort(-scores) if scores[at] > least], list[int]()
    while left and len(kept) < _scalar(call, "max_output_boxes_per_class", 0):
        best, *left = left
        is_tied = left and scores[best] - scores[left[0]] <= error
        if is_tied or (np.abs(overlaps[best, left] - limit) < _OVERLAP_ERROR).any():
            raise Undefined("a tie, or an overlap at the threshold")
        kept.append(best)
        left = [at for at in left if overlaps[best, at] <= limit]
    return kept


def _suppressed(call: Call, boxes: BoundedValue, scores: BoundedValue) -> list[BoundedValue]:
    if not scores.determined().all():
        raise Undefined("a score that is not known")
    error, rows = _APART * float(np.max(scores.radius())), list[tuple[int, int, int]]()
    for batch, places in enumerate(_exactly(boxes)):
        overlaps = _overlaps(call, places)
        for kind, each in enumerate(scores.ref[batch]):
            rows += [(batch, kind, at) for at in _selected(call, each, error, overlaps)]
    return [_indices(np.reshape(rows, (-1, 3)))]


_LIMITS = ("max_output_boxes_per_class", "iou_threshold", "score_threshold")

OPS = (
    _counting(
        "NonZero",
        _non_zero,
        lambda call: 1,
        since=9,
        dtypes=ALL,
        infer=lambda call: TensorType(I64, (call.x.rank, _count(call))),
        empty=always,
        tf="tf.transpose(tf.where(tf.cast({0}, tf.bool)))",
    ),
    _counting(
        "Unique",
        _unique,
        _axis_or_first,
        since=11,
        dtypes=ALL,
        attrs={"axis": None, "sorted": 1, RESULTS: 1},
        draw=_draw_unique,
        requires=_axis_requires,
        infer=_unique_types,
        traits=lambda call: present(
            {
                "axis": call["axis"] is not None,
                "unsorted": not call["sorted"],
                f"{call[RESULTS]} results": call[RESULTS] > 1,
            }
        ),
        tf=Lowering(
            "[tf.unique(tf.reshape({0}, [-1])).y]",
            lambda call: [call["axis"] is None, not call["sorted"], call[RESULTS] == 1],
        ),
    ),
    # Compress, with a condition that may be computed from data.
    _counting(
        "Compress",
        _masked,
        _axis_or_first,
        name="Mask",
        since=11,
        dtypes=ALL,
        operands=(Operand("x"), Operand("condition")),
        attrs={"axis": None},
        draw=_draw_mask,
        requires=lambda call: [
            *_axis_requires(call),
            *same_shape(call.inputs[1].shape, (_length(call),)),
        ],
        infer=_counted_type,
        empty=lambda call: 0 not in call.x.shape,
        tf=_tf_mask,
    ),
    _counting(
        "NonMaxSuppression",
        _suppressed,
        lambda call: 0,
        since=11,
        dtypes=(F32,),
        ranks=range(3, 4),
        primary_input=1,
        operands=(
            Operand("boxes", within(0.1, 4)),
            Operand("scores"),
            *map(StaticOperand, _LIMITS, (I64, F32, F32)),
        ),
        attrs={"center_point_box": 0} | dict.fromkeys(_LIMITS),
        draw=_draw_suppression,
        requires=_suppression_requires,
        infer=lambda call: TensorType(I64, (_count(call), 3)),
        empty=lambda call: 0 not in call.x.shape,
        traits=lambda call: present({"centred boxes": call["center_point_box"]}),
        weight=8,
    ),
)
