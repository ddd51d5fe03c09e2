"""Operators that select, join or pad along axes."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from neuri.abstract.arith import nnsmith_max, nnsmith_min
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BOOL, I64
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.nonfinite import NonFiniteSupport
from neuri.abstract.op import (
    PARAM_DTYPE,
    RESULTS,
    Attrs,
    Call,
    Conditions,
    Domain,
    Drawn,
    Lowering,
    Op,
    Operand,
    StaticOperand,
)
from neuri.abstract.roles import Role
from neuri.abstract.smt_term import choose
from neuri.abstract.tensor import MAX_RANK, Dim, TensorType
from neuri.ops._family import (
    MOVES,
    constant,
    index_dtype,
    normal_axes,
    on_axes,
    one_axis,
    present,
    ranks_from,
    replaced,
    some_axis,
    some_narrow,
    some_of,
    valid_axes,
)
from neuri.ops._interval_rules import ordered
from neuri.ops._lowering import span, subscript

_SLICING = ("starts", "ends", "axes", "steps")


def _draw_slice(draw: Draw, x: TensorType) -> Drawn:
    count = 1 if draw.chance(0.5) else draw.between(1, x.rank)
    attrs: Attrs = {"axes": draw.axes(x.rank, count)} if draw.chance(0.85) else {}
    attrs |= some_narrow(draw)
    stepped, widest = draw.chance(0.5), attrs.get(PARAM_DTYPE, I64)
    starts, ends, steps = [], [], []
    for axis in attrs.get("axes", range(count)):
        size = max(x.shape[axis], 1)
        low = draw.between(0, (size - 1) // 2)
        high = size - 1 if draw.chance(0.4) else draw.between(low, size - 1)
        step = draw.pick((1, 1, 2, 3, -1, -2)) if stepped else 1
        if 0 in draw.dims and draw.chance(0.3):
            # The bounds meet, or cross.
            low = draw.pick((low, size - 1))
            high = draw.between(-1, low - 1)
        start, end = (low, high + 1) if step > 0 else (high, low - 1)
        if end == size:
            end = draw.pick((size, size + 2, widest.highest))
        elif end == -1:
            end = draw.pick((-size - 1, widest.lowest))
        else:
            end = draw.maybe_negative(end, size)
        starts.append(draw.maybe_negative(start, size))
        ends.append(end)
        steps.append(step)
    attrs |= {"starts": tuple(starts), "ends": tuple(ends)}
    return attrs | {"steps": tuple(steps)} if stepped else attrs, [x]


def _slice_axes(call: Call) -> Any:
    return call["axes"] or range(len(call["starts"]))


def _slices(call: Call) -> Iterator[tuple[int, Dim, Dim, int]]:
    """(axis, start, end, step), with the ends clamped as ONNX says."""

    def clamp(index: Dim, size: Dim, low: int, high: Dim) -> Dim:
        return nnsmith_min(nnsmith_max(choose(index < 0, index + size, index), low), high)

    starts, ends = call["starts"], call["ends"]
    steps = call["steps"] or (1,) * len(starts)
    for axis, start, end, step in zip(_slice_axes(call), starts, ends, steps, strict=True):
        size = call.x.shape[axis]
        last = size if step > 0 else size - 1
        yield axis, clamp(start, size, 0, last), clamp(end, size, 0 if step > 0 else -1, last), step


def _slice_type(call: Call) -> TensorType:
    dims = list(call.x.shape)
    for axis, start, end, step in _slices(call):
        distance = end - start if step > 0 else start - end
        dims[axis] = nnsmith_max((distance + abs(step) - 1) // abs(step), 0)
    return call.x.with_shape(dims)


def _slice(call: Call, x: Any) -> Any:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in _slices(call):
        index[axis] = slice(start, None if end < 0 else end, step)
    return x[tuple(index)]


def _sliced(call: Call, x: str) -> str:
    entries = [":"] * call.x.rank
    for axis, start, end, step in _slices(call):
        entries[axis] = span(start, None if end < 0 else end, step)
    return subscript(x, entries)


def _draw_concat(draw: Draw, x: TensorType) -> Drawn:
    axis = draw.axis(x.rank)
    others = [
        x.with_shape(x.shape if draw.chance(0.4) else replaced(x.shape, axis, draw.dim()))
        for _ in range(draw.pick((0, 1, 1, 1, 1, 2, 2, 4)))
    ]
    others.insert(draw.between(0, len(others)), x)
    return {"axis": axis}, others


def _concat_requires(call: Call) -> Conditions:
    yield from one_axis(call)
    for other in call.inputs[1:]:
        yield other.rank == call.x.rank
        for axis, (dim, first) in enumerate(zip(other.shape, call.x.shape, strict=True)):
            if axis != call.axis:
                yield dim == first


def _concat_type(call: Call) -> TensorType:
    total = sum([tensor.shape[call["axis"]] for tensor in call.inputs])
    return call.x.with_shape(replaced(call.x.shape, call["axis"], total))


def _draw_split(draw: Draw, x: TensorType) -> Drawn | None:
    axis = draw.axis(x.rank)
    size = x.shape[axis]
    if size == 1 and draw.chance(0.9):
        return None
    count = min(draw.pick((2, 2, 2, 3, 4)), size)
    attrs: Attrs = {} if axis == 0 and draw.chance(0.5) else {"axis": axis}
    if draw.chance(0.4):
        return attrs | {RESULTS: count} | ({"num_outputs": count} if draw.opset >= 18 else {}), [x]
    cuts = [0, *sorted(draw.sample(range(1, size), count - 1)), size]
    return attrs | {"split": tuple(np.diff(cuts).tolist())}, [x]


def _split_sizes(call: Call) -> list[Dim]:
    if call["split"]:
        return list(call["split"])
    size, count = call.axis_size, call[RESULTS]
    chunk = (size + count - 1) // count
    return [chunk] * (count - 1) + [size - chunk * (count - 1)]


def _split_requires(call: Call) -> Conditions:
    yield from one_axis(call)
    if call.opset >= 18:
        yield call["num_outputs"] == (None if call["split"] else call[RESULTS])
    elif not call["split"]:
        yield call.axis_size % call[RESULTS] == 0
    sizes = _split_sizes(call)
    yield sum(sizes) == call.axis_size
    yield sizes[-1] >= 0


def _split(call: Call, x: Any) -> list[Any]:
    cuts = list(accumulate(_split_sizes(call), initial=0))
    before = (slice(None),) * (call.axis)
    return [x[(*before, slice(start, end))] for start, end in pairwise(cuts)]


def _draw_gather(draw: Draw, x: TensorType) -> Drawn:
    rank = draw.rank(max(x.rank - 1, 0), min(x.rank + 1, MAX_RANK)) - x.rank + 1
    indices = TensorType(index_dtype(draw), tuple([min(draw.dim(), 4) for _ in range(rank)]))
    return some_axis(draw, x, 0.85), [x, indices]


def _index_range(call: Call) -> Domain:
    return Domain(-call.axis_size, call.axis_size - 1)


def _gather_type(call: Call) -> TensorType:
    shape, axis = call.x.shape, call.axis
    return call.x.with_shape(shape[:axis] + call.inputs[1].shape + shape[axis + 1 :])


def _gather_bounds(call: Call, x: BoundedValue, indices: BoundedValue) -> BoundedValue:
    valid = _index_range(call)
    if ((indices.lo < valid.low) | (indices.hi > valid.high) | (indices.lo != indices.hi)).any():
        raise Undefined("an index that may be out of range")
    return ordered(call, x, BoundedValue.exactly(indices.dtype, indices.ref))


def _torch_gather(call: Call, x: str, indices: str) -> str:
    before = [":"] * call.axis
    if call.inputs[1].rank:
        return subscript(x, [*before, indices])
    # PyTorch would turn a rank-0 index into a Python number, which no graph can hold.
    return f"{subscript(x, [*before, f'{indices}[None]'])}.squeeze({len(before)})"


_PAD_MODES = ("constant", "reflect", "edge", "wrap")


def _draw_pad(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"mode": _PAD_MODES[: 3 + (draw.opset >= 19)]}, 0.7)
    mode = attrs.get("mode", "constant")
    if draw.opset >= 18 and draw.chance(0.25):
        attrs["axes"] = draw.axes(x.rank, draw.between(1, x.rank))
    spatial_only = x.rank > 2 and draw.chance(0.5)
    least = -1 if mode == "constant" and draw.chance(0.25) else 0

    def amount(axis: int) -> int:
        if (spatial_only and axis % x.rank < 2) or draw.chance(0.4):
            return 0
        return draw.between(least, min(2, x.shape[axis] - 1) if mode == "reflect" else 2)

    attrs["pads"] = tuple([amount(axis) for axis in [*attrs.get("axes", range(x.rank))] * 2])
    return attrs, [x, x.with_shape(())] if mode == "constant" and draw.chance(0.6) else [x]


def _margins(call: Call) -> list[tuple[int, Dim, Dim]]:
    """(axis, before, after) for each padded axis."""
    axes, pads = normal_axes(call["axes"] or range(call.x.rank), call.x.rank), call["pads"]
    return list(zip(axes, pads, pads[len(axes) :], strict=False))


def _pad_requires(call: Call) -> Conditions:
    yield valid_axes(call["axes"] or (), call.x.rank)
    yield call["mode"] in _PAD_MODES[: 3 + (call.opset >= 19)]
    yield all(fill is None or not fill.rank for fill in call.inputs[1:])
    yield len(call["pads"]) == 2 * len(call["axes"] or call.x.shape)
    for axis, before, after in _margins(call):
        size = call.x.shape[axis]
        # ONNX does not say whether cropping comes before or after the other side's padding.
        yield size + nnsmith_min(before, 0) + nnsmith_min(after, 0) >= 1
        if call["mode"] != "constant":
            yield (before >= 0) & (after >= 0)
        if call["mode"] == "reflect":
            yield (before < size) & (after < size)


def _pad_type(call: Call) -> TensorType:
    dims = list(call.x.shape)
    for axis, before, after in _margins(call):
        dims[axis] = dims[axis] + before + after
    return call.x.with_shape(dims)


def _pad(call: Call, x: Any, fill: Any = None) -> Any:
    mode = call["mode"]
    for axis, before, after in _margins(call):
        if before or after:
            size = x.shape[axis]
            index = np.arange(-before, size + after)
            if mode == "reflect":
                index = size - 1 - np.abs(size - 1 - np.abs(index))
            x = x.take(index, axis, mode="wrap" if mode == "wrap" else "clip")
            if mode == "constant":
                outside = (index < 0) | (index >= size)
                x[(slice(None),) * axis + (outside,)] = call["value"] if fill is None else fill
    return x


def _sides(call: Call) -> list[list[Dim]]:
    """[before, after] for every axis."""
    padded = {axis: [before, after] for axis, before, after in _margins(call)}
    return [padded.get(axis, [0, 0]) for axis in range(call.x.rank)]


def _torch_unpadded_axes(call: Call) -> int:
    """Other than with a constant, PyTorch pads only the spatial axes."""
    return 0 if call["mode"] == "constant" else min(call.x.rank - 1, 2)


def _torch_pad(call: Call, x: str, fill: None = None) -> str:
    sides = [n for pair in reversed(_sides(call)[_torch_unpadded_axes(call) :]) for n in pair]
    mode = {"edge": "replicate", "wrap": "circular"}.get(call["mode"], call["mode"])
    return f"F.pad({x}, {sides}, {mode!r})"


def _torch_pad_requires(call: Call) -> Conditions:
    # The value would have to be a Python number.
    yield not any(call.inputs[1:])
    yield call["mode"] == "constant" or (call.x.rank > 1 and call.x.dtype is not BOOL)
    for axis, (before, after) in enumerate(_sides(call)):
        if axis < _torch_unpadded_axes(call):
            yield (before == 0) & (after == 0)
        if call["mode"] == "wrap":
            yield (before <= call.x.shape[axis]) & (after <= call.x.shape[axis])


def _tf_pad(call: Call, x: str, fill: str | None = None) -> str:
    value = f", constant_values={fill}" if fill else ""
    return f"tf.pad({x}, {_sides(call)}, {call['mode'].upper()!r}{value})"


def _tf_pad_requires(call: Call) -> Conditions:
    yield call["mode"] in ("constant", "reflect")
    yield from (amount >= 0 for amount in call["pads"])


def _draw_center(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"axes": (draw.axes(x.rank, draw.between(1, x.rank)),)})
    sizes = [max(x.shape[a] + draw.between(-3, 3), 1) for a in attrs.get("axes", range(x.rank))]
    return attrs | {"shape": tuple(sizes)}, [x]


def _as_pad(call: Call) -> Call:
    """Express CenterCropPad as a Pad. An odd element is added or removed at the end."""
    axes = call["axes"] or tuple(range(call.x.rank))
    changes = [size - call.x.shape[axis] for axis, size in zip(axes, call["shape"], strict=True)]
    before = [choose(change < 0, -(-change // 2), change // 2) for change in changes]
    after = [change - first for change, first in zip(changes, before, strict=True)]
    return Call(_PAD, {"axes": axes, "pads": (*before, *after)}, call.inputs, call.opset)


def _triangle(call: Call) -> str:
    return "triu" if call["upper"] else "tril"


def _trilu(call: Call, x: Any) -> Any:
    return (np.triu if call["upper"] else np.tril)(x, call["k"])


def _moving(onnx: str, reference: Callable[..., Any], **fields: Any) -> Op:
    return on_axes(onnx, reference, ordered, ALL, **({"selects": True} | fields))


_PAD = _moving(
    "Pad",
    _pad,
    operands=(
        Operand("x"),
        StaticOperand("pads", since=11),
        constant("constant_value"),
        StaticOperand("axes"),
    ),
    takes=NonFiniteSupport.NAN,
    attrs={"pads": None, "axes": None, "mode": "constant", "value": 0},
    sizes={"pads": 0},
    role_overrides={"pads": Role.PER_LISTED_AXIS},
    draw=_draw_pad,
    requires=_pad_requires,
    infer=_pad_type,
    traits=lambda call: present({"axes": call["axes"], "crops": min(call["pads"]) < 0}),
    torch=Lowering(_torch_pad, _torch_pad_requires),
    tf=Lowering(_tf_pad, _tf_pad_requires),
    weight=4,
)

OPS = (
    _moving(
        "Slice",
        _slice,
        operands=(
            Operand("x"),
            *[StaticOperand(name, since=10, flexible=True) for name in _SLICING],
        ),
        attrs=dict.fromkeys(_SLICING),
        sizes={"starts": 0, "ends": 0},
        draw=_draw_slice,
        requires=lambda call: [
            valid_axes(_slice_axes(call), call.x.rank),
            all(call["steps"] or ()),
            bool(call["starts"]),
            max(map(abs, map(int, call["ends"]))) <= 2**31 or PARAM_DTYPE not in call.attrs,
        ],
        infer=_slice_type,
        traits=lambda call: ["negative step"] if min(call["steps"] or (1,)) < 0 else [],
        torch=Lowering(_sliced, lambda call: [min(call["steps"] or (1,)) > 0], view=True),
        tf=_sliced,
        reshape_like=True,
        **MOVES,
        weight=4,
    ),
    _moving(
        "Concat",
        lambda call, *parts: np.concatenate(parts, call["axis"]),
        attrs={"axis": None},
        draw=_draw_concat,
        requires=_concat_requires,
        infer=_concat_type,
        any_shapes=True,
        weight=4,
        torch=lambda call, *parts: f"torch.cat([{', '.join(parts)}], {call['axis']})",
        tf=lambda call, *parts: f"tf.concat([{', '.join(parts)}], {call['axis']})",
        **MOVES,
    ),
    _moving(
        "Split",
        _split,
        operands=(Operand("x"), StaticOperand("split", since=13)),
        attrs={"axis": 0, "split": None, "num_outputs": None, RESULTS: 1},
        takes=NonFiniteSupport.NAN,
        sizes={"split": 1},
        draw=_draw_split,
        requires=_split_requires,
        infer=lambda call: [
            call.x.with_shape(replaced(call.x.shape, call["axis"], size))
            for size in _split_sizes(call)
        ],
        weight=3,
        torch=Lowering(
            lambda call, x: f"torch.split({x}, {_split_sizes(call)}, {call['axis']})", view=True
        ),
        tf=lambda call, x: f"tf.split({x}, {_split_sizes(call)}, {call['axis']})",
    ),
    on_axes(
        "Gather",
        lambda call, x, indices: x.take(indices, call["axis"]),
        _gather_bounds,
        ALL,
        operands=(Operand("x"), Operand("indices", _index_range, traps=True)),
        attrs={"axis": 0},
        draw=_draw_gather,
        requires=one_axis,
        infer=_gather_type,
        takes=NonFiniteSupport.NAN,
        selects=True,
        empty=lambda call: call.axis_size > 0,
        torch=_torch_gather,
        # TensorFlow does not count indices from the end.
        tf=lambda call, x, indices: (
            f"tf.gather({x}, {indices} % {call.axis_size}, axis={call['axis']})"
        ),
        weight=3,
    ),
    _PAD,
    _moving(
        "CenterCropPad",
        lambda call, x: _pad(_as_pad(call), x),
        since=18,
        operands=(Operand("x"), StaticOperand("shape")),
        attrs={"shape": None, "axes": None},
        sizes={"shape": 1},
        draw=_draw_center,
        requires=lambda call: [
            valid_axes(call["axes"] or (), call.x.rank),
            len(call["shape"]) == len(call["axes"] or call.x.shape),
        ],
        infer=lambda call: _pad_type(_as_pad(call)),
        weight=1,
        torch=lambda call, x: _torch_pad(_as_pad(call), x),
    ),
    _moving(
        "Trilu",
        _trilu,
        since=14,
        ranks=ranks_from(2),
        operands=(Operand("x"), StaticOperand("k")),
        attrs={"k": 0, "upper": 1},
        draw=lambda draw, x: (some_of(draw, {"k": range(-3, 4), "upper": (0, 1)}, 0.7), [x]),
        **MOVES,
        torch=Lowering(
            lambda call, x: f"{x}.{_triangle(call)}({call['k']})",
            in_place=lambda call, x: f"{x}.{_triangle(call)}_({call['k']})",
        ),
        tf=Lowering(
            lambda call, x: f"tf.experimental.numpy.{_triangle(call)}({x}, {call['k']})",
            lacks=(BOOL,),
        ),
    ),
)
