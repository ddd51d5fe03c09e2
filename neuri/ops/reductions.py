"""Reductions over axes, ArgMax and CumSum."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BOOL, FLOATS, I8, I64, INTEGERS, NUMBERS, U8, WIDE_NUMBERS, DType
from neuri.abstract.intervals import Value, rounded, widened
from neuri.abstract.op import Call, Conditions, Drawn, Op, Operand, Param, Rule, Spelling
from neuri.abstract.tensor import Shape, TensorType
from neuri.ops import _kinks
from neuri.ops._family import define, normal_axes, ranks_from, some_of, valid_axes
from neuri.ops._rules import by_kind, extremes, growth, integer_magnitude, ordered, summing
from neuri.ops.unary import LIBRARY_ULPS

_FLAG = (0, 1)


def _axes(call: Call) -> tuple[int, ...]:
    if call["axes"]:
        return normal_axes(call["axes"], call.x.rank)
    return () if call["noop_with_empty_axes"] else tuple(range(call.x.rank))


def _count(call: Call) -> int:
    return prod([call.x.shape[axis] for axis in _axes(call)])


def _reduced(shape: Shape, axes: tuple[int, ...], keep: int) -> Shape:
    if keep:
        return tuple([1 if axis in axes else dim for axis, dim in enumerate(shape)])
    return tuple([dim for axis, dim in enumerate(shape) if axis not in axes])


def _over(function: np.ufunc, call: Call, x: Any) -> Any:
    return function.reduce(x, _axes(call), x.dtype, keepdims=bool(call["keepdims"]))


def _reduction(
    onnx: str,
    reference: Callable[[Call, Any], Any],
    bounds: Rule,
    dtypes: tuple[DType, ...] = WIDE_NUMBERS,
    *,
    axes_since: int = 18,
    plain: bool = True,
    **fields: Any,
) -> Op:
    """`plain` says that reducing over no axis is the identity.

    For the others, such as ReduceL1, ONNX releases disagree on whether it still takes |x|.
    """

    def draw_axes(draw: Draw, x: TensorType) -> Drawn:
        attrs = some_of(draw, {"keepdims": (0, 0, 1)})
        if x.rank and draw.chance(0.88):
            count = 1 if draw.chance(0.6) else draw.between(1, x.rank)
            attrs["axes"] = draw.axes(x.rank, count)
        elif plain and draw.opset >= axes_since and draw.chance(0.3):
            attrs["noop_with_empty_axes"] = 1
        return attrs, [x]

    return define(
        onnx,
        dtypes=dtypes,
        operands=(Operand("x"), Param("axes", since=axes_since)),
        attrs={"axes": None, "keepdims": 1, "noop_with_empty_axes": 0},
        draw=draw_axes,
        requires=lambda call: [valid_axes(call["axes"] or (), call.x.rank)],
        infer=lambda call: call.x.with_shape(_reduced(call.x.shape, _axes(call), call["keepdims"])),
        reference=reference,
        bounds=bounds,
        **fields,
    )


def _sum(call: Call, x: Any) -> Any:
    return _over(np.add, call, x)


def _mean(call: Call, x: Any) -> Any:
    total, count = _sum(call, x), _count(call)
    return total / count if x.dtype.kind == "f" else (total - np.fmod(total, count)) // count


def _integer_mean(call: Call, x: Value) -> Value:
    """ONNX does not say which way a mean of integers rounds."""
    total, count = _sum(call, x.ref), _count(call)
    value = Value(x.dtype, _mean(call, x.ref), total // count, -(-total // count))
    return value.only_where(_sum(call, integer_magnitude(x)) < x.dtype.highest)


def _product(call: Call, x: Value) -> Value:
    ref, count = call.apply(x.ref), _count(call)
    sizes = np.abs(x.ref) + x.radius() if x.dtype.is_float else integer_magnitude(x)
    # Some order multiplies all the large factors first, or scales up what has underflowed.
    peak = call.apply(np.maximum(sizes, 1.0))
    if not x.dtype.is_float:
        return Value.exactly(x.dtype, ref).only_where(peak < x.dtype.highest)
    top = call.apply(sizes)
    error = np.abs(top - np.abs(ref)) + top * growth(count, x.dtype) + peak * (count * x.dtype.tiny)
    return widened(x.dtype, ref, ref, ref, error, peak)


def _sum_square(call: Call, x: Any) -> Any:
    return _sum(call, x * x)


def _l2_norm(call: Call, x: Value) -> Value:
    squares = Call(_SUM_SQUARE, call.attrs, call.inputs, call.opset).evaluate([x])[0]
    lo, hi = np.sqrt(np.maximum(squares.lo, 0.0)), np.sqrt(squares.hi)
    return rounded(x.dtype, call.apply(x.ref), lo, hi, ulps=2)


def _log_sum_exp(call: Call, x: Any) -> Any:
    top = x.max(_axes(call), keepdims=True)
    logarithm = np.log(_sum(call, np.exp(x - top)))
    return logarithm + top.reshape(logarithm.shape)


def _log_sum_exp_bounds(call: Call, x: Value) -> Value:
    count, dtype = _count(call), x.dtype
    largest = _over(np.maximum, call, x.magnitude())
    slack = growth(count, dtype) + (2 * LIBRARY_ULPS + largest) * dtype.eps
    value = rounded(dtype, *extremes(call, x), LIBRARY_ULPS, slack)
    # ONNX's own formula does not subtract the maximum first, so it overflows and underflows.
    normal = np.log(np.finfo(dtype.numpy).tiny)
    return value.only_where(
        (value.hi < np.log(dtype.highest)) & (value.lo > normal + np.log(count))
    )


def _oriented(call: Call, x: Any, largest: bool) -> Any:
    """Turn the search into one for the first largest element."""
    if not largest:
        x = -x if x.dtype.kind == "f" else ~x
    return np.flip(x, call["axis"]) if call["select_last_index"] else x


def _arg_extreme(onnx: str, largest: bool, **fields: Any) -> Op:
    def position(call: Call, found: Any) -> Any:
        found = call.x.shape[call["axis"]] - 1 - found if call["select_last_index"] else found
        return found.reshape(call.outputs[0].shape)

    def reference(call: Call, x: Any) -> Any:
        return position(call, _oriented(call, x, largest).argmax(call["axis"], keepdims=True))

    def bounds(call: Call, x: Value) -> Value:
        """Any element that rounding could make the winner is a right answer."""
        ref, axis = call.apply(x.ref), call["axis"]
        if x.exact:
            return Value.exactly(I64, ref)
        ends = (x.lo, x.hi) if largest else (x.hi, x.lo)
        lo, hi = (_oriented(call, end, largest) for end in ends)
        bar = lo.max(axis, keepdims=True)
        first = (hi >= bar).argmax(axis, keepdims=True)
        above = np.flip(hi > bar, axis)
        last_above = (lo.shape[axis] - 1 - above.argmax(axis, keepdims=True)) * above.any(
            axis, keepdims=True
        )
        last = np.maximum(last_above, lo.argmax(axis, keepdims=True))
        one, other = position(call, first), position(call, last)
        value = Value(I64, ref, np.minimum(one, other), np.maximum(one, other))
        return value.only_where(x.determined().all(axis).reshape(ref.shape))

    def first_wins(call: Call) -> Conditions:
        return [not call["select_last_index"]]

    def tf_text(call: Call, x: str) -> str:
        text = f"tf.{onnx.lower()}({x}, {call['axis']})"
        return f"tf.expand_dims({text}, {call['axis']})" if _keep(call) else text

    def draw_axis(draw: Draw, x: TensorType) -> Drawn:
        attrs = some_of(draw, {"axis": (draw.axis(x.rank),), "keepdims": _FLAG}, 0.85)
        return attrs | some_of(draw, {"select_last_index": _FLAG}), [x]

    return define(
        onnx,
        dtypes=NUMBERS,
        ranks=ranks_from(1),
        attrs={"axis": 0, "keepdims": 1, "select_last_index": 0},
        draw=draw_axis,
        requires=lambda call: [valid_axes([call["axis"]], call.x.rank)],
        infer=lambda call: TensorType(
            I64, _reduced(call.x.shape, (call["axis"] % call.x.rank,), call["keepdims"])
        ),
        reference=reference,
        bounds=bounds,
        traits=lambda call: ["select_last_index"] * call["select_last_index"],
        torch=Spelling(
            lambda call, x: f"{x}.{onnx.lower()}({call['axis']}, {_keep(call)})", first_wins
        ),
        tf=Spelling(tf_text, first_wins),
        **fields,
    )


def _cumulative_sum(call: Call, x: Any) -> Any:
    x = x.swapaxes(call["axis"], 0)
    x = x[::-1] if call["reverse"] else x
    if call["exclusive"]:
        x = np.concatenate([np.zeros_like(x[:1]), x[:-1]])
    sums = x.cumsum(0, x.dtype)
    return (sums[::-1] if call["reverse"] else sums).swapaxes(0, call["axis"])


def _cumulative_magnitude(call: Call, x: Any) -> Any:
    # An exclusive sum may be computed as the inclusive one less the element.
    return _cumulative_sum(call, x) + x * call["exclusive"]


def _torch(text: str | Callable[[Call], str], **fields: Any) -> Spelling:
    """`text` has the fields {x}, {axes}, {keep} and {dtype}, the last only for integers."""

    def spell(call: Call, x: str) -> str:
        # PyTorch widens the sum or product of integers unless it is told not to.
        dtype = f", dtype=torch.{call.x.dtype}" * call.x.dtype.is_integer
        template = text(call) if callable(text) else text
        return template.format(x=x, axes=list(_axes(call)), keep=_keep(call), dtype=dtype)

    # To PyTorch, no axes means all of them.
    return Spelling(spell, lambda call: [bool(_axes(call)) or not call.x.rank], **fields)


def _keep(call: Call) -> bool:
    return bool(call["keepdims"])


def _torch_product(call: Call) -> str:
    steps = [f".prod({axis}, {{keep}}{{dtype}})" for axis in sorted(_axes(call), reverse=True)]
    return "{x}" + ("".join(steps) or ".prod(0{dtype})")


def _tf(function: str, operand: str = "{}", for_bool: str = "") -> Callable[[Call, str], str]:
    return lambda call, x: (
        f"tf.{for_bool if call.x.dtype is BOOL else function}"
        f"({operand.format(x)}, {list(_axes(call))}, {_keep(call)})"
    )


def _extremum(onnx: str, function: np.ufunc, name: str, for_bool: str) -> Op:
    return _reduction(
        onnx,
        lambda call, x: _over(function, call, x),
        ordered,
        (*WIDE_NUMBERS, I8, U8, BOOL),
        kinks=_kinks.ties,
        torch=_torch(f"{{x}}.a{name}({{axes}}, {{keep}})"),
        tf=_tf(f"reduce_{name}", for_bool=for_bool),
    )


def _torch_cumulative_sum(call: Call, x: str) -> str:
    axis, dtype = call["axis"], f", dtype=torch.{call.x.dtype}" * call.x.dtype.is_integer
    flip = f".flip({axis})" * call["reverse"]
    return f"{x}{flip}.cumsum({axis}{dtype}){flip}" + f" - {x}" * call["exclusive"]


_SUM_SQUARE = _reduction(
    "ReduceSumSquare",
    _sum_square,
    summing(_count),
    plain=False,
    torch=_torch("{x}.square().sum({axes}, {keep}{dtype})"),
    tf=_tf("reduce_sum", "tf.square({})"),
)

OPS = (
    _reduction(
        "ReduceSum",
        _sum,
        summing(_count),
        axes_since=13,
        weight=3,
        torch=_torch("{x}.sum({axes}, {keep}{dtype})"),
        tf=_tf("reduce_sum"),
    ),
    _reduction(
        "ReduceMean",
        _mean,
        by_kind(summing(_count, mean=True), _integer_mean),
        weight=3,
        torch=_torch("{x}.mean({axes}, {keep})", lacks=INTEGERS),
        tf=_tf("reduce_mean"),
    ),
    _extremum("ReduceMax", np.maximum, "max", "reduce_any"),
    _extremum("ReduceMin", np.minimum, "min", "reduce_all"),
    _reduction(
        "ReduceProd",
        lambda call, x: _over(np.multiply, call, x),
        _product,
        torch=_torch(_torch_product),
        tf=_tf("reduce_prod"),
    ),
    _reduction(
        "ReduceL1",
        lambda call, x: _sum(call, np.abs(x)),
        summing(_count),
        plain=False,
        kinks=_kinks.at([0.0]),
        torch=_torch("{x}.abs().sum({axes}, {keep}{dtype})"),
        tf=_tf("reduce_sum", "tf.abs({})"),
    ),
    _reduction(
        "ReduceL2",
        lambda call, x: np.sqrt(_sum_square(call, x)),
        _l2_norm,
        FLOATS,
        plain=False,
        kinks=_kinks.at([0.0]),
        torch=_torch("torch.linalg.vector_norm({x}, 2, {axes}, {keep})"),
        tf=_tf("math.reduce_euclidean_norm"),
    ),
    _SUM_SQUARE,
    _reduction(
        "ReduceLogSumExp",
        _log_sum_exp,
        _log_sum_exp_bounds,
        FLOATS,
        plain=False,
        torch=_torch(lambda call: f"{{x}}.logsumexp({list(_axes(call)) or 0}, {{keep}})"),
        tf=_tf("reduce_logsumexp"),
    ),
    _arg_extreme("ArgMax", largest=True),
    _arg_extreme("ArgMin", largest=False),
    define(
        "CumSum",
        since=11,
        dtypes=WIDE_NUMBERS,
        ranks=ranks_from(1),
        operands=(Operand("x"), Param("axis")),
        attrs={"axis": None, "exclusive": 0, "reverse": 0},
        draw=lambda draw, x: (
            {"axis": draw.axis(x.rank)} | some_of(draw, {"exclusive": _FLAG, "reverse": _FLAG}),
            [x],
        ),
        requires=lambda call: [valid_axes([call["axis"]], call.x.rank)],
        reference=_cumulative_sum,
        bounds=summing(lambda call: call.x.shape[call["axis"]], absolute=_cumulative_magnitude),
        traits=lambda call: [name for name in ("exclusive", "reverse") if call[name]],
        torch=_torch_cumulative_sum,
        tf=lambda call, x: (
            f"tf.cumsum({x}, {call['axis']}, {bool(call['exclusive'])}, {bool(call['reverse'])})"
        ),
    ),
)
