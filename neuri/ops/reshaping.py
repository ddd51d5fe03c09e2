"""Operators that rearrange or repeat every element."""

from math import prod
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL
from neuri.abstract.op import Call, Conditions, Drawn, Lowering, Op, Operand, StaticOperand
from neuri.abstract.tensor import MAX_RANK, Shape, TensorType
from neuri.ops._family import (
    MOVES,
    broadcast,
    broadcastable,
    define,
    normal_axes,
    partner_shape,
    ranks_from,
    reduced,
    some_of,
    valid_axes,
)
from neuri.ops._interval_rules import ordered
from neuri.ops._lowering import channels_last, output_shape, subscript


def _to_output_shape(call: Call, x: Any) -> Any:
    return x.reshape(call.outputs[0].shape)


def _movement(onnx: str, reference: Any = _to_output_shape, **fields: Any) -> Op:
    return define(onnx, dtypes=ALL, reference=reference, bounds=ordered, **(MOVES | fields))


def _draw_reshape(draw: Draw, x: TensorType) -> Drawn:
    rank = draw.rank(0 if x.size == 1 else 1, MAX_RANK)
    dims = [1] * rank
    for dim in x.shape if rank else ():
        for factor in (2, 2, 3):
            if dim % factor == 0 and draw.chance(0.5):
                dims[draw.between(0, rank - 1)] *= factor
                dim //= factor
        dims[draw.between(0, rank - 1)] *= dim
    attrs = some_of(draw, {"allowzero": (0, 1)}, 0.15) if x.size else {"allowzero": 1}
    for axis in range(min(rank, x.rank)):
        if dims[axis] == x.shape[axis] and not attrs.get("allowzero") and draw.chance(0.4):
            dims[axis] = 0
    if rank and x.size and draw.chance(0.35):
        dims[draw.between(0, rank - 1)] = -1
    return attrs | {"shape": tuple(dims)}, [x]


def _stated_dims(call: Call) -> list[Any]:
    """The target shape with each 0 copied from the input, and None for the -1."""
    return [
        None if dim == -1 else call.x.shape[axis] if dim == 0 and not call["allowzero"] else dim
        for axis, dim in enumerate(call["shape"])
    ]


def _reshape_requires(call: Call) -> Conditions:
    dims = _stated_dims(call)
    stated = [dim for dim in dims if dim is not None]
    yield len(dims) - len(stated) <= 1
    size = prod(stated)
    yield call.x.size == size if len(dims) == len(stated) else call.x.size % size == 0


def _reshape_type(call: Call) -> TensorType:
    dims = _stated_dims(call)
    stated = prod([dim for dim in dims if dim is not None])
    return call.x.with_shape([call.x.size // stated if dim is None else dim for dim in dims])


def _flatten_type(call: Call) -> TensorType:
    shape, axis = call.x.shape, call["axis"]
    return call.x.with_shape((prod(shape[:axis]), prod(shape[axis:])))


def _draw_squeeze(draw: Draw, x: TensorType) -> Drawn | None:
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    if not ones:
        return None
    if draw.chance(0.2):
        return {}, [x]
    axes = draw.sample(ones, draw.between(1, len(ones)))
    return {"axes": tuple([draw.maybe_negative(axis, x.rank) for axis in axes])}, [x]


def _squeezed_axes(call: Call) -> tuple[int, ...]:
    if call["axes"] is None:
        return tuple([axis for axis, dim in enumerate(call.x.shape) if dim == 1])
    return normal_axes(call["axes"], call.x.rank)


def _squeeze_requires(call: Call) -> Conditions:
    yield call["axes"] != () and valid_axes(call["axes"] or (), call.x.rank)
    axes = _squeezed_axes(call)
    for axis, dim in enumerate(call.x.shape):
        if axis in axes:
            yield dim == 1
        elif call["axes"] is None:
            yield dim != 1


def _squeeze_type(call: Call) -> TensorType:
    return call.x.with_shape(reduced(call.x.shape, _squeezed_axes(call), keep=0))


def _draw_unsqueeze(draw: Draw, x: TensorType) -> Drawn:
    rank = draw.rank(x.rank + 1, min(x.rank + 2, MAX_RANK))
    return {"axes": draw.axes(rank, rank - x.rank)}, [x]


def _unsqueeze_type(call: Call) -> TensorType:
    rank = call.x.rank + len(call["axes"])
    axes, dims = normal_axes(call["axes"], rank), iter(call.x.shape)
    return call.x.with_shape([1 if axis in axes else next(dims) for axis in range(rank)])


def _draw_transpose(draw: Draw, x: TensorType) -> Drawn:
    if x.rank == 0 or draw.chance(0.1):
        return {}, [x]
    order = list(range(x.rank))
    if draw.chance(0.35):
        return {"perm": (*order[:-2], *order[:-3:-1])}, [x]
    return {"perm": tuple(draw.sample(order, x.rank))}, [x]


def _permutation(call: Call) -> tuple[int, ...]:
    return call["perm"] or tuple(reversed(range(call.x.rank)))


def _draw_expand(draw: Draw, x: TensorType) -> Drawn:
    dims = list(partner_shape(draw, x.shape))
    for axis in range(-min(len(dims), x.rank), 0):
        if x.shape[axis] == 1 and draw.chance(0.6):
            dims[axis] = draw.dim()
    if x.rank <= len(dims) < MAX_RANK and draw.chance(0.3):
        dims.insert(0, draw.between(1, 3))
    return {"shape": tuple(dims)}, [x]


def _draw_block(draw: Draw, x: TensorType, to_space: bool) -> Drawn | None:
    _, channels, height, width = x.shape
    fitting = [
        block
        for block in (2, 3, 4)
        if (channels % block**2 if to_space else height % block + width % block) == 0
    ]
    if not fitting and draw.chance(0.9):
        return None
    attrs = some_of(draw, {"mode": ("DCR", "CRD")}) if to_space or draw.opset >= 28 else {}
    return attrs | {"blocksize": draw.pick(fitting or [1])}, [x]


def _regrouped(call: Call, to_space: bool) -> Shape:
    (batch, channels, height, width), block = call.x.shape, call["blocksize"]
    if to_space:
        return batch, channels // (block * block), height * block, width * block
    return batch, channels * block * block, height // block, width // block


def _block_layout(call: Call, to_space: bool) -> tuple[list[int], tuple[int, ...]]:
    """Return a shape that gives the blocks axes of their own, and the order to put its axes in."""
    (batch, channels, height, width), block = call.x.shape, call["blocksize"]
    if not to_space:
        order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[call["mode"]]
        return [batch, channels, height // block, block, -1, block], order
    if call["mode"] == "DCR":
        return [batch, block, block, -1, height, width], (0, 3, 4, 1, 5, 2)
    return [batch, -1, block, block, height, width], (0, 1, 4, 2, 5, 3)


def _unsqueezed(call: Call, x: str) -> str:
    rank = call.outputs[0].rank
    axes = normal_axes(call["axes"], rank)
    return subscript(x, ["None" if axis in axes else ":" for axis in range(rank)])


def _blocks(onnx: str, torch_name: str, tf_name: str, to_space: bool, **fields: Any) -> Op:
    def reference(call: Call, x: Any) -> Any:
        split, order = _block_layout(call, to_space)
        return _to_output_shape(call, x.reshape(split).transpose(order))

    def torch(call: Call, x: str) -> str:
        if call["mode"] == "CRD":
            return f"F.{torch_name}({x}, {call['blocksize']})"
        split, order = _block_layout(call, to_space)
        return f"{x}.reshape({split}).permute{order}.reshape({output_shape(call)})"

    def tf(call: Call, x: str) -> str:
        return channels_last(call, x, lambda t: f"tf.nn.{tf_name}({t}, {call['blocksize']})")

    return _movement(
        onnx,
        reference,
        ranks=range(4, 5),
        empty=None,
        attrs={"blocksize": None, "mode": "DCR"},
        sizes={"blocksize": 1},
        draw=lambda draw, x: _draw_block(draw, x, to_space),
        infer=lambda call: call.x.with_shape(_regrouped(call, to_space)),
        torch=Lowering(torch, view=None),
        tf=Lowering(tf, lambda call: [call["blocksize"] > 1, call["mode"] != "CRD"]),
        weight=8,
        **fields,
    )


_RESHAPED = {
    "torch": Lowering(lambda call, x: f"{x}.reshape({output_shape(call)})", view=None),
    "tf": lambda call, x: f"tf.reshape({x}, {output_shape(call)})",
}

OPS = (
    _movement(
        "Reshape",
        operands=(Operand("x"), StaticOperand("shape")),
        attrs={"shape": None, "allowzero": 0},
        sizes={"shape": 1},
        draw=_draw_reshape,
        requires=_reshape_requires,
        infer=_reshape_type,
        reshape_like=True,
        weight=5,
        **_RESHAPED,
    ),
    _movement(
        "Flatten",
        ranks=ranks_from(1),
        attrs={"axis": 1},
        draw=lambda draw, x: (some_of(draw, {"axis": range(-x.rank, x.rank + 1)}, 0.85), [x]),
        requires=lambda call: [-call.x.rank <= call["axis"] <= call.x.rank],
        infer=_flatten_type,
        reshape_like=True,
        **_RESHAPED,
    ),
    _movement(
        "Squeeze",
        ranks=ranks_from(1),
        operands=(Operand("x"), StaticOperand("axes", since=13)),
        attrs={"axes": None},
        draw=_draw_squeeze,
        requires=_squeeze_requires,
        infer=_squeeze_type,
        reshape_like=True,
        torch=Lowering(
            lambda call, x: f"{x}.squeeze({list(_squeezed_axes(call)) or ''})", view=True
        ),
        tf=lambda call, x: f"tf.squeeze({x}, {list(_squeezed_axes(call))})",
        weight=4,
    ),
    _movement(
        "Unsqueeze",
        ranks=range(MAX_RANK),
        operands=(Operand("x"), StaticOperand("axes", since=13)),
        attrs={"axes": None},
        draw=_draw_unsqueeze,
        requires=lambda call: [valid_axes(call["axes"], call.x.rank + len(call["axes"]))],
        infer=_unsqueeze_type,
        reshape_like=True,
        torch=Lowering(_unsqueezed, view=True),
        tf=_unsqueezed,
    ),
    _movement(
        "Transpose",
        lambda call, x: x.transpose(_permutation(call)),
        attrs={"perm": None},
        draw=_draw_transpose,
        requires=lambda call: [
            call["perm"] != (),
            sorted(_permutation(call)) == list(range(call.x.rank)),
        ],
        infer=lambda call: call.x.with_shape([call.x.shape[axis] for axis in _permutation(call)]),
        reshape_like=True,
        weight=7,
        torch=Lowering(lambda call, x: f"{x}.permute({list(_permutation(call))})", view=True),
        tf=lambda call, x: f"tf.transpose({x}, {list(_permutation(call))})",
    ),
    _movement(
        "Expand",
        lambda call, x: np.broadcast_to(x, call.outputs[0].shape),
        since=8,
        operands=(Operand("x"), StaticOperand("shape")),
        attrs={"shape": None},
        sizes={"shape": 1},
        draw=_draw_expand,
        requires=lambda call: broadcastable(call.x.shape, call["shape"]),
        infer=lambda call: call.x.with_shape(broadcast(call.x.shape, call["shape"])),
        torch=Lowering(lambda call, x: f"{x}.expand({output_shape(call)})", view=True),
        tf=lambda call, x: f"tf.broadcast_to({x}, {output_shape(call)})",
    ),
    _movement(
        "Tile",
        lambda call, x: np.tile(x, call["repeats"]),
        ranks=ranks_from(1),
        operands=(Operand("x"), StaticOperand("repeats")),
        attrs={"repeats": None},
        sizes={"repeats": 1},
        draw=lambda draw, x: (
            {"repeats": tuple([draw.pick((1, 1, 1, 2, 2, 3)) for _ in x.shape])},
            [x],
        ),
        requires=lambda call: [len(call["repeats"]) == call.x.rank],
        infer=lambda call: call.x.with_shape(
            [dim * count for dim, count in zip(call.x.shape, call["repeats"], strict=True)]
        ),
        torch=lambda call, x: f"{x}.repeat({list(call['repeats'])})",
        tf=lambda call, x: f"tf.tile({x}, {list(call['repeats'])})",
    ),
    _blocks(
        "DepthToSpace",
        "pixel_shuffle",
        "depth_to_space",
        to_space=True,
        requires=lambda call: [call.x.shape[1] % (call["blocksize"] * call["blocksize"]) == 0],
    ),
    _blocks(
        "SpaceToDepth",
        "pixel_unshuffle",
        "space_to_depth",
        to_space=False,
        requires=lambda call: [dim % call["blocksize"] == 0 for dim in call.x.shape[2:]],
    ),
)
