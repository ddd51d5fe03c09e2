"""MultiHeadAttention and GroupQueryAttention of com.microsoft, bounded by ONNX's Attention."""

from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import I32, I64
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import RESULTS, Attrs, Call, Conditions, Drawn, Operand, StaticOperand
from neuri.abstract.tensor import Dim, Shape, TensorType
from neuri.ops._composing import indices_within, joined, moved, padded, sliced, steps_of
from neuri.ops._family import constant, divisor_of, optional, present, single, some_of, within
from neuri.ops.microsoft_layers import microsoft, shaped

_SCALES = single(1.0, 0.125, 0.3)
_MASKED = -10000.0
# In GroupQueryAttention a head's size is a multiple of the one, or of the other if it is rotated.
_HEAD_UNIT, _ROTATED_UNIT = 8, 16


def _cache_shape(tensor: TensorType, heads: Dim, length: Dim) -> Shape:
    return tensor.shape[0], heads, length, tensor.shape[2] // heads


def _past(call: Call, position: int) -> Dim:
    past = optional(call, position)
    return past.shape[2] if past else 0


def _types(call: Call, heads: Dim, past: Dim, width: Dim) -> list[TensorType]:
    caches = [_cache_shape(each, heads, past + each.shape[1]) for each in call.inputs[1:3]]
    return [*map(call.x.with_shape, [(*call.x.shape[:2], width), *caches])][: call[RESULTS]]


def _attend(
    call: Call, operands: list[Any], mask: BoundedValue | None, pasts: Any, **attrs: Any
) -> list[BoundedValue]:
    """Return the attention of a query, a key and a value, and then the new caches."""
    attrs |= {"q_num_heads": call["num_heads"], "scale": call["scale"] or None}
    results = [steps_of(call)("Attention", *operands, mask, *pasts, **attrs)]
    for new, past in zip(operands[1:], pasts, strict=True):
        shape = (*new.ref.shape[:2], attrs["kv_num_heads"], -1)
        new = moved(lambda data: data.reshape(shape).swapaxes(1, 2), new)  # noqa: B023
        results.append(joined(2, past, new) if past else new)
    return results[: call[RESULTS]]


def _draw_multi_head(draw: Draw, x: TensorType) -> Drawn:
    (batch, length, width), heads = x.shape, divisor_of(draw, x.shape[2])
    attrs: Attrs = {"num_heads": heads} | some_of(draw, {"scale": _SCALES}, 0.3)
    attrs |= some_of(draw, {"unidirectional": (1,)}, 0.3)
    past = draw.dim() if draw.chance(0.3) else 0
    keys = length if past or "unidirectional" in attrs or draw.chance(0.5) else draw.dim()
    key = x.with_shape((batch, keys, width))
    attrs |= {RESULTS: 3} if past or draw.chance(0.2) else {}
    is_as_wide = RESULTS in attrs or draw.chance(0.6)
    value = x.with_shape((batch, keys, width if is_as_wide else heads * draw.dim()))
    scores = (draw.pick((1, batch)), draw.pick((1, heads)), length, past + keys)
    optionals = [
        x.with_shape((2 * width + value.shape[2],)),
        TensorType(I32, (batch, past + keys)),
        x.with_shape(scores),
    ]
    pasts = [x.with_shape(_cache_shape(each, heads, past)) for each in (key, value) if past]
    return attrs, [x, key, value, *[t if draw.chance(0.35) else None for t in optionals], *pasts]


def _multi_head_requires(call: Call) -> Conditions:
    (batch, length, width), heads, past = call.x.shape, call["num_heads"], _past(call, 6)
    key, value = call.inputs[1:3]
    yield key.rank == value.rank == 3 and call[RESULTS] in (1, 3) and heads > 0
    yield bool(optional(call, 6)) == bool(optional(call, 7)) <= (call[RESULTS] == 3)
    yield call["scale"] >= 0 and call["mask_filter_value"] == _MASKED
    yield (width % heads == 0) & (value.shape[2] % heads == 0)
    keys = key.shape[1]
    if call[RESULTS] == 3:
        # The two caches are documented with one size of head.
        yield value.shape[2] == width
    if call["unidirectional"] or optional(call, 6):
        yield keys == length
    wanted = {1: (batch, keys, width), 2: (batch, keys, value.shape[2])}
    yield from shaped(call, {**wanted, 3: (2 * width + value.shape[2],), 4: (batch, past + keys)})
    yield from shaped(
        call, {6: _cache_shape(key, heads, past), 7: _cache_shape(value, heads, past)}
    )
    if mask := optional(call, 4):
        yield mask.dtype is I32
    if bias := optional(call, 5):
        yield from shaped(call, {5: (*bias.shape[:2], length, past + keys)})
        yield from ((a == 1) | (a == b) for a, b in zip(bias.shape, (batch, heads), strict=False))


def _multi_head(call: Call, *values: Any) -> list[BoundedValue]:
    step, operands, width = steps_of(call), list(values[:3]), call.x.shape[2]
    bias, padding, mask, *pasts = padded(values[3:], 5)
    if bias:
        parts = np.s_[:width], np.s_[width : 2 * width], np.s_[2 * width :]
        operands = [step("Add", x, sliced(bias, at)) for x, at in zip(operands, parts, strict=True)]
    sees_a_key: Any = np.True_
    if padding:
        kept = indices_within(padding, 0, 1).astype(bool)
        added = BoundedValue.exactly(call.x.dtype, np.where(kept, 0.0, _MASKED)[:, None, None])
        mask = step("Add", mask, added) if mask else added
        so_far = np.logical_or.accumulate(kept, 1)
        sees_a_key = so_far[:, -call.x.shape[1] if call["unidirectional"] else -1 :, None]
    attrs = {"kv_num_heads": call["num_heads"], "is_causal": call["unidirectional"]}
    result, *caches = _attend(call, operands, mask, pasts, **attrs)
    return [result.only_where(sees_a_key), *caches]


def _draw_grouped(draw: Draw, x: TensorType) -> Drawn | None:
    batch, length, width = x.shape
    if width % _HEAD_UNIT:
        return None
    heads = divisor_of(draw, width // _HEAD_UNIT)
    size, shared = width // heads, divisor_of(draw, heads)
    past = draw.dim() if 1 in (batch, length) and draw.chance(0.6) else 0
    attrs: Attrs = {"num_heads": heads, "kv_num_heads": shared, RESULTS: 3}
    attrs |= {"seqlens_k": (past + length - 1,) * batch, "total_sequence_length": past + length}
    attrs |= some_of(draw, {"scale": _SCALES, "softcap": (0.5, 2.0)}, 0.25)
    new = [x.with_shape((batch, length, shared * size)) for _ in range(2)]
    pasts = [x.with_shape(_cache_shape(each, shared, past)) if past else None for each in new]
    if size % _ROTATED_UNIT or draw.chance(0.4):
        return attrs, [x, *new, *pasts]
    attrs |= {"do_rotary": 1} | some_of(draw, {"rotary_interleaved": (0, 1)})
    table = (past + length + draw.between(0, 2), size // 2)
    return attrs, [x, *new, *pasts, x.with_shape(table), x.with_shape(table)]


def _grouped_requires(call: Call) -> Conditions:
    (batch, length, width), past = call.x.shape, _past(call, 3)
    heads, shared, total = call["num_heads"], call["kv_num_heads"], past + call.x.shape[1]
    yield all(call.inputs[:3]) and len(call.inputs) > 2 and call[RESULTS] == 3
    yield heads > 0 and heads % shared == 0 and call["scale"] >= 0 <= call["softcap"]
    yield bool(optional(call, 3)) == bool(optional(call, 4)) and call["local_window_size"] == -1
    yield bool(call["do_rotary"]) == bool(optional(call, 5)) == bool(optional(call, 6))
    yield width % (heads * (_ROTATED_UNIT if call["do_rotary"] else _HEAD_UNIT)) == 0
    # Every sequence fills the cache.
    yield (call["total_sequence_length"] == total) & (batch == len(call["seqlens_k"]))
    yield from (each == total - 1 for each in call["seqlens_k"])
    new, cache = (batch, length, width // heads * shared), (batch, shared, past, width // heads)
    yield from shaped(call, {1: new, 2: new, 3: cache, 4: cache})
    if optional(call, 3):
        yield (batch == 1) | (length == 1)
    if table := optional(call, 5):
        yield table.shape[0] >= total
        yield from shaped(call, dict.fromkeys((5, 6), (table.shape[0], width // heads // 2)))


def _grouped(call: Call, *values: Any) -> list[BoundedValue]:
    operands, (*pasts, cos, sin) = list(values[:3]), padded(values[3:], 4)
    if call["do_rotary"]:
        places = np.broadcast_to(_past(call, 3) + np.arange(call.x.shape[1]), call.x.shape[:2])
        tables, interleaved = (
            (cos, sin, BoundedValue.exactly(I64, places)),
            call["rotary_interleaved"],
        )
        operands[:2] = [
            steps_of(call)(
                "RotaryEmbedding", x, *tables, num_heads=call[n], interleaved=interleaved
            )
            for x, n in zip(operands, ("num_heads", "kv_num_heads"), strict=False)
        ]
    attrs = {"kv_num_heads": call["kv_num_heads"], "is_causal": 1, "softcap": call["softcap"]}
    return _attend(call, operands, None, pasts, **attrs)


_NEW = tuple(map(Operand, ("query", "key", "value")))
_PASTS = Operand("past_key"), Operand("past_value")

OPS = (
    microsoft(
        "MultiHeadAttention",
        ranks=range(3, 4),
        operands=(
            *_NEW,
            constant("bias"),
            Operand("key_padding_mask", within(0, 1), traps=True, dtypes=(I32,)),
            Operand("attention_bias"),
            *_PASTS,
        ),
        attrs={"num_heads": None, "scale": 0.0, "unidirectional": 0, RESULTS: 1}
        | {"mask_filter_value": _MASKED},
        draw=_draw_multi_head,
        requires=_multi_head_requires,
        infer=lambda call: _types(call, call["num_heads"], _past(call, 6), call.inputs[2].shape[2]),
        work=lambda call: 8 * call.inputs[1].shape[1],
        bounds=_multi_head,
        may_be_partly_undefined=True,
        traits=lambda call: present(
            {slot.name: tensor for slot, tensor in zip(call.op.operands[3:], call.inputs[3:])}  # noqa: B905
        ),
        weight=8,
    ),
    microsoft(
        "GroupQueryAttention",
        ranks=range(3, 4),
        operands=(
            *_NEW,
            *_PASTS,
            StaticOperand("seqlens_k", I32),
            StaticOperand("total_sequence_length", I32),
            constant("cos_cache", within(-1, 1)),
            constant("sin_cache", within(-1, 1)),
        ),
        attrs=dict.fromkeys(("num_heads", "kv_num_heads", "seqlens_k", "total_sequence_length"))
        | dict.fromkeys(("do_rotary", "rotary_interleaved"), 0)
        | {"scale": 0.0, "softcap": 0.0, "local_window_size": -1, RESULTS: 1},
        sizes={"seqlens_k": 0, "total_sequence_length": 1},
        draw=_draw_grouped,
        requires=_grouped_requires,
        infer=lambda call: _types(call, call["kv_num_heads"], _past(call, 3), call.x.shape[2]),
        work=lambda call: 8 * call.x.shape[1],
        bounds=_grouped,
        traits=lambda call: present({"past": optional(call, 3), "rotary": call["do_rotary"]}),
        weight=12,
    ),
)
