"""Constructors that make the common operator record a line or two."""

from collections.abc import Callable, Mapping, Sequence
from operator import eq
from typing import Any

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS, I32, I64, DType
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.nonfinite import NonFiniteSupport
from neuri.abstract.op import (
    PARAM_DTYPE,
    Attrs,
    Call,
    Conditions,
    Domain,
    Drawn,
    Lowering,
    Op,
    Operand,
    Rule,
)
from neuri.abstract.smt_term import choose
from neuri.abstract.tensor import MAX_RANK, Shape, TensorType

LoweringLike = Lowering | str | Callable[..., str] | None


def _reference_of(bounds: Rule) -> Callable[..., Any]:
    def reference(call: Call, *arrays: Any) -> Any:
        pairs = zip(call.inputs, arrays, strict=True)
        values = [tensor and BoundedValue.exactly(tensor.dtype, x) for tensor, x in pairs]
        result = bounds(call, *values)
        return [value.ref for value in result] if isinstance(result, list) else result.ref

    return reference


def define(
    onnx: str, *, name: str = "", torch: LoweringLike = None, tf: LoweringLike = None, **fields: Any
) -> Op:
    """Make a record named `core.<name>`, or after its ONNX type.

    With no `reference`, the `bounds` rule must compute the reference value itself.
    """
    if "reference" not in fields:
        fields["reference"] = _reference_of(fields["bounds"])
    lowerings = {
        framework: given if isinstance(given, Lowering) else Lowering(given)
        for framework, given in (("torch", torch), ("tensorflow", tf))
        if given is not None
    }
    return Op(name=f"core.{name or onnx}", onnx=onnx, lowerings=lowerings, **fields)


def always(call: Call) -> bool:
    return True


def ranks_from(low: int) -> range:
    return range(low, MAX_RANK + 1)


def single(*numbers: float) -> tuple[float, ...]:
    """Round to float32, in which ONNX stores float attributes."""
    return tuple(np.float32(number).item() for number in numbers)


def within(low: float, high: float, nonzero: bool = False) -> Callable[[Call], Domain]:
    domain = Domain(low, high, nonzero)
    return lambda call: domain


def constant(name: str, domain: Callable[[Call], Domain] | None = None) -> Operand:
    return Operand(name, domain, usually_constant=True)


def some_of(draw: Draw, choices: Mapping[str, Sequence[Any]], share: float = 0.6) -> Attrs:
    """Set some attributes and omit the rest, since compilers get defaults wrong too."""
    return {name: draw.pick(options) for name, options in choices.items() if draw.chance(share)}


def some_axis(draw: Draw, x: TensorType, share: float) -> Attrs:
    return some_of(draw, {"axis": (draw.axis(x.rank),)}, share)


ELEMENTWISE: dict[str, Any] = {"elementwise": True, "takes": NonFiniteSupport.NAN, "empty": always}
# For an operator that only moves elements.
MOVES: dict[str, Any] = {"takes": NonFiniteSupport.NAN, "empty": always, "selects": True}


def unary(
    onnx: str,
    function: Callable[..., Any],
    bounds: Rule,
    dtypes: tuple[DType, ...] = FLOATS,
    *,
    domain: Callable[[Call], Domain] | None = None,
    choices: Mapping[str, Sequence[Any]] | None = None,
    **fields: Any,
) -> Op:
    """An elementwise `function(x, **attributes)`. An attribute's first choice is its default."""
    options = choices or {}
    return define(
        onnx,
        dtypes=dtypes,
        operands=(Operand("x", domain),),
        attrs={name: values[0] for name, values in options.items()},
        draw=lambda draw, x: (some_of(draw, options), [x]),
        reference=lambda call, x: function(x, **{name: call[name] for name in options}),
        bounds=bounds,
        **(ELEMENTWISE | fields),
    )


def on_axes(
    onnx: str, reference: Callable[..., Any], bounds: Rule, dtypes: tuple[DType, ...], **fields: Any
) -> Op:
    """An operator that works along axes, and so takes no scalar."""
    fields.setdefault("ranks", ranks_from(1))
    return define(onnx, dtypes=dtypes, reference=reference, bounds=bounds, **fields)


def broadcast(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if len(shape) > len(result):
            result, shape = shape, result
        extra = len(result) - len(shape)
        pairs = zip(result[extra:], shape, strict=True)
        result = (*result[:extra], *[a if a is b else choose(a == 1, b, a) for a, b in pairs])
    return result


def broadcastable(*shapes: Shape) -> Conditions:
    for index, first in enumerate(shapes):
        for second in shapes[:index]:
            for a, b in zip(reversed(first), reversed(second), strict=False):
                if a is not b:
                    yield (a == b) | (a == 1) | (b == 1)


def same_shape(shape: Shape, other: Shape) -> Conditions:
    yield len(shape) == len(other)
    yield from map(eq, shape, other)


def stretches_to(shape: Shape, target: Shape) -> Conditions:
    """Require ONNX's unidirectional broadcasting."""
    yield len(shape) <= len(target)
    for a, b in zip(reversed(shape), reversed(target), strict=False):
        yield (a == b) | (a == 1)


def partner_shape(draw: Draw, shape: Shape, enlarge: bool = True) -> Shape:
    """Draw a shape that broadcasts with `shape`."""
    if draw.chance(0.35):
        return shape
    rank = len(shape)
    if draw.chance(0.15):
        return (1,) * draw.rank(0, min(rank + enlarge, MAX_RANK))
    wanted = draw.rank(0, min(rank + 1, MAX_RANK) if enlarge else rank)
    dims = [draw.between(1, 3) for _ in range(wanted - rank)]
    for dim in shape[max(rank - wanted, 0) :]:
        if dim == 1:
            dims.append(draw.dim() if enlarge and draw.chance(0.25) else 1)
        else:
            dims.append(1 if draw.chance(0.35) else dim)
    return tuple(dims)


def draw_operands(draw: Draw, x: TensorType, count: int = 2) -> Drawn:
    """Draw operands that broadcast with `x`, and put `x` at any position among them."""
    others = [
        x if draw.chance(0.04) else x.with_shape(partner_shape(draw, x.shape))
        for _ in range(count - 1)
    ]
    others.insert(0 if draw.chance(0.6) else draw.between(0, count - 1), x)
    return {}, others


def broadcasting(
    onnx: str,
    function: Callable[..., Any],
    bounds: Rule,
    dtypes: tuple[DType, ...],
    *,
    result: DType | None = None,
    **fields: Any,
) -> Op:
    """An elementwise `function(*operands)` with NumPy's broadcasting."""
    defaults: dict[str, Any] = {
        "operands": (Operand("a"), Operand("b")),
        "draw": draw_operands,
        "requires": lambda call: broadcastable(*[tensor.shape for tensor in call.inputs]),
        "infer": lambda call: TensorType(
            result or call.x.dtype, broadcast(*[tensor.shape for tensor in call.inputs])
        ),
        "reference": lambda call, *arrays: function(*arrays),
    }
    return define(
        onnx, dtypes=dtypes, bounds=bounds, any_shapes=True, **(ELEMENTWISE | defaults | fields)
    )


def normal_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple([axis % rank for axis in axes])


def valid_axes(axes: Sequence[int], rank: int) -> bool:
    in_range = all(-rank <= axis < rank for axis in axes)
    return in_range and len({axis % rank for axis in axes}) == len(axes)


def present(conditions: Mapping[str, Any]) -> list[str]:
    """Return the traits that hold."""
    return [trait for trait, holds in conditions.items() if holds]


def optional(call: Call, position: int) -> TensorType | None:
    """Return the type of an operand that may be omitted."""
    return call.inputs[position] if position < len(call.inputs) else None


def divisor_of(draw: Draw, number: int) -> int:
    """Draw a small number that divides `number`."""
    return draw.pick([count for count in range(1, 5) if number % count == 0])


def index_dtype(draw: Draw) -> DType:
    return I64 if draw.chance(0.75) else I32


def some_narrow(draw: Draw) -> Attrs:
    """Sometimes choose int32 for an operator's flexible StaticOperands."""
    return {PARAM_DTYPE: I32} if draw.chance(0.12) else {}


def reduced(shape: Shape, axes: tuple[int, ...], keep: int) -> Shape:
    if keep:
        return tuple([1 if axis in axes else dim for axis, dim in enumerate(shape)])
    return tuple([dim for axis, dim in enumerate(shape) if axis not in axes])


def one_axis(call: Call) -> Conditions:
    return [valid_axes([call["axis"]], call.x.rank)]


def replaced(shape: Shape, axis: int, dim: Any) -> Shape:
    dims = list(shape)
    dims[axis] = dim
    return tuple(dims)
