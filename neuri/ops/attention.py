"""Attention, with the operators that give it positions and keep its cache."""

import math
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BF16, BOOL, F16, F32, FLOATS, I64
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import RESULTS, Attrs, Call, Conditions, Domain, Drawn, Operand
from neuri.abstract.tensor import Array, Dim, Shape, TensorType
from neuri.ops._composing import (
    Step,
    float32_constant,
    indices_within,
    joined,
    moved,
    padded,
    sliced,
    steps_of,
)
from neuri.ops._family import (
    define,
    divisor_of,
    one_axis,
    optional,
    present,
    ranks_from,
    replaced,
    same_shape,
    single,
    some_of,
    stretches_to,
    within,
)

# The exponential of a score that is so much lower than the others is 0 in float64.
_VANISHING = 800.0
_WINDOW = ("left_window_size", "right_window_size")


class _Heads(NamedTuple):
    """The sizes of a query, a key or a value."""

    batch: Dim
    count: Dim
    length: Dim
    size: Dim


def _heads(shape: Shape, count: Dim) -> _Heads:
    """Read a shape of rank 4, or one of rank 3 whose last axis holds `count` heads."""
    if len(shape) == 4:
        return _Heads(*shape)
    return _Heads(shape[0], count, shape[1], shape[2] // count)


def _shape(heads: _Heads, rank: int) -> Shape:
    return tuple(heads) if rank == 4 else (heads.batch, heads.length, heads.count * heads.size)


def _split_heads(x: BoundedValue, heads: _Heads) -> BoundedValue:
    if x.ref.ndim == 4:
        return x
    shape = heads.batch, heads.length, heads.count, heads.size
    return moved(lambda data: data.reshape(shape).swapaxes(1, 2), x)


def _merge_heads(x: BoundedValue, shape: Shape) -> BoundedValue:
    return x if len(shape) == 4 else moved(lambda data: data.swapaxes(1, 2).reshape(shape), x)


def _query_key_value(call: Call) -> list[_Heads]:
    counts = call["q_num_heads"], call["kv_num_heads"], call["kv_num_heads"]
    return [_heads(t.shape, count) for t, count in zip(call.inputs, counts, strict=False)]


def _past_length(call: Call) -> Dim:
    past = optional(call, 4)
    return past.shape[2] if past else 0


def _scores_shape(call: Call) -> Shape:
    query, key, _ = _query_key_value(call)
    return (*query[:3], _past_length(call) + key.length)


def _draw_attention(draw: Draw, x: TensorType) -> Drawn:
    query = _heads(x.shape, divisor_of(draw, x.shape[-1]))
    count = query.count if draw.chance(0.6) else divisor_of(draw, query.count)
    key = query._replace(count=count, length=query.length if draw.chance(0.5) else draw.dim())
    value = key._replace(size=key.size if draw.chance(0.7) else draw.dim())
    attrs: Attrs = {"q_num_heads": query.count, "kv_num_heads": count} if x.rank == 3 else {}
    attrs |= some_of(draw, {"is_causal": (0, 1, 1), "scale": single(1.0, 0.125, 0.3)}, 0.4)
    attrs |= some_of(draw, {"softcap": (0.5, 2.0), "softmax_precision": (F32, x.dtype)}, 0.15)
    if draw.opset >= 25:
        sides = _WINDOW[: 1 if attrs.get("is_causal") else 2]
        attrs |= some_of(draw, dict.fromkeys(sides, (-1, 0, 1, 2)), 0.2)
    past = draw.dim() if draw.chance(0.3) else 0
    caches = [x.with_shape(t._replace(length=past)) if past else None for t in (key, value)]
    if past:
        attrs[RESULTS] = draw.pick((3, 3, 4))
        attrs |= some_of(draw, {"qk_matmul_output_mode": range(4)}, 0.8 * (attrs[RESULTS] == 4))
    mask = lengths = None
    if draw.chance(0.5):
        shape = (*[draw.pick((1, size, size)) for size in query[:3]], past + key.length)
        mask = TensorType(draw.pick((BOOL, x.dtype)), shape[draw.between(0, 2) :])
    if draw.opset >= 24 and not past and draw.chance(0.25):
        lengths = TensorType(I64, (query.batch,))
    others = [x.with_shape(_shape(heads, x.rank)) for heads in (key, value)]
    return attrs, [x, *others, mask, *caches, lengths]


def _attention_requires(call: Call) -> Conditions:
    x, (mask, past_key, past_value, lengths) = call.x, [optional(call, at) for at in range(3, 7)]
    yield (x.rank == 3) == bool(call["q_num_heads"]) == bool(call["kv_num_heads"])
    query, key, value = heads = _query_key_value(call)
    for tensor, own in zip(call.inputs, heads, strict=False):
        yield tensor.dtype is x.dtype
        yield from same_shape(tensor.shape, _shape(own, x.rank))
    yield query.count % key.count == 0
    yield from same_shape((key.batch, key.size, *key[:3]), (query.batch, query.size, *value[:3]))
    yield bool(past_key) == bool(past_value) == (call[RESULTS] > 2) and call[RESULTS] != 2
    if past_key and past_value:
        yield from same_shape(past_key.shape, key._replace(length=_past_length(call)))
        yield from same_shape(past_value.shape, value._replace(length=_past_length(call)))
    if mask:
        yield mask.dtype in (BOOL, x.dtype) and mask.rank > 1
        yield from stretches_to(mask.shape, _scores_shape(call))
        # ONNX both broadcasts a last axis of 1, and pads it.
        yield mask.shape[-1] == _scores_shape(call)[-1]
    if lengths:
        yield not past_key
        yield from same_shape(lengths.shape, (query.batch,))
    yield call["scale"] is None or call["scale"] > 0
    yield call["softcap"] >= 0 and call["qk_matmul_output_mode"] in range(4)
    yield min(call[side] for side in _WINDOW) >= -1


def _attention_types(call: Call) -> list[TensorType]:
    (query, key, value), scores = _query_key_value(call), _scores_shape(call)
    result = _shape(query._replace(size=value.size), call.x.rank)
    caches = [heads._replace(length=scores[-1]) for heads in (key, value)]
    return [call.x.with_shape(shape) for shape in (result, *caches, scores)[: call[RESULTS]]]


def _visible(call: Call, lengths: BoundedValue | None) -> Array:
    """Mark the keys that each query may see by its position."""
    *_, count, total = shape = _scores_shape(call)
    keys, places, visible = np.arange(total), np.arange(count)[:, None], np.ones(shape, bool)
    if lengths:
        valid = indices_within(lengths, 1, total).reshape(-1, 1, 1, 1)
        places, visible = places + valid - count, visible & (keys < valid)
    ahead, (left, right) = keys - places - _past_length(call), (call[side] for side in _WINDOW)
    right = 0 if call["is_causal"] else right
    return np.asarray(visible & ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right)))


def _where(visible: Array, value: BoundedValue, number: float) -> BoundedValue:
    return moved(lambda data: np.where(visible, data, number), value)


def _probabilities(call: Call, step: Step, scores: BoundedValue, visible: Array) -> BoundedValue:
    """Take the softmax over the visible keys. A query that sees none gets zeros."""
    # A key is hidden by adding to its score, so one that has overflowed spoils its whole row.
    known = scores.determined().all(-1, keepdims=True)
    scores = _where(visible, scores, scores.ref.min() - _VANISHING)
    if call["softmax_precision"] in (None, scores.dtype):
        found = step("Softmax", scores)
    else:
        found = step("Softmax", step("Cast", scores, to=call["softmax_precision"]))
        found = step("Cast", found, to=scores.dtype)
    return _where(visible, found, 0.0).only_where(known)


def _attention(call: Call, *values: Any) -> list[BoundedValue]:
    step, dtype, heads = steps_of(call), call.x.dtype, _query_key_value(call)
    query, *caches = map(_split_heads, values, heads)
    mask, past_key, past_value, lengths = padded(values[3:], 4)
    if past_key and past_value:
        caches = [joined(2, past_key, caches[0]), joined(2, past_value, caches[1])]
    sources = np.arange(heads[0].count) // (heads[0].count // heads[1].count)
    key, value = (sliced(cache, np.s_[:, sources]) for cache in caches)
    # The query and the key may each be scaled by its root, so the product's terms bear the error.
    scale = float32_constant(dtype, call["scale"] or 1 / math.sqrt(heads[0].size), ulps=4)
    raw = capped = step("MatMul", step("Mul", query, scale), moved(lambda k: k.swapaxes(2, 3), key))
    if call["softcap"]:
        cap = float32_constant(dtype, call["softcap"])
        capped = step("Mul", step("Tanh", step("Div", raw, cap)), cap)
    visible, scores = _visible(call, lengths), capped
    if mask and mask.dtype is BOOL:
        visible, scores = visible & mask.ref, scores.only_where(mask.lo == mask.hi)
    elif mask:
        shown = ~np.isneginf(mask.ref)
        visible, scores = visible & shown, step("Add", scores, _where(shown, mask, 0.0))
    probabilities = _probabilities(call, step, scores, visible)
    result = step("MatMul", probabilities, value)
    stages = raw, capped, scores.only_where(visible), probabilities
    results = _merge_heads(result, call.outputs[0].shape), *caches
    results = (*results, stages[call["qk_matmul_output_mode"]])[: call[RESULTS]]
    if mask and mask.dtype is BOOL and not (mask.lo == mask.hi).all():
        return [each.only_where(np.False_) for each in results]
    return list(results)


def _attention_traits(call: Call) -> list[str]:
    (query, key, value), mask = _query_key_value(call), optional(call, 3)
    return present(
        {
            f"{mask and mask.dtype} mask": mask,
            "past": optional(call, 4),
            "lengths": optional(call, 6),
            "scores": call[RESULTS] == 4,
            "grouped queries": query.count != key.count,
            "other size of values": value.size != key.size,
            "window": any(side in call.attrs for side in _WINDOW),
            "softmax_precision": call["softmax_precision"],
            "softcap": call["softcap"],
            "is_causal": call["is_causal"],
        }
    )


def _rotated_size(call: Call) -> Dim:
    return call["rotary_embedding_dim"] or _heads(call.x.shape, call["num_heads"]).size


def _draw_rotary(draw: Draw, x: TensorType) -> Drawn | None:
    if x.shape[-1] % 2:
        return None
    heads = _heads(x.shape, divisor_of(draw, x.shape[-1] // 2))
    attrs = some_of(draw, {"interleaved": (0, 1)})
    attrs |= some_of(draw, {"rotary_embedding_dim": range(0, heads.size + 1, 2)}, 0.4)
    attrs |= some_of(draw, {"num_heads": (heads.count,)}, 1 if x.rank == 3 else 0.2)
    half, tokens = (attrs.get("rotary_embedding_dim") or heads.size) // 2, heads[::2]
    has_positions = draw.chance(0.6)
    rows = (heads.length + draw.between(0, 3),) if has_positions else tokens
    tables = [x.with_shape((*rows, half)) for _ in range(2)]
    return attrs, [x, *tables, TensorType(I64, tokens) if has_positions else None]


def _rotary_requires(call: Call) -> Conditions:
    yield call.x.rank == 4 or bool(call["num_heads"])
    heads, size = _heads(call.x.shape, call["num_heads"]), _rotated_size(call)
    yield from same_shape(call.x.shape, _shape(heads, call.x.rank))
    yield not call["num_heads"] or call["num_heads"] == heads.count
    yield (heads.size % 2 == 0) & (size % 2 == 0) & (size > 0) & (size <= heads.size)
    rows = tokens = heads[::2]
    if positions := optional(call, 3):
        yield from same_shape(positions.shape, tokens)
        rows = call.inputs[1].shape[:1]
    for table in call.inputs[1:3]:
        yield from same_shape(table.shape, (*rows, size // 2))


def _rotary(
    call: Call,
    x: BoundedValue,
    cos: BoundedValue,
    sin: BoundedValue,
    positions: BoundedValue | None = None,
) -> BoundedValue:
    step, size = steps_of(call), _rotated_size(call)
    x = _split_heads(x, _heads(call.x.shape, call["num_heads"]))
    rows = indices_within(positions, 0, len(cos.ref) - 1) if positions else ...
    cos, sin = (moved(lambda data: data[rows][:, None], table) for table in (cos, sin))
    pairs = np.arange(size).reshape(-1, 2).T if call["interleaved"] else np.arange(size)
    one, other = (sliced(x, np.s_[..., half]) for half in pairs.reshape(2, -1))
    real = step("Sub", step("Mul", cos, one), step("Mul", sin, other))
    imaginary = step("Add", step("Mul", sin, one), step("Mul", cos, other))
    rotated = sliced(joined(-1, real, imaginary), np.s_[..., np.argsort(pairs.ravel())])
    return _merge_heads(joined(-1, rotated, sliced(x, np.s_[..., size:])), call.x.shape)


def _draw_cache_update(draw: Draw, x: TensorType) -> Drawn:
    axis = draw.maybe_negative(draw.between(1, x.rank - 1), x.rank)
    attrs = some_of(draw, {"axis": (axis,)}, 0.6 if x.rank > 2 else 1)
    attrs |= some_of(draw, {"mode": ("linear", "circular", "circular")})
    axis = attrs.get("axis", -2)
    update = x.with_shape(replaced(x.shape, axis, draw.between(1, x.shape[axis])))
    return attrs, [x, update, TensorType(I64, x.shape[:1]) if draw.chance(0.8) else None]


def _cache_update_requires(call: Call) -> Conditions:
    yield from one_axis(call)
    update = call.inputs[1]
    yield call.axis > 0 and update.rank == call.x.rank and call["mode"] in ("linear", "circular")
    yield from same_shape(replaced(update.shape, call.axis, call.axis_size), call.x.shape)
    yield update.shape[call.axis] <= call.axis_size
    if starts := optional(call, 2):
        yield from same_shape(starts.shape, call.x.shape[:1])


def _last_start(call: Call) -> float:
    room = call.axis_size - call.inputs[1].shape[call.axis]
    return float(room if call["mode"] == "linear" else math.inf)


def _cache_update(
    call: Call, cache: BoundedValue, update: BoundedValue, starts: BoundedValue | None = None
) -> BoundedValue:
    first = indices_within(starts, 0, _last_start(call))[:, None] if starts else 0
    places = (first + np.arange(update.ref.shape[call.axis])) % call.axis_size

    def written(old: Array, new: Array) -> Array:
        result = old.copy()
        result.swapaxes(1, call.axis)[np.arange(len(old))[:, None], places] = new.swapaxes(
            1, call.axis
        )
        return result

    return moved(written, cache, update)


OPS = (
    define(
        "Attention",
        since=23,
        dtypes=FLOATS,
        ranks=range(3, 5),
        operands=(
            *map(Operand, ("query", "key", "value", "mask", "past_key", "past_value")),
            Operand("lengths", lambda call: Domain(1, _scores_shape(call)[-1]), traps=True),
        ),
        attrs=dict.fromkeys(("q_num_heads", "kv_num_heads", "scale", "softmax_precision"))
        | dict.fromkeys(_WINDOW, -1)
        | {"is_causal": 0, "softcap": 0.0, "qk_matmul_output_mode": 0, RESULTS: 1},
        draw=_draw_attention,
        requires=_attention_requires,
        infer=_attention_types,
        work=lambda call: 8 * _scores_shape(call)[-1],
        bounds=_attention,
        is_composite=True,
        traits=_attention_traits,
        weight=10,
    ),
    define(
        "RotaryEmbedding",
        since=23,
        dtypes=(F16, BF16, F32),
        ranks=range(3, 5),
        operands=(
            Operand("x"),
            Operand("cos", within(-1, 1)),
            Operand("sin", within(-1, 1)),
            Operand("positions", lambda call: Domain(0, call.inputs[1].shape[0] - 1), traps=True),
        ),
        attrs={"interleaved": 0, "num_heads": None, "rotary_embedding_dim": 0},
        draw=_draw_rotary,
        requires=_rotary_requires,
        bounds=_rotary,
        is_composite=True,
        traits=lambda call: present(
            {"interleaved": call["interleaved"], "no positions": not optional(call, 3)}
        ),
        weight=8,
    ),
    define(
        "TensorScatter",
        since=24,
        dtypes=ALL,
        ranks=ranks_from(2),
        operands=(
            Operand("cache"),
            Operand("update"),
            Operand("starts", lambda call: Domain(0, _last_start(call)), traps=True),
        ),
        attrs={"axis": -2, "mode": "linear"},
        draw=_draw_cache_update,
        requires=_cache_update_requires,
        bounds=_cache_update,
        selects=True,
    ),
)
