"""Matrix products."""

from functools import partial
from typing import Any

import numpy as np

from neuri.abstract.algebra import sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import WIDE_NUMBERS
from neuri.abstract.op import Call, Conditions, Drawn, Operand
from neuri.abstract.tensor import MAX_RANK, Dim, Shape, TensorType
from neuri.ops._family import (
    always,
    broadcast,
    broadcastable,
    define,
    on_axes,
    partner_shape,
    some_of,
    stretches_to,
)
from neuri.ops._interval_rules import summing


def _draw_matmul(draw: Draw, x: TensorType) -> Drawn:
    on_left = draw.chance(0.7)
    inner = x.shape[-1 if on_left or x.rank == 1 else -2]
    rank = draw.rank(1, min(max(x.rank, 2) + 1, MAX_RANK))
    shape: Shape = (inner,)
    if rank > 1:
        batch = ((draw.between(1, 3),) * 3 + x.shape[:-2])[::-1][: rank - 2][::-1]
        batch = tuple([1 if draw.chance(0.25) else dim for dim in batch])
        shape = (*batch, inner, draw.dim()) if on_left else (*batch, draw.dim(), inner)
    return {}, [x, x.with_shape(shape)] if on_left else [x.with_shape(shape), x]


def _matmul_requires(call: Call) -> Conditions:
    a, b = call.inputs
    yield a.rank > 0 and b.rank > 0
    yield a.shape[-1] == b.shape[-2 if b.rank > 1 else 0]
    yield from broadcastable(a.shape[:-2], b.shape[:-2])


def _matmul_type(call: Call) -> TensorType:
    a, b = call.inputs
    columns = b.shape[-1:] if b.rank > 1 else ()
    return a.with_shape(broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns)


def _matmul_terms(call: Call) -> Dim:
    return call.x.shape[-1]


def _flipped(shape: Shape, transposed: int) -> Shape:
    return shape[::-1] if transposed else shape


def _gemm_shapes(call: Call) -> tuple[Shape, Shape]:
    a, b = call.inputs[:2]
    return _flipped(a.shape, call["transA"]), _flipped(b.shape, call["transB"])


def _draw_gemm(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"transA": (0, 1), "transB": (0, 1)})
    if x.dtype.is_float:
        factors = (1.0, 0.5, 2.0, -1.0, 0.375)
        attrs |= some_of(draw, {"alpha": factors, "beta": (*factors, 0.0)}, 0.4)
    flip_a, flip_b = attrs.get("transA", 0), attrs.get("transB", 0)
    if draw.chance(0.75):
        (rows, inner), columns = _flipped(x.shape, flip_a), draw.dim()
        operands = [x, x.with_shape(_flipped((inner, columns), flip_b))]
    else:
        rows, (inner, columns) = draw.dim(), _flipped(x.shape, flip_b)
        operands = [x.with_shape(_flipped((rows, inner), flip_a)), x]
    if draw.chance(0.7):
        operands.append(x.with_shape(partner_shape(draw, (rows, columns), enlarge=False)))
    return attrs, operands


def _gemm_requires(call: Call) -> Conditions:
    a, b = _gemm_shapes(call)
    yield len(a) == len(b) == 2
    yield a[1] == b[0]
    # ONNX does not say how a scaled integer product rounds.
    yield call.x.dtype.is_float or call["alpha"] == call["beta"] == 1
    if len(call.inputs) > 2:
        yield from stretches_to(call.inputs[2].shape, (a[0], b[1]))


def _gemm(call: Call, a: Any, b: Any, c: Any = None, scale: Any = float) -> Any:
    product = (a.T if call["transA"] else a) @ (b.T if call["transB"] else b)
    if a.dtype.kind != "f":
        return product if c is None else product + c
    product = product * scale(call["alpha"])
    return product if c is None else product + c * scale(call["beta"])


# The unscaled product is formed first, so a small factor does not shrink its bound.
_absolute_gemm = partial(_gemm, scale=lambda factor: max(abs(factor), 1))


def _gemm_terms(call: Call) -> Dim:
    return _gemm_shapes(call)[0][1] + 3


def _tf_matmul(call: Call, a: str, b: str) -> str:
    left, right = (tensor.rank for tensor in call.inputs)
    if min(left, right) > 1:
        return f"tf.matmul({a}, {b})"
    if left == right:
        return f"tf.tensordot({a}, {b}, 1)"
    return f"tf.linalg.matvec({a}, {b})" if right == 1 else f"tf.linalg.matvec({b}, {a}, True)"


def _scaled(factor: float, text: str) -> str:
    return text if factor == 1 else f"{factor} * {text}"


def _torch_gemm(call: Call, a: str, b: str, c: str | None = None) -> str:
    a, b = f"{a}.T" if call["transA"] else a, f"{b}.T" if call["transB"] else b
    if c is None:
        return _scaled(call["alpha"], f"torch.mm({a}, {b})")
    factors = [f", {name}={call[name]}" for name in ("alpha", "beta") if call[name] != 1]
    return f"torch.addmm({c}, {a}, {b}{''.join(factors)})"


def _tf_gemm(call: Call, a: str, b: str, c: str | None = None) -> str:
    flags = [f", transpose_{side.lower()}=True" for side in "AB" if call[f"trans{side}"]]
    product = _scaled(call["alpha"], f"tf.matmul({a}, {b}{''.join(flags)})")
    return f"{product} + {_scaled(call['beta'], c)}" if c else product


MAT_MUL = on_axes(
    "MatMul",
    lambda call, a, b: np.matmul(a, b),
    summing(_matmul_terms),
    WIDE_NUMBERS,
    operands=(Operand("a"), Operand("b")),
    draw=_draw_matmul,
    requires=_matmul_requires,
    infer=_matmul_type,
    work=_matmul_terms,
    algebra=sum_of(_matmul_terms, multiplies=True),
    any_shapes=True,
    empty=always,
    traits=lambda call: ["1-D right operand"] if call.inputs[1].rank == 1 else [],
    weight=8,
    torch="torch.matmul({0}, {1})",
    tf=_tf_matmul,
)

OPS = (
    MAT_MUL,
    define(
        "Gemm",
        dtypes=WIDE_NUMBERS,
        ranks=range(2, 3),
        operands=(Operand("a"), Operand("b"), Operand("c")),
        attrs={"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0},
        draw=_draw_gemm,
        requires=_gemm_requires,
        infer=lambda call: call.x.with_shape((_gemm_shapes(call)[0][0], _gemm_shapes(call)[1][1])),
        work=_gemm_terms,
        any_shapes=True,
        empty=always,
        reference=_gemm,
        bounds=summing(_gemm_terms, absolute=_absolute_gemm),
        algebra=sum_of(_gemm_terms, multiplies=True, absolute=_absolute_gemm),
        weight=12,
        torch=_torch_gemm,
        tf=_tf_gemm,
    ),
)
