"""The fused layers of the domain com.microsoft that exported language models hold."""

from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import F16, F32, I32, U8
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.onnx_schema import MICROSOFT
from neuri.abstract.op import RESULTS, Attrs, Call, Conditions, Domain, Drawn, Op, Operand
from neuri.abstract.tensor import Array, Dim, Shape, TensorType
from neuri.ops._composing import (
    filled,
    float32_constant,
    indices_within,
    moved,
    padded,
    sliced,
    steps_of,
)
from neuri.ops._family import (
    constant,
    define,
    optional,
    present,
    ranks_from,
    same_shape,
    single,
    some_of,
    within,
)
from neuri.ops._moments import EPSILONS

_TINY_EPSILON, _QUICK_ALPHA = single(1e-12, 1.702)


def microsoft(onnx: str, **fields: Any) -> Op:
    """Define an operator of com.microsoft by the standard ones that it fuses."""
    fields.setdefault("weight", 3)
    return define(onnx, domain=MICROSOFT, dtypes=(F16, F32), is_composite=True, **fields)


def shaped(call: Call, wanted: dict[int, Shape]) -> Conditions:
    """Require the operands at these positions to have these shapes, unless they are omitted."""
    for position, shape in wanted.items():
        if tensor := optional(call, position):
            yield from same_shape(tensor.shape, shape)


def _row(x: TensorType) -> TensorType:
    return x.with_shape(x.shape[-1:])


def _gelu(onnx: str, approximate: str, bias_share: float) -> Op:
    def bounds(call: Call, x: BoundedValue, bias: BoundedValue | None = None) -> BoundedValue:
        step = steps_of(call)
        return step("GELU", step("Add", x, bias) if bias else x, approximate=approximate)

    return microsoft(
        onnx,
        ranks=ranks_from(1),
        operands=(Operand("x"), constant("bias")),
        draw=lambda draw, x: ({}, [x, _row(x) if draw.chance(bias_share) else None]),
        requires=lambda call: [
            bias_share < 1 or bool(optional(call, 1)),
            *shaped(call, {1: call.x.shape[-1:]}),
        ],
        bounds=bounds,
        weight=1,
    )


def _quick_gelu(call: Call, x: BoundedValue) -> BoundedValue:
    step = steps_of(call)
    return step("Mul", x, step("Sigmoid", step("Mul", x, float32_constant(x.dtype, call["alpha"]))))


def _skip_norm(onnx: str, standard: str, vectors: tuple[str, ...]) -> Op:
    """Define the normalisation of `x + skip + bias`. A second result is that sum."""

    def draw(draw: Draw, x: TensorType) -> Drawn:
        skip = draw.pick((x.shape, x.shape, x.shape, x.shape[-2:], (1, *x.shape[1:])))
        others = [_row(x) if draw.chance(0.5) else None for _ in vectors[1:]]
        attrs = some_of(draw, {"epsilon": EPSILONS}, 0.9) | some_of(draw, {RESULTS: (2,)}, 0.4)
        return attrs, [x, x.with_shape(skip if x.rank == 3 else x.shape), _row(x), *others]

    def requires(call: Call) -> Conditions:
        x, skip, _, *_ = call.inputs
        yield 2 <= skip.rank <= x.rank and call[RESULTS] <= 2 and bool(call.inputs[2])
        yield from same_shape(skip.shape[-2:], x.shape[-2:])
        yield skip.rank == 2 or (skip.shape[0] == 1) | (skip.shape[0] == x.shape[0])
        yield from shaped(call, dict.fromkeys(range(2, 5), x.shape[-1:]))

    def bounds(call: Call, x: BoundedValue, skip: BoundedValue, *given: Any) -> list[BoundedValue]:
        step, (*affine, bias) = steps_of(call), padded(given, len(vectors))
        total = step("Sum", *filter(None, (x, skip, bias)))
        result = step(standard, total, *filter(None, affine), epsilon=call["epsilon"])
        return [result, total][: call[RESULTS]]

    return microsoft(
        onnx,
        ranks=range(2, 4),
        operands=(Operand("x"), Operand("skip"), *map(constant, vectors)),
        attrs={"epsilon": _TINY_EPSILON, RESULTS: 1},
        skipped_results=2,
        draw=draw,
        requires=requires,
        infer=lambda call: [call.x] * call[RESULTS],
        bounds=bounds,
        traits=lambda call: present({"sum": call[RESULTS] > 1}),
    )


def _draw_embedding(draw: Draw, x: TensorType) -> Drawn:
    shape, has_segments = (draw.between(1, 3), draw.between(1, 5)), draw.chance(0.6)
    ids, mask = TensorType(I32, shape), TensorType(I32, shape)
    places = x.with_shape((shape[1] + draw.between(0, 2), x.shape[1]))
    segment_ids = TensorType(I32, shape) if has_segments else None
    segments = x.with_shape((2, x.shape[1])) if has_segments else None
    positions = TensorType(I32, draw.pick((shape, (1, shape[1])))) if draw.chance(0.4) else None
    attrs = some_of(draw, {"epsilon": EPSILONS}, 0.9) | {RESULTS: draw.pick((2, 2, 3))}
    return attrs, [ids, segment_ids, x, places, segments, _row(x), _row(x), mask, positions]


def _embedding_requires(call: Call) -> Conditions:
    ids, segment_ids, _, places, segments, *_ = call.inputs
    yield ids.rank == 2 and all(call.inputs[5:8]) and len(call.inputs) > 7
    yield bool(segment_ids) == bool(segments) and call[RESULTS] in (2, 3)
    yield call["mask_index_type"] == 1
    for table in filter(None, (places, segments)):
        yield from same_shape(table.shape[1:], call.x.shape[1:])
    yield places.shape[0] >= ids.shape[1]
    yield from shaped(call, {1: ids.shape, 5: call.x.shape[1:], 6: call.x.shape[1:], 7: ids.shape})
    if positions := optional(call, 8):
        yield from same_shape(positions.shape[1:], ids.shape[1:])
        yield (positions.shape[0] == 1) | (positions.shape[0] == ids.shape[0])


def _embedding_types(call: Call) -> list[TensorType]:
    ids = call.inputs[0]
    result = call.x.with_shape((*ids.shape, call.x.shape[1]))
    return [result, TensorType(I32, ids.shape[:1]), result][: call[RESULTS]]


def _embedding(call: Call, *values: Any) -> list[BoundedValue]:
    ids, segment_ids, words, places, segments, gamma, beta, mask, positions = padded(values, 9)
    positions = positions or BoundedValue.exactly(I32, np.arange(ids.ref.shape[1]))
    pairs = (words, ids), (places, positions), (segments, segment_ids)
    rows = [sliced(table, indices_within(at, 0, len(table.ref) - 1)) for table, at in pairs if at]
    step, kept = steps_of(call), indices_within(mask, 0, 1)
    total = step("Sum", *rows)
    result = step("LayerNormalization", total, gamma, beta, epsilon=call["epsilon"])
    # It is both the number of ones and the place of the first zero.
    lengths = BoundedValue.exactly(I32, kept.sum(1, np.int32))
    return [result, lengths.only_where((np.diff(kept) <= 0).all(1)), total][: call[RESULTS]]


def _rows_of(name: str, table: int) -> Operand:
    return Operand(
        name, lambda call: Domain(0, call.inputs[table].shape[0] - 1), traps=True, dtypes=(I32,)
    )


def _ones_first(mask: Array) -> Array:
    return np.sort(mask)[..., ::-1].copy()


def _blocks(call: Call) -> Dim:
    return (call["K"] + call["block_size"] - 1) // call["block_size"]


def _packed_shapes(call: Call) -> dict[int, Shape]:
    columns, blocks, bits = call["N"], _blocks(call), call["bits"]
    weights = (columns, blocks, call["block_size"] * bits // 8)
    return {1: weights, 2: (columns, blocks), 3: (columns, (blocks * bits + 7) // 8), 5: (columns,)}


def _draw_packed(draw: Draw, x: TensorType) -> Drawn:
    attrs: Attrs = {"K": x.shape[-1], "N": draw.dim(), "block_size": draw.pick((16, 32, 32, 128))}
    attrs |= {"bits": draw.pick((4, 4, 4, 8, 2))} | some_of(draw, {"accuracy_level": (0, 1)}, 0.3)
    weights, scales, zeros, bias = _packed_shapes(Call(OPS[-1], attrs, [x], draw.opset)).values()
    return attrs, [
        x,
        TensorType(U8, weights),
        x.with_shape(scales),
        TensorType(U8, zeros) if draw.chance(0.5) else None,
        None,
        x.with_shape(bias) if draw.chance(0.3) else None,
    ]


def _packed_requires(call: Call) -> Conditions:
    # A higher accuracy level rounds the other operand on purpose.
    yield call["bits"] in (2, 4, 8) and call["accuracy_level"] in (0, 1)
    yield call["block_size"] in (16, 32, 64, 128, 256) and not optional(call, 4)
    yield all(call.inputs[:3]) and len(call.inputs) > 2
    yield all(tensor.dtype is U8 for tensor in call.inputs[1:4:2] if tensor)
    yield call["K"] == call.x.shape[-1]
    yield from shaped(call, _packed_shapes(call))


def _packed_product(call: Call, x: BoundedValue, *given: Any) -> BoundedValue:
    step, (weights, scales, zeros, _, bias) = steps_of(call), padded(given, 5)

    def codes(packed: BoundedValue, count: int) -> BoundedValue:
        words = indices_within(packed, 0, 255).reshape(call["N"], -1, 1)
        found = words >> np.arange(0, 8, call["bits"], dtype=np.uint8) & 2 ** call["bits"] - 1
        return BoundedValue.exactly(U8, found.reshape(call["N"], -1)[:, :count])

    middle = filled(U8, scales.ref.shape, 2 ** (call["bits"] - 1))
    zeros = codes(zeros, _blocks(call)) if zeros else middle
    operands = codes(weights, call["K"]), scales, zeros
    matrix = step("DequantizeLinear", *operands, block_size=call["block_size"])
    product = step("MatMul", x, moved(np.transpose, matrix))
    return step("Add", product, bias) if bias else product


OPS = (
    _gelu("BiasGelu", "none", bias_share=1),
    _gelu("FastGelu", "tanh", bias_share=0.6),
    microsoft(
        "QuickGelu",
        attrs={"alpha": _QUICK_ALPHA},
        draw=lambda draw, x: (some_of(draw, {"alpha": (1.0, 0.5)}), [x]),
        bounds=_quick_gelu,
        weight=1,
    ),
    _skip_norm("SkipLayerNormalization", "LayerNormalization", ("gamma", "beta", "bias")),
    _skip_norm("SkipSimplifiedLayerNormalization", "RMSNormalization", ("gamma", "bias")),
    microsoft(
        "EmbedLayerNormalization",
        ranks=range(2, 3),
        primary_input=2,
        operands=(
            _rows_of("input_ids", 2),
            _rows_of("segment_ids", 4),
            *map(constant, ("words", "places", "segments", "gamma", "beta")),
            Operand("mask", lambda call: Domain(0, 1, fit=_ones_first), traps=True, dtypes=(I32,)),
            _rows_of("position_ids", 3),
        ),
        attrs={"epsilon": _TINY_EPSILON, "mask_index_type": 1, RESULTS: 1},
        draw=_draw_embedding,
        requires=_embedding_requires,
        infer=_embedding_types,
        bounds=_embedding,
        traits=lambda call: present({"sum": call[RESULTS] > 2, "positions": optional(call, 8)}),
    ),
    microsoft(
        "MatMulNBits",
        ranks=ranks_from(2),
        operands=(
            Operand("x"),
            Operand("weights", usually_constant=True, dtypes=(U8,)),
            constant("scales", within(1 / 128, 0.25)),
            Operand("zero_points", usually_constant=True, dtypes=(U8,)),
            Operand("g_idx", dtypes=(I32,)),
            constant("bias"),
        ),
        attrs={"K": None, "N": None, "block_size": None, "bits": 4, "accuracy_level": 0},
        sizes={"K": 1, "N": 1},
        draw=_draw_packed,
        requires=_packed_requires,
        infer=lambda call: call.x.with_shape((*call.x.shape[:-1], call["N"])),
        work=lambda call: call["K"],
        bounds=_packed_product,
        traits=lambda call: [f"{call['bits']} bits"],
    ),
)
