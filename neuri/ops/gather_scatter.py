"""Operators that read or write single elements or slices at indices that are data."""

from collections.abc import Callable
from math import prod
from operator import eq
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BOOL, I32, I64, NUMBERS
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import (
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
from neuri.abstract.tensor import MAX_RANK, Array, Shape, TensorType
from neuri.ops._family import (
    constant,
    define,
    index_dtype,
    on_axes,
    one_axis,
    ranks_from,
    replaced,
    same_shape,
    some_axis,
    some_of,
    within,
)
from neuri.ops._interval_rules import multiplying, ordered, summing
from neuri.ops._nondifferentiable import any_tie

# (call, indices) -> offsets into the flattened data, in the shape of what is read or written.
Places = Callable[[Call, Array], Array]
_COMBINING = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _numbered(call: Call) -> Array:
    return np.arange(call.x.size).reshape(call.x.shape)


def _element_places(call: Call, indices: Array) -> Array:
    grid: list[Any] = list(np.indices(indices.shape, sparse=True))
    grid[call["axis"]] = indices
    return _numbered(call)[tuple(grid)]


def _batch_rank(call: Call) -> int:
    return int(call.attrs.get("batch_dims", 0))


def _slice_places(call: Call, indices: Array) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[: _batch_rank(call)]
    return np.asarray(_numbered(call)[(*batch, *np.moveaxis(indices, -1, 0))])


def _indexed_dims(call: Call) -> Shape:
    return call.x.shape[_batch_rank(call) :][: int(call.inputs[1].shape[-1])]


def _slices_shape(call: Call) -> Shape:
    shape = call.inputs[1].shape
    return shape[:-1] + call.x.shape[_batch_rank(call) + int(shape[-1]) :]


def _replaces(call: Call) -> bool:
    return len(call.inputs) > 2 and call["reduction"] == "none"


def _element_domain(call: Call) -> Domain:
    axis, size = call["axis"], call.axis_size

    def fit(indices: Array) -> Array:
        ordered_indices = np.sort(indices % size, axis)
        if not _replaces(call) or np.diff(ordered_indices, axis=axis).all():
            return indices
        steps: Array = np.indices(indices.shape, sparse=True)[axis]
        distinct = (indices.take([0], axis) - steps) % size
        return (distinct - size * (indices < 0)).astype(indices.dtype)

    return Domain(-size, size - 1, fit=fit)


def _slice_domain(call: Call) -> Domain:
    dims = np.array(_indexed_dims(call))

    def fit(indices: Array) -> Array:
        inside = indices % dims
        flat = np.ravel_multi_index(tuple(np.moveaxis(inside, -1, 0)), tuple(dims))
        if _replaces(call) and np.unique(flat).size < np.size(flat):
            flat = (flat.flat[0] - np.arange(flat.size).reshape(flat.shape)) % prod(dims)
            inside = np.stack(np.unravel_index(flat, tuple(dims)), -1)
        return (inside - dims * (indices < 0)).astype(indices.dtype)

    return Domain(-int(dims.max()), int(dims.max()) - 1, fit=fit)


def _checked(places: Places, call: Call, indices: BoundedValue) -> Array:
    try:
        if (indices.lo == indices.hi).all():
            return places(call, indices.ref)
    except IndexError:
        pass
    raise Undefined("an index that may be out of range")


def _gathering(onnx: str, places: Places, domain: Callable[[Call], Domain], **fields: Any) -> Op:
    def bounds(call: Call, x: BoundedValue, indices: BoundedValue) -> BoundedValue:
        _checked(places, call, indices)
        return ordered(call, x, BoundedValue.exactly(indices.dtype, indices.ref))

    return on_axes(
        onnx,
        lambda call, x, indices: x.ravel()[places(call, indices)],
        bounds,
        ALL,
        since=11,
        operands=(Operand("x"), Operand("indices", domain, traps=True)),
        selects=True,
        **fields,
    )


def _reductions(opset: int) -> tuple[str, ...]:
    return ("none", *_COMBINING)[: 5 if opset >= 18 else 3 if opset >= 16 else 1]


def _draw_reduction(draw: Draw, x: TensorType) -> Attrs:
    is_open = draw.opset >= 16 and x.dtype is not BOOL
    return some_of(draw, {"reduction": _reductions(draw.opset)}, 0.7 * is_open)


def _scattering(onnx: str, places: Places, domain: Callable[[Call], Domain], **fields: Any) -> Op:
    def reference(call: Call, x: Any, indices: Any, updates: Any) -> Any:
        result, at = np.array(x, order="C").reshape(-1), places(call, indices)
        if _replaces(call):
            result[at] = updates
        else:
            _COMBINING[call["reduction"]].at(result, at, updates)
        return result.reshape(x.shape)

    def bounds(
        call: Call, x: BoundedValue, indices: BoundedValue, updates: BoundedValue
    ) -> BoundedValue:
        most = np.bincount(_checked(places, call, indices).ravel()).max()
        if most > 1 and _replaces(call):
            raise Undefined("two updates of one element")

        def combine(call: Call, x: Any, updates: Any) -> Any:
            return reference(whole, x, indices.ref, updates)

        # The interval rules treat every operand as a number to combine, so hide the indices.
        whole = call
        call = Call(define("", dtypes=ALL, reference=combine, bounds=ordered), {}, [call.x], 0)
        if whole["reduction"] == "mul":
            return multiplying(call, most + 1, x, updates)
        rule = summing(lambda call: most + 1) if whole["reduction"] == "add" else ordered
        return rule(call, x, updates)

    def nondifferentiable(call: Call, *values: BoundedValue) -> list[Any]:
        x, _, updates = values
        is_tied = call["reduction"] in ("max", "min") and any_tie(x, updates)
        return [np.full(value.ref.shape, is_tied) for value in values]

    return on_axes(
        onnx,
        reference,
        bounds,
        ALL,
        since=11,
        operands=(Operand("x"), Operand("indices", domain, traps=True), Operand("updates")),
        nondifferentiable=nondifferentiable,
        **fields,
    )


def _updates_require(call: Call, shape: Shape) -> Conditions:
    yield call["reduction"] in _reductions(call.opset)
    yield _replaces(call) or call.x.dtype is not BOOL
    yield from same_shape(call.inputs[2].shape, shape)


def _draw_elements(draw: Draw, x: TensorType, attrs: Attrs) -> Drawn:
    attrs |= some_axis(draw, x, 0.85)
    axis, whole = attrs.get("axis", 0), draw.chance(0.7)
    shape = tuple([dim if whole else draw.between(1, dim) for dim in x.shape])
    count = draw.between(1, x.shape[axis] + draw.between(0, 1))
    return attrs, [x, TensorType(index_dtype(draw), replaced(shape, axis, count))]


def _elements_require(call: Call) -> Conditions:
    yield from one_axis(call)
    indices = call.inputs[1]
    yield indices.rank == call.x.rank
    for axis, (count, size) in enumerate(zip(indices.shape, call.x.shape, strict=False)):
        if axis != call.axis or _replaces(call):
            yield count <= size
    if len(call.inputs) > 2:
        yield from _updates_require(call, indices.shape)


def _draw_scatter_elements(draw: Draw, x: TensorType) -> Drawn:
    attrs, operands = _draw_elements(draw, x, _draw_reduction(draw, x))
    return attrs, [*operands, x.with_shape(operands[1].shape)]


def _draw_slices(draw: Draw, x: TensorType, attrs: Attrs) -> Drawn:
    batch = attrs.get("batch_dims", 0)
    counts = [draw.between(1, 3) for _ in range(draw.between(0, 2))]
    shape = (*x.shape[:batch], *counts, draw.between(1, x.rank - batch))[-MAX_RANK:]
    return attrs, [x, TensorType(index_dtype(draw) if draw.opset >= 29 else I64, shape)]


def _slices_require(call: Call) -> Conditions:
    indices, batch = call.inputs[1], _batch_rank(call)
    yield 0 <= batch < min(indices.rank, call.x.rank)
    # This size decides the result's rank, so z3 must not change it.
    yield indices.shape[-1] == int(indices.shape[-1])
    yield int(indices.shape[-1]) <= call.x.rank - batch
    yield from map(eq, indices.shape[:batch], call.x.shape)
    if len(call.inputs) > 2:
        yield from _updates_require(call, _slices_shape(call))
    if _replaces(call):
        yield prod(indices.shape[:-1]) <= prod(_indexed_dims(call))


def _draw_scatter_slices(draw: Draw, x: TensorType) -> Drawn:
    attrs, (_, indices) = _draw_slices(draw, x, _draw_reduction(draw, x))
    return attrs, [x, indices, x.with_shape(indices.shape[:-1] + x.shape[indices.shape[-1] :])]


def _from_the_start(call: Call, indices: str) -> str:
    return f"{indices}.long() % {call.axis_size}"


def _torch_scatter(call: Call, x: str, indices: str, updates: str) -> str:
    operands = f"{call['axis']}, {_from_the_start(call, indices)}, {updates}"
    if call["reduction"] in ("none", "add"):
        return f"{x}.scatter{'_add' if call['reduction'] == 'add' else ''}({operands})"
    name = {"mul": "prod", "max": "amax", "min": "amin"}[call["reduction"]]
    return f"{x}.scatter_reduce({operands}, {name!r})"


def _index_put(method: str) -> Callable[..., str]:
    return lambda call, x, at, updates: (
        f"{x}.{method}({at}.unbind(-1), {updates}, {not _replaces(call)})"
    )


def _several_slices(call: Call) -> Conditions:
    """Require no batch, and no rank-0 index, which PyTorch would turn into a Python number."""
    return [call.inputs[1].rank > 1, not _batch_rank(call)]


def _tf_indices(call: Call, indices: str) -> str:
    return f"{indices} % {list(_indexed_dims(call))}"


def _tf_scatter(call: Call, x: str, indices: str, updates: str) -> str:
    name = "update" if _replaces(call) else call["reduction"]
    return f"tf.tensor_scatter_nd_{name}({x}, {_tf_indices(call, indices)}, {updates})"


def _tf_gather_elements(call: Call, x: str, indices: str) -> str:
    return f"tf.gather({x}, {indices} % {call.axis_size}, axis={call.axis}, batch_dims={call.axis})"


def _along_the_last(call: Call) -> Conditions:
    yield call.axis == call.x.rank - 1
    yield from map(eq, call.inputs[1].shape[:-1], call.x.shape)


def _draw_one_hot(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_of(draw, {"axis": (draw.axis(x.rank + 1),)}) | {"depth": draw.between(1, 6)}
    return attrs, [x, TensorType(draw.dtype(NUMBERS), (2,))]


def _one_hot_type(call: Call) -> TensorType:
    shape, axis = call.x.shape, call["axis"] % (call.x.rank + 1)
    return call.inputs[1].with_shape((*shape[:axis], call["depth"], *shape[axis:]))


def _one_hot(call: Call, indices: Any, values: Any) -> Any:
    places, depth = np.arange(call["depth"]), call["depth"]
    hot = (indices[..., None] == places) | (indices[..., None] == places - depth)
    return np.moveaxis(values[hot.astype(np.intp)], -1, call["axis"])


def _one_hot_bounds(call: Call, indices: BoundedValue, values: BoundedValue) -> BoundedValue:
    value = ordered(call, BoundedValue.exactly(indices.dtype, indices.ref), values)
    return value.only_where(np.expand_dims(indices.lo == indices.hi, call["axis"]))


def _torch_one_hot(call: Call, indices: str, values: str) -> str:
    depth = call["depth"]
    places = f"torch.arange({depth}, device={indices}.device)"
    hot = f"({indices}[..., None] == {places}) | ({indices}[..., None] == {places} - {depth})"
    return f"torch.where({hot}, {values}[1], {values}[0]).movedim(-1, {call['axis']})"


def _tf_one_hot(call: Call, indices: str, values: str) -> str:
    depth, axis = call["depth"], call["axis"] % (call.x.rank + 1)
    counted = f"tf.where({indices} < 0, {indices} + {depth}, {indices})"
    return f"tf.one_hot({counted}, {depth}, {values}[1], {values}[0], {axis})"


def _draw_compress(draw: Draw, x: TensorType) -> Drawn:
    attrs = some_axis(draw, x, 0.8)
    size = x.shape[attrs["axis"]] if attrs else x.size
    count = size if size < 40 and draw.chance(0.7) else draw.between(1, min(size, 40))
    return attrs | {"condition": tuple([draw.chance(0.6) for _ in range(count)])}, [x]


def _compress_requires(call: Call) -> Conditions:
    if call["axis"] is not None:
        yield from one_axis(call)
    yield len(call["condition"]) <= (call.x.size if call["axis"] is None else call.axis_size)


def _compress_type(call: Call) -> TensorType:
    count = sum(call["condition"])
    flat = call["axis"] is None
    return call.x.with_shape((count,) if flat else replaced(call.x.shape, call["axis"], count))


def _kept(call: Call) -> list[int]:
    return np.flatnonzero(call["condition"]).tolist()


def _draw_reversal(draw: Draw, x: TensorType) -> Drawn:
    attrs = draw.pick(({}, {"batch_axis": 0, "time_axis": 1}, {"batch_axis": 1, "time_axis": 0}))
    return attrs, [x, TensorType(I64, (x.shape[attrs.get("batch_axis", 1)],))]


def _reversal_requires(call: Call) -> Conditions:
    yield {call["batch_axis"], call["time_axis"]} == {0, 1} and call.inputs[1].rank == 1
    yield call.inputs[1].shape[0] == call.x.shape[call["batch_axis"]]


def _reversal(call: Call, x: Any, lengths: Any) -> Any:
    x = x.swapaxes(0, call["batch_axis"])
    steps, lengths = np.arange(x.shape[1]), lengths[:, None]
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    return x[np.arange(len(x))[:, None], sources].swapaxes(0, call["batch_axis"])


def _reversal_bounds(call: Call, x: BoundedValue, lengths: BoundedValue) -> BoundedValue:
    most = call.x.shape[call["time_axis"]]
    if ((lengths.lo != lengths.hi) | (lengths.lo < 1) | (lengths.hi > most)).any():
        raise Undefined("a length that may be out of range")
    return ordered(call, x, BoundedValue.exactly(I64, lengths.ref))


OPS = (
    _gathering(
        "GatherElements",
        _element_places,
        _element_domain,
        attrs={"axis": 0},
        draw=lambda draw, x: _draw_elements(draw, x, {}),
        requires=_elements_require,
        infer=lambda call: call.x.with_shape(call.inputs[1].shape),
        torch=lambda call, x, at: f"{x}.gather({call['axis']}, {_from_the_start(call, at)})",
        tf=Lowering(_tf_gather_elements, _along_the_last),
    ),
    _gathering(
        "GatherND",
        _slice_places,
        _slice_domain,
        attrs={"batch_dims": 0},
        draw=lambda draw, x: _draw_slices(
            draw, x, some_of(draw, {"batch_dims": range(x.rank)}, 0.4)
        ),
        requires=_slices_require,
        infer=lambda call: call.x.with_shape(_slices_shape(call)),
        traits=lambda call: ["batch_dims"] if call["batch_dims"] else [],
        torch=Lowering("{0}[{1}.unbind(-1)]", _several_slices),
        tf=lambda call, x, at: f"tf.gather_nd({x}, {_tf_indices(call, at)}, {call['batch_dims']})",
    ),
    _scattering(
        "ScatterElements",
        _element_places,
        _element_domain,
        attrs={"axis": 0, "reduction": "none"},
        draw=_draw_scatter_elements,
        requires=_elements_require,
        torch=_torch_scatter,
    ),
    _scattering(
        "ScatterND",
        _slice_places,
        _slice_domain,
        attrs={"reduction": "none"},
        draw=_draw_scatter_slices,
        requires=_slices_require,
        torch=Lowering(
            _index_put("index_put"),
            lambda call: [*_several_slices(call), call["reduction"] in ("none", "add")],
            in_place=_index_put("index_put_"),
        ),
        tf=Lowering(
            _tf_scatter, lambda call: [call["reduction"] != "mul", call.inputs[1].rank > 1]
        ),
    ),
    define(
        "OneHot",
        since=11,
        dtypes=(I32, I64),
        ranks=range(1, MAX_RANK),
        operands=(Operand("indices", within(-9, 9)), StaticOperand("depth"), constant("values")),
        attrs={"axis": -1, "depth": None},
        sizes={"depth": 1},
        draw=_draw_one_hot,
        requires=lambda call: [
            -call.x.rank - 1 <= call["axis"] <= call.x.rank,
            call.inputs[1].rank == 1,
            call.inputs[1].size == 2,
        ],
        infer=_one_hot_type,
        reference=_one_hot,
        bounds=_one_hot_bounds,
        traits=lambda call: [f"{call.inputs[1].dtype} values"],
        weight=4,
        torch=_torch_one_hot,
        tf=_tf_one_hot,
    ),
    on_axes(
        "Compress",
        lambda call, x: np.compress(call["condition"], x, call["axis"]),
        ordered,
        ALL,
        since=11,
        operands=(Operand("x"), StaticOperand("condition", BOOL)),
        attrs={"axis": None, "condition": None},
        draw=_draw_compress,
        requires=_compress_requires,
        infer=_compress_type,
        has_open_size=True,
        weight=1,
        torch=lambda call, x: (
            f"{x}.flatten()[{_kept(call)}]"
            if call["axis"] is None
            else f"{x}[{':, ' * call.axis}{_kept(call)}]"
        ),
        tf=Lowering(
            lambda call, x: f"tf.gather({x}, {_kept(call)}, axis={call['axis']})",
            lambda call: [call["axis"] is not None],
        ),
    ),
    on_axes(
        "ReverseSequence",
        _reversal,
        _reversal_bounds,
        ALL,
        since=10,
        ranks=ranks_from(2),
        operands=(
            Operand("x"),
            Operand("lengths", lambda call: Domain(1, call.x.shape[call["time_axis"]]), traps=True),
        ),
        attrs={"batch_axis": 1, "time_axis": 0},
        draw=_draw_reversal,
        requires=_reversal_requires,
        weight=1,
        tf="tf.reverse_sequence({0}, {1}, {time_axis}, {batch_axis})",
    ),
)
