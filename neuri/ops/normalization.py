"""Normalisations that take their statistics from the tensor itself."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import F32, FLOATS
from neuri.abstract.intervals import BoundedValue, rounded
from neuri.abstract.op import RESULTS, Call, Conditions, Drawn, Lowering, Op, Operand, Rule
from neuri.abstract.tensor import TensorType
from neuri.ops._family import (
    constant,
    define,
    normal_axes,
    one_axis,
    partner_shape,
    present,
    ranks_from,
    reduced,
    same_shape,
    single,
    some_axis,
    some_of,
    stretches_to,
    valid_axes,
)
from neuri.ops._interval_rules import coarse, growth, hull
from neuri.ops._lowering import channels_last, output_shape
from neuri.ops._moments import EPSILONS, Standardised, affine, reshaped, standardised
from neuri.ops._nondifferentiable import AT_ZERO
from neuri.ops.unary import LIBRARY_ULPS

_AFFINE = (Operand("x"), constant("scale"), constant("bias"))
_STASHED = {"epsilon": EPSILONS[0], "stash_type": 1}


def _normalization(onnx: str, bounds: Rule, least_rank: int = 1, **fields: Any) -> Op:
    return define(onnx, dtypes=FLOATS, ranks=ranks_from(least_rank), bounds=bounds, **fields)


def _grad_scale(statistics: Callable[[Call, BoundedValue], Standardised]) -> Rule:
    def grad_scale(
        call: Call, x: BoundedValue, scale: BoundedValue | None = None, *bias: BoundedValue
    ) -> float:
        found, factor = statistics(call, x), np.max(scale.magnitude()) if scale else 1.0
        return float(np.max([1.0, np.max(found.inverse.hi * (1 + found.reach)) * max(factor, 1.0)]))

    return grad_scale


def _draw_stashed(draw: Draw) -> dict[str, Any]:
    return some_of(draw, {"epsilon": EPSILONS}) | some_of(draw, {"stash_type": (1,)}, 0.15)


def _trailing(call: Call) -> tuple[int, ...]:
    return tuple(range(call.axis, call.x.rank))


def _draw_layer(draw: Draw, x: TensorType, centred: bool = True) -> Drawn:
    attrs = _draw_stashed(draw) | some_axis(draw, x, 0.5)
    shape = x.shape[attrs.get("axis", -1) :]
    others = [
        x.with_shape(shape if draw.chance(0.8) else partner_shape(draw, shape, enlarge=False))
        for _ in range(1 + (centred and draw.chance(0.7)))
    ]
    return attrs | some_of(draw, {RESULTS: (2, 3)}, 0.2 * centred), [x, *others]


def _layer_requires(call: Call) -> Conditions:
    yield from one_axis(call)
    yield call["stash_type"] == 1
    for other in call.inputs[1:]:
        yield from stretches_to(other.shape, call.x.shape)


def _layer_types(call: Call) -> Any:
    statistic = TensorType(F32, reduced(call.x.shape, _trailing(call), keep=1))
    return [call.x, statistic, statistic][: call[RESULTS]] if call[RESULTS] > 1 else call.x


def _layer_statistics(call: Call, x: BoundedValue) -> Standardised:
    return standardised(x, _trailing(call), call["epsilon"], call.op.onnx == "LayerNormalization")


def _layer(
    call: Call, x: BoundedValue, scale: BoundedValue, bias: BoundedValue | None = None
) -> list[BoundedValue]:
    found = _layer_statistics(call, x)
    statistics = [rounded(F32, v.ref, v.lo, v.hi, 1) for v in (found.mean, found.inverse)]
    return [affine(found, scale, bias), *statistics][: call[RESULTS]]


def _root_mean_square(call: Call, x: BoundedValue, scale: BoundedValue) -> BoundedValue:
    return affine(_layer_statistics(call, x), scale)


def _plain_affine(call: Call) -> Conditions:
    """Require one result, and a scale and a bias in the shape of the normalised axes."""
    yield len(call.outputs) == 1
    shape = call.x.shape[call["axis"] :]
    for other in call.inputs[1:]:
        yield from same_shape(other.shape, shape)


def _torch_layer(call: Call, x: str, *others: str) -> str:
    name = "layer_norm" if call.op.onnx == "LayerNormalization" else "rms_norm"
    shape = list(call.x.shape[call["axis"] :])
    return f"F.{name}({x}, {shape}, {', '.join(others)}, eps={call['epsilon']})"


def _by_layer(onnx: str, bounds: Rule, **fields: Any) -> Op:
    torch, scale = Lowering(_torch_layer, _plain_affine), _grad_scale(_layer_statistics)
    return _normalization(
        onnx, bounds, requires=_layer_requires, grad_scale=scale, torch=torch, **fields
    )


def _tf_standardised(x: str, axes: Any, epsilon: float, scale: Any = None, bias: Any = None) -> str:
    moments = f"*tf.nn.moments({x}, {list(axes)}, keepdims=True)"
    return f"tf.nn.batch_normalization({x}, {moments}, {bias}, {scale}, {epsilon})"


def _groups(call: Call) -> Any:
    return call.attrs.get("num_groups", call.x.shape[1])


def _draw_grouped(draw: Draw, x: TensorType) -> Drawn:
    channels = x.shape[1]
    groups = draw.pick([count for count in (1, 2, 3, 4, channels) if channels % count == 0])
    return _draw_stashed(draw) | {"num_groups": groups}, _with_vectors(x)


def _with_vectors(x: TensorType) -> list[TensorType]:
    return [x, x.with_shape(x.shape[1:2]), x.with_shape(x.shape[1:2])]


def _grouped_requires(call: Call) -> Conditions:
    yield call.attrs.get("stash_type", 1) == 1
    yield call.x.shape[1] % _groups(call) == 0
    for vector in call.inputs[1:]:
        yield from same_shape(vector.shape, (call.x.shape[1],))


def _split(call: Call) -> tuple[int, ...]:
    return _groups(call), call.x.shape[1] // _groups(call), -1


def _group_statistics(call: Call, x: BoundedValue) -> Standardised:
    return standardised(reshaped(x, (len(x.ref), *_split(call))), (2, 3), call["epsilon"])


def _grouped(call: Call, x: BoundedValue, scale: BoundedValue, bias: BoundedValue) -> BoundedValue:
    scale, bias = reshaped(scale, _split(call)), reshaped(bias, _split(call))
    return reshaped(affine(_group_statistics(call, x), scale, bias), x.ref.shape)


def _tf_grouped(call: Call, x: str, scale: str, bias: str) -> str:
    split = list(_split(call))
    x, scale, bias = (
        f"tf.reshape({name}, {shape})"
        for name, shape in ((x, [call.x.shape[0], *split]), (scale, split), (bias, split))
    )
    standard = _tf_standardised(x, (2, 3), call["epsilon"], scale, bias)
    return f"tf.reshape({standard}, {output_shape(call)})"


def _by_groups(onnx: str, **fields: Any) -> Op:
    return _normalization(
        onnx,
        _grouped,
        least_rank=3,
        operands=_AFFINE,
        requires=_grouped_requires,
        grad_scale=_grad_scale(_group_statistics),
        tf=_tf_grouped,
        **fields,
    )


def _several_each(call: Call) -> Conditions:
    """Require groups of several elements: PyTorch refuses to normalise one."""
    return [call.x.size > call.x.shape[0] * _groups(call)]


def _draw_mean_variance(draw: Draw, x: TensorType) -> Drawn:
    attrs = {"axes": draw.axes(x.rank, draw.between(1, x.rank))} if draw.chance(0.8) else {}
    return attrs | some_of(draw, {"epsilon": single(1e-9)}, 0.3 * (draw.opset >= 29)), [x]


def _mean_variance_requires(call: Call) -> Conditions:
    yield bool(call["axes"]) and valid_axes(call["axes"], call.x.rank)
    # The earlier function bodies fail ONNX's own checker otherwise.
    yield call.opset >= 29 or ("axes" in call.attrs and call.x.dtype is F32)


def _mean_variance(call: Call, x: BoundedValue) -> BoundedValue:
    """Accept epsilon added to the standard deviation (ONNX) or the variance (ONNX Runtime)."""
    axes = normal_axes(call["axes"], call.x.rank)
    one = standardised(x, axes, 0.0, outside=call["epsilon"]).result
    other = standardised(x, axes, call["epsilon"]).result
    return BoundedValue(x.dtype, one.ref, *hull([one.lo, one.hi, other.lo, other.hi]))


def _norm(call: Call, x: Any) -> Any:
    return np.linalg.norm(x, call["p"], call["axis"], keepdims=True)


def _lp(call: Call, x: BoundedValue) -> BoundedValue:
    size, norm, count = x.magnitude(), _norm(call, x.ref), x.ref.shape[call["axis"]]
    ref = np.where(norm == 0, 0.0, x.ref / norm)
    least = _norm(call, x.least_magnitude()) - (count * x.dtype.tiny) ** 0.5
    most = _norm(call, size)
    lo, hi = hull([end / divisor for end in (x.lo, x.hi) for divisor in (least, most)])
    value = rounded(x.dtype, ref, lo, hi, growth(count, x.dtype) / x.dtype.eps + LIBRARY_ULPS)
    known = (least > 0) & (most ** call["p"] < x.dtype.highest / 2)
    return value.only_where(known)


def _local_divisor(call: Call, x: Any) -> Any:
    size, channels = call["size"], np.arange(x.shape[1])
    offsets = channels - channels[:, None]
    window = (offsets >= -((size - 1) // 2)) & (offsets <= size // 2)
    squares = np.einsum("oc,nc...->no...", window.astype(float), x * x)
    return (call["bias"] + call["alpha"] / size * squares) ** call["beta"]


def _local_response(call: Call, x: BoundedValue) -> BoundedValue:
    dtype, size = x.dtype, x.magnitude()
    divisors = [_local_divisor(call, end) for end in (x.least_magnitude(), size)]
    lo, hi = hull([end / divisor for end in (x.lo, x.hi) for divisor in divisors])
    # A running sum over the channels keeps the rounding of those that have left its window.
    total = (size * size).sum(1, keepdims=True)
    steps = 2 * x.ref.shape[1] * (1 + total * call["alpha"] / (call["size"] * call["bias"]))
    ulps = (2 * LIBRARY_ULPS + steps) * coarse(dtype)
    value = rounded(dtype, x.ref / _local_divisor(call, x.ref), lo, hi, ulps)
    return value.only_where(total < dtype.highest / 2)


def _draw_local(draw: Draw, x: TensorType) -> Drawn:
    choices = {"alpha": single(1e-2, 0.5), "beta": (0.5, 1.0), "bias": (0.5, 2.0)}
    return some_of(draw, choices) | {"size": draw.pick((1, 2, 3, 3, 5, 5))}, [x]


def _tf_local(call: Call, x: str) -> str:
    rest = f"{call['size'] // 2}, {call['bias']}, {call['alpha'] / call['size']}, {call['beta']}"
    return channels_last(call, x, lambda t: f"tf.nn.local_response_normalization({t}, {rest})")


OPS = (
    _by_layer(
        "LayerNormalization",
        _layer,
        since=17,
        operands=_AFFINE,
        attrs=_STASHED | {"axis": -1, RESULTS: 1},
        draw=_draw_layer,
        infer=_layer_types,
        traits=lambda call: present(
            {"statistics": call[RESULTS] > 1, "bias": len(call.inputs) > 2}
        ),
        weight=3,
        tf=Lowering(
            lambda call, x, *others: _tf_standardised(x, _trailing(call), call["epsilon"], *others),
            _plain_affine,
        ),
    ),
    _by_layer(
        "RMSNormalization",
        _root_mean_square,
        since=23,
        operands=_AFFINE[:2],
        attrs=_STASHED | {"axis": -1},
        draw=lambda draw, x: _draw_layer(draw, x, centred=False),
        tf=lambda call, x, scale: (
            f"{x} * tf.math.rsqrt(tf.reduce_mean(tf.square({x}), {list(_trailing(call))}, True)"
            f" + {call['epsilon']}) * {scale}"
        ),
    ),
    _by_groups(
        "InstanceNormalization",
        attrs={"epsilon": EPSILONS[0]},
        draw=lambda draw, x: (some_of(draw, {"epsilon": EPSILONS}), _with_vectors(x)),
        torch=Lowering("F.instance_norm({0}, weight={1}, bias={2}, eps={epsilon})", _several_each),
    ),
    _by_groups(
        "GroupNormalization",
        since=21,
        attrs=_STASHED | {"num_groups": None},
        sizes={"num_groups": 1},
        draw=_draw_grouped,
        torch=Lowering("F.group_norm({0}, {num_groups}, {1}, {2}, {epsilon})", _several_each),
    ),
    _normalization(
        "MeanVarianceNormalization",
        _mean_variance,
        since=9,
        attrs={"axes": (0, 2, 3), "epsilon": single(1e-9)[0]},
        draw=_draw_mean_variance,
        requires=_mean_variance_requires,
        grad_scale=_grad_scale(
            lambda call, x: standardised(x, normal_axes(call["axes"], call.x.rank), 0)
        ),
        weight=1,
        torch="({0} - {0}.mean({axes}, True)) / {0}.std({axes}, correction=0, keepdim=True)",
        tf=lambda call, x: _tf_standardised(x, call["axes"], call["epsilon"]),
    ),
    _normalization(
        "LpNormalization",
        _lp,
        attrs={"axis": -1, "p": 2},
        draw=lambda draw, x: (some_of(draw, {"axis": (draw.axis(x.rank),), "p": (1, 2)}), [x]),
        requires=lambda call: [*one_axis(call), call["p"] in (1, 2)],
        nondifferentiable=AT_ZERO,
        grad_scale=lambda call, x: 1 + 1 / _norm(call, x.ref).min(),
        weight=1,
        torch="F.normalize({0}, {p}, {axis}, eps=0)",
        tf="{0} / tf.norm({0}, {p}, {axis}, keepdims=True)",
    ),
    _normalization(
        "LRN",
        _local_response,
        least_rank=3,
        attrs={"alpha": single(1e-4)[0], "beta": 0.75, "bias": 1.0, "size": None},
        draw=_draw_local,
        requires=lambda call: [call["size"] > 0, call["bias"] > 0, call["alpha"] >= 0],
        work=lambda call: call.x.shape[1],
        traits=lambda call: ["even size"] if call["size"] % 2 == 0 else [],
        # PyTorch puts an even window's extra channel on the other side.
        torch=Lowering(
            "F.local_response_norm({0}, {size}, {alpha}, {beta}, {bias})",
            lambda call: [call["size"] % 2 == 1, call.x.dtype.eps < 1e-6 or call.x.rank == 3],
        ),
        tf=Lowering(
            _tf_local, lambda call: [call["size"] % 2 == 1, call.x.rank == 4, call.x.dtype is F32]
        ),
    ),
)
