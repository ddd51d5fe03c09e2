"""Col2Im and MaxUnpool, which put the elements of windows back into an image."""

from math import prod
from operator import lt
from typing import Any

import numpy as np

from neuri.abstract.algebra import sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS, I64, NUMBERS
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import Call, Conditions, Domain, Drawn, Operand, StaticOperand
from neuri.abstract.roles import Role
from neuri.abstract.tensor import Array, Dim, Shape, TensorType
from neuri.ops._composing import indices_within, moved
from neuri.ops._family import define, divisor_of, same_shape, some_of
from neuri.ops._interval_rules import summing
from neuri.ops._window import sweeps, window_requires, window_traits, windows
from neuri.ops.convolution import CONV_2D

_GEOMETRY = ("dilations", "pads", "strides")


def _as_conv(call: Call) -> Call:
    """Return a convolution whose windows are the blocks."""
    attrs = {name: call[name] for name in _GEOMETRY} | {"kernel_shape": call["block_shape"]}
    return Call(CONV_2D, attrs, [call.x.with_shape((1, 1, *call["image_shape"]))], call.opset)


def _factors(draw: Draw, number: int, count: int) -> list[int]:
    """Draw `count` small numbers whose product divides `number`."""
    found: list[int] = []
    for _ in range(count):
        found.append(divisor_of(draw, number // prod(found)))
    return found


def _draw_columns(draw: Draw, x: TensorType) -> Drawn:
    count = draw.pick((2, 2, 2, 3))
    blocks, steps = _factors(draw, x.shape[1], count), _factors(draw, x.shape[2], count - 1)
    steps.insert(draw.between(0, count - 1), x.shape[2] // prod(steps))
    strides, dilations = ([draw.pick((1, 1, 2, 3)) for _ in blocks] for _ in range(2))
    pads = [draw.pick((0, 0, 1, 2)) for _ in range(2 * count)]
    drawn = {"strides": strides, "dilations": dilations, "pads": pads}
    attrs = some_of(draw, {name: (tuple(numbers),) for name, numbers in drawn.items()}, 0.5)
    strides, dilations = (attrs.get(name, (1,) * count) for name in ("strides", "dilations"))
    sizes = [
        (steps[at] - 1) * strides[at]
        + (blocks[at] - 1) * dilations[at]
        + draw.between(1, strides[at])
        - sum(attrs.get("pads", ())[at::count])
        for at in range(count)
    ]
    return attrs | {"image_shape": tuple(sizes), "block_shape": tuple(blocks)}, [x]


def _columns_require(call: Call) -> Conditions:
    count = len(call["image_shape"])
    yield 1 < count == len(call["block_shape"])
    yield from (size > 0 for size in call["image_shape"])
    for name in _GEOMETRY:
        yield call[name] is None or len(call[name]) == count * (1 + (name == "pads"))
    axes = sweeps(conv := _as_conv(call))
    yield from window_requires(conv, axes)
    yield call.x.shape[1] % _block_size(call) == 0
    yield call.x.shape[2] == prod(axis.steps for axis in axes)


def _block_size(call: Call) -> Dim:
    return prod(call["block_shape"])


def _folded(call: Call, x: Any) -> Any:
    axes = sweeps(_as_conv(call))
    batch, channels, *sizes = shape = call.outputs[0].shape
    # What falls on the padding goes to one more pixel, which is dropped.
    pixels = windows(np.arange(prod(sizes)).reshape(1, 1, *sizes), axes, prod(sizes)).ravel()
    image = np.zeros((batch, channels, prod(sizes) + 1), x.dtype)
    places: Any = np.s_[:, :, pixels]
    np.add.at(image, places, x.reshape(batch, channels, -1))
    return image[..., :-1].reshape(shape)


def _unpooled_shape(call: Call) -> Shape:
    sizes = call.x.shape[2:]
    count = len(sizes)
    strides, pads = call["strides"] or (1,) * count, call["pads"] or (0,) * (2 * count)
    return call.x.shape[:2] + tuple(
        (size - 1) * strides[at] + call["kernel_shape"][at] - pads[at] - pads[at + count]
        for at, size in enumerate(sizes)
    )


def _draw_unpool(draw: Draw, x: TensorType) -> Drawn:
    kernel = tuple([draw.between(1, 3) for _ in x.shape[2:]])
    strides = kernel if draw.chance(0.6) else tuple([draw.between(1, 3) for _ in kernel])
    pads = tuple([draw.between(0, size // 2) for size in kernel * 2])
    attrs = {"kernel_shape": kernel} | some_of(draw, {"strides": (strides,)}, 0.8)
    if draw.chance(0.3):
        attrs["pads"] = pads
    elif draw.chance(0.3):
        attrs["output_shape"] = _unpooled_shape(Call(MAX_UNPOOL, attrs, [x], draw.opset))
    return attrs, [x, TensorType(I64, x.shape)]


def _unpool_requires(call: Call) -> Conditions:
    for name, each in (("kernel_shape", 1), ("strides", 1), ("pads", 2)):
        yield call[name] is None or len(call[name]) == each * (call.x.rank - 2)
    yield from same_shape(call.inputs[1].shape, call.x.shape)
    # As in pooling, no window holds only padding.
    yield from map(lt, call["pads"] or (), call["kernel_shape"] * 2)
    shape = _unpooled_shape(call)
    for size, pooled in zip(shape[2:], call.x.shape[2:], strict=True):
        yield size >= pooled
    if call["output_shape"] is not None:
        # For another shape, ONNX's text counts the indices in it, and its tests in the usual one.
        yield call["pads"] is None
        yield from same_shape(call["output_shape"], shape)


def _are_from_pooling(call: Call, indices: Array) -> bool:
    """Whether the indices are distinct, and each is in its own channel."""
    rows = np.sort(indices.reshape(prod(call.x.shape[:2]), -1))
    channels = rows // prod(call.outputs[0].shape[2:])
    return bool(np.diff(rows).all() and (channels == np.arange(len(rows))[:, None]).all())


def _unpool_domain(call: Call) -> Domain:
    area = prod(call.outputs[0].shape[2:])

    def fit(indices: Array) -> Array:
        if _are_from_pooling(call, indices):
            return indices
        rows = indices.reshape(prod(call.x.shape[:2]), -1)
        spread = (rows[:, :1] + np.arange(rows.shape[1]) * (area // rows.shape[1])) % area
        return np.asarray(spread + area * np.arange(len(rows))[:, None]).reshape(indices.shape)

    return Domain(0, call.outputs[0].size - 1, fit=fit)


def _unpool(call: Call, x: BoundedValue, indices: BoundedValue) -> BoundedValue:
    places = indices_within(indices, 0, call.outputs[0].size - 1)
    if not _are_from_pooling(call, places):
        raise Undefined("indices that no pooling gives")

    def placed(data: Array) -> Array:
        result = np.zeros(call.outputs[0].shape)
        result.flat[places.ravel()] = data.ravel()
        return result

    return moved(placed, x)


MAX_UNPOOL = define(
    "MaxUnpool",
    since=11,
    dtypes=FLOATS,
    ranks=range(3, 6),
    operands=(
        Operand("x"),
        Operand("indices", _unpool_domain, traps=True),
        StaticOperand("output_shape"),
    ),
    attrs=dict.fromkeys(("kernel_shape", "strides", "pads", "output_shape")),
    sizes={"kernel_shape": 1, "pads": 0, "strides": 1, "output_shape": 1},
    role_overrides={"output_shape": Role.SHAPE},
    draw=_draw_unpool,
    requires=_unpool_requires,
    infer=lambda call: call.x.with_shape(_unpooled_shape(call)),
    bounds=_unpool,
    selects=True,
)

OPS = (
    define(
        "Col2Im",
        since=18,
        dtypes=NUMBERS,
        ranks=range(3, 4),
        operands=(Operand("x"), StaticOperand("image_shape"), StaticOperand("block_shape")),
        attrs=dict.fromkeys((*_GEOMETRY, "image_shape", "block_shape")),
        sizes={"dilations": 1, "pads": 0, "strides": 1, "image_shape": 1, "block_shape": 1},
        role_overrides=dict.fromkeys(_GEOMETRY),
        draw=_draw_columns,
        requires=_columns_require,
        infer=lambda call: call.x.with_shape(
            (call.x.shape[0], call.x.shape[1] // _block_size(call), *call["image_shape"])
        ),
        reference=_folded,
        bounds=summing(_block_size),
        algebra=sum_of(_block_size),
        traits=lambda call: [*window_traits(call), f"{len(call['image_shape'])} spatial axes"],
        weight=4,
    ),
    MAX_UNPOOL,
)
