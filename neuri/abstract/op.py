"""The operator record, and a Call: one use of a record with attributes and operand types."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from neuri.abstract.algebra import Algebra
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, I64, DType
from neuri.abstract.graph import InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.nonfinite import NonFiniteSupport, needed, resolve_nonfinite
from neuri.abstract.onnx_schema import Schema, schema
from neuri.abstract.roles import DEFAULT_ROLES, Role
from neuri.abstract.tensor import MAX_RANK, Array, Dim, TensorType

Attrs: TypeAlias = dict[str, Any]
# Attributes, and the type of each data operand: None for an omitted one.
Drawn: TypeAlias = tuple[Attrs, list[Any]]
# Bools on ints, Terms while z3 is choosing.
Conditions: TypeAlias = Iterable[Any]
# A function of (call, *operand BoundedValues).
Rule: TypeAlias = Callable[..., Any]

# What a record raises when a file gives it operands or attributes of the wrong kind.
MISUSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


# Attributes that only a Call has: the number of its node's outputs, the dtype of its flexible
# StaticOperands, and the size of its result that the operands' values decide.
RESULTS, PARAM_DTYPE, COUNT = OF_A_CALL = "results", "param_dtype", "count of elements"


class ForbiddenValue(InvalidGraph, Undefined):
    """An operand has a value that ONNX forbids, so the model is invalid and has no result."""


class Domain(NamedTuple):
    """The values on which an operator is worth testing."""

    low: float
    high: float
    nonzero: bool = False
    whole: bool = False
    # Turns any indices within the range into valid ones, and leaves valid ones as they are.
    fit: Callable[[Array], Array] | None = None


class Operand(NamedTuple):
    """A data operand."""

    name: str
    domain: Callable[["Call"], Domain | None] | None = None
    # Real models hold a constant here, and a compiler may support nothing else.
    usually_constant: bool = False
    # An integer outside the domain is an error at run time, not just an unknown result.
    traps: bool = False
    # For an operator that `onnx.defs` does not describe: its dtypes, if they are not those of the
    # primary input, and whether there may be any number of it.
    dtypes: tuple[DType, ...] = ()
    repeats: bool = False


class StaticOperand(NamedTuple):
    """An operand whose value decides shapes. The record reads it as an attribute."""

    name: str
    dtype: DType = I64
    # Before this opset it is an attribute in ONNX too.
    since: int = 0
    # It may have another dtype, which the Call then holds as PARAM_DTYPE.
    flexible: bool = False


class Lowering(NamedTuple):
    """An operator as a source expression in a framework."""

    # A format string over operand names and attributes, or (call, *operand names) -> str.
    text: str | Callable[..., str]
    # What a call must satisfy where the framework expresses only part of the operator.
    requires: Callable[["Call"], Conditions] = lambda call: ()
    # Dtypes for which the framework has no kernel.
    lacks: tuple[DType, ...] = ()
    # A statement, written as `text` is, that leaves the result in the first operand.
    in_place: str | Callable[..., str] | None = None
    # Whether the result shares the first operand's memory: always, or None for sometimes.
    view: bool | None = False
    # It takes a Python number, or a narrower dtype, for one of its two operands.
    promotes: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """All that the project knows about an operator. The semantics are ONNX's."""

    name: str
    # Empty for an operator that ONNX lacks.
    onnx: str
    # Empty for ONNX's standard operators.
    domain: str = ""
    # The first opset with these semantics.
    since: int = 7
    # The dtypes and ranks of operand `primary_input`, or of the result if there is no data operand.
    dtypes: tuple[DType, ...]
    ranks: range = range(MAX_RANK + 1)
    primary_input: int = 0
    # In ONNX's order. The last one repeats if the operator is variadic.
    operands: tuple[Operand | StaticOperand, ...] = (Operand("x"),)
    # Each attribute and StaticOperand, with its default or None.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # Attributes that z3 may change, each with its least value. A smaller entry is a marker, like
    # Reshape's -1, and stays as drawn.
    sizes: Mapping[str, int] = field(default_factory=dict)
    # Further names that a patch can read from `self`.
    aliases: Mapping[str, Callable[["Call"], Any]] = field(default_factory=dict)

    # Proposes a call on the existing tensor `x`, with plain ints as sizes, or returns None. The
    # operand types hold the object `x` itself wherever it is to be connected.
    draw: Callable[[Draw, TensorType], Drawn | None] = lambda draw, x: ({}, [x])
    # `requires`, `infer` and `work` must hold for Terms as well as ints.
    requires: Callable[["Call"], Conditions] = lambda call: ()
    infer: Callable[["Call"], TensorType | list[TensorType]] = lambda call: call.x
    # Arithmetic steps per output element.
    work: Callable[["Call"], Dim] | None = None
    # Says which of ONNX's rules the operands' values break, or returns "".
    forbidden: Rule | None = None
    # `requires` is complete for operands of any rank, so they need not have the drawn shape.
    any_shapes: bool = False

    # (call, *operand arrays) -> array, or a list for several outputs.
    reference: Callable[..., Any]
    # Returns a BoundedValue, or a list for several outputs.
    bounds: Rule
    # `bounds` applies other records, through `Call.evaluate_statement`.
    is_composite: bool = False
    # Ordinary operands may leave many elements of a result undefined. The rest are worth testing.
    may_be_partly_undefined: bool = False
    elementwise: bool = False
    # (call, *operand BoundedValues) -> its sums and products, if a compiler can regroup them.
    algebra: Callable[..., Algebra | None] | None = None
    # A result's elements are its operands', up to a sign or a slope, so a factor can move past it.
    selects: bool = False
    # For quantising and dequantising: returns the scale, shaped to broadcast with the tensor.
    step_size: Rule | None = None
    takes: NonFiniteSupport = NonFiniteSupport.FINITE
    # Returns a mask of the results that implementations differ on, given infinities or NaN.
    implementation_defined: Rule = lambda call, *values: False
    # Whether a call with an empty tensor has a defined result. None if no such call has.
    empty: Callable[["Call"], bool] | None = None
    # Returns a mask for each operand, of the elements at which there is no single derivative.
    nondifferentiable: Rule = lambda call, *values: ()
    # Returns the factor by which terms that cancel in the backward formula may exceed the
    # incoming gradient.
    grad_scale: Rule = lambda call, *values: 1.0
    # Kinds of use that a compiler may lack, besides dtype, rank and string attributes.
    traits: Callable[["Call"], Iterable[str]] = lambda call: ()
    # How often it is drawn, relative to the others.
    weight: int = 2
    lowerings: Mapping[str, Lowering] = field(default_factory=dict)
    # Returns the ONNX nodes that one node is written as, each with its ONNX type as `op`.
    expansion: Callable[["Call", Node], list[Node]] | None = None
    # So many of its ONNX outputs, after the first, stay unnamed.
    skipped_results: int = 0
    # If the operands' values decide a size: returns that axis of the first result.
    counted_axis: Callable[["Call"], int] | None = None

    # The attributes whose role is not the one in DEFAULT_ROLES. None is for no role.
    role_overrides: Mapping[str, Role | None] = field(default_factory=dict)
    # It only moves or selects data, and the reducer should try a Reshape in its place.
    reshape_like: bool = False
    # Shape inference leaves a size of its result open, even where the operands are constants.
    has_open_size: bool = False
    # It stands for a node of a user's model that the catalogue lacks.
    is_opaque: bool = False
    # Its nodes hold a PyTorch expression, and only eager mode knows their results.
    is_recorded: bool = False

    @property
    def kind(self) -> str:
        """The ONNX type, or else the name."""
        return self.onnx or self.name

    def role(self, attr: str) -> Role | None:
        return self.role_overrides.get(attr, DEFAULT_ROLES.get(attr))

    def attr_with(self, role: Role) -> str:
        """Return the name of the first attribute with this role, or "" if there is none."""
        return next((name for name in self.attrs if self.role(name) is role), "")

    @cached_property
    def _schemas(self) -> dict[int, Schema | None]:
        return {}

    def schema(self, opset: int) -> Schema | None:
        """Return ONNX's schema, with the StaticOperands moved from the inputs to the attributes."""
        if opset not in self._schemas:
            found = schema(self.onnx, opset) if self.onnx and self.since <= opset else None
            if (self.domain or self.expansion) and self.since <= opset:
                found = self._own_schema()
            elif found:
                slots = list(enumerate(self.slots(opset)[: len(found.inputs)]))
                static = [slot.name for _, slot in slots if isinstance(slot, StaticOperand)]
                data = [at for at, slot in slots if isinstance(slot, Operand)]
                # ONNX does not list what a body captures as inputs, and allows any dtype there.
                captures = len(data) <= self.primary_input and not self.is_source
                inputs = tuple(found.inputs[at] for at in data)
                variables = tuple(found.variables[at] for at in data)
                found = found._replace(
                    attrs=found.attrs | {*static, *OF_A_CALL},
                    inputs=(*inputs, frozenset(ALL)) if captures else inputs,
                    variables=(*variables, "") if captures else variables,
                    most=sys.maxsize if captures else found.most - len(static),
                )
            self._schemas[opset] = found
        return self._schemas[opset]

    def _own_schema(self) -> Schema:
        return Schema(
            self.since,
            frozenset({*self.attrs, *OF_A_CALL}),
            tuple(frozenset(operand.dtypes or self.dtypes) for operand in self._data),
            (frozenset(ALL),),
            tuple(operand.name if operand.dtypes else "T" for operand in self._data),
            sys.maxsize if self._data[-1].repeats else len(self._data),
        )

    def slots(self, opset: int) -> list[Operand | StaticOperand]:
        return [slot for slot in self.operands if isinstance(slot, Operand) or slot.since <= opset]

    @cached_property
    def is_source(self) -> bool:
        return not self._data

    @cached_property
    def params(self) -> tuple[StaticOperand, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, StaticOperand))

    @cached_property
    def _data(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Operand))

    def operand(self, index: int) -> Operand:
        """The data operand at `index`, StaticOperands not counted."""
        data = self._data
        return data[index] if index < len(data) else data[-1]


class Call:
    """An operator with its attributes and StaticOperands (`call["axis"]`), and its input types."""

    __slots__ = ("_outputs", "attrs", "inputs", "op", "opset")

    def __init__(self, op: Op, attrs: Attrs, inputs: Sequence[Any], opset: int) -> None:
        self.op = op
        self.attrs = attrs
        self.inputs = inputs
        self.opset = opset
        self._outputs: list[TensorType] | None = None

    def __getitem__(self, name: str) -> Any:
        return self.attrs[name] if name in self.attrs else self.op.attrs[name]

    @property
    def x(self) -> TensorType:
        """The type of the primary input, or else of the result."""
        return self.inputs[self.op.primary_input] if self.inputs else self.outputs[0]

    @property
    def axis(self) -> int:
        """The attribute `axis`, counted from the front."""
        return self["axis"] % self.x.rank

    @property
    def axis_size(self) -> Dim:
        return self.x.shape[self["axis"]]

    @property
    def outputs(self) -> list[TensorType]:
        if self._outputs is None:
            inferred = self.op.infer(self)
            self._outputs = inferred if isinstance(inferred, list) else [inferred]
        return self._outputs

    def is_valid(self) -> bool:
        """Check a call that the record did not draw itself."""
        op = self.op
        # With no input, `x` would be inferred from itself. An opaque node stores its result types.
        if not self.inputs and not op.is_source and op.primary_input >= 0:
            return False
        try:
            if self.x.dtype not in op.dtypes or self.x.rank not in op.ranks:
                return False
            if not (all(op.requires(self)) and self.operands_agree()):
                return False
            tensors = filter(None, (*self.inputs, *self.outputs))
            least = min([dim for tensor in tensors for dim in tensor.shape], default=1)
            return least > 0 or (least == 0 and bool(op.empty and op.empty(self)))
        except MISUSE:
            return False

    def operands_agree(self) -> bool:
        """Check the number of operands, and that those of one type variable share a dtype."""
        if (found := self.op.schema(self.opset)) is None:
            return True
        dtypes: dict[str, DType] = {}
        for index, tensor in enumerate(self.inputs):
            name = found.variables[min(index, len(found.variables) - 1)]
            if name and tensor and dtypes.setdefault(name, tensor.dtype) is not tensor.dtype:
                return False
        return len(self.inputs) <= found.most

    def validate(self) -> None:
        if not self.is_valid():
            types = ", ".join(map(str, self.inputs))
            raise InvalidGraph(f"{self.op.name} does not take {types} with {self.attrs}")

    def measured(self, values: Sequence[BoundedValue | None]) -> "Call":
        """Return the call with the size that its operands' values decide, if there is one."""
        if not self.op.counted_axis:
            return self
        try:
            count = self.op.bounds(self, *values)[0].ref.shape[self.op.counted_axis(self)]
        except Undefined as error:
            raise InvalidGraph(f"{self.op.kind} has a size that is not exactly known") from error
        return Call(self.op, self.attrs | {COUNT: count}, self.inputs, self.opset)

    def apply(self, *arrays: Any) -> Any:
        return self.op.reference(self, *arrays)

    def evaluate(self, values: Sequence[BoundedValue | None]) -> list[BoundedValue]:
        """Compute the outputs and their intervals. Call it with NumPy's warnings off."""
        op = self.op
        if op.forbidden and (broken := op.forbidden(self, *values)):
            raise ForbiddenValue(f"{op.kind} has {broken}, which ONNX forbids")
        is_empty = 0 in self.outputs[0].shape and all(0 in y.shape for y in self.outputs)
        if is_empty and not op.counted_axis:
            self._check_traps(values)
            return [
                BoundedValue.finite(dtype, np.zeros(shape, dtype.numpy))
                for dtype, shape in self.outputs
            ]
        result = op.bounds(self, *values)
        results = result if isinstance(result, list) else [result]
        for value in values if op.takes else ():
            if value is not None and value.special is not None and self.takes(values):
                unsettled = op.implementation_defined(self, *values)
                return resolve_nonfinite(self.apply, values, results, op.elementwise, unsettled)
        return results

    def evaluate_statement(
        self, statement: "Call", values: Sequence[BoundedValue | None]
    ) -> Sequence[BoundedValue]:
        """Evaluate a statement of this call's body. A subclass may bound it in another way."""
        return statement.evaluate(values)

    def _check_traps(self, values: Sequence[BoundedValue | None]) -> None:
        """Raise Undefined for a bad divisor or index, which may trap even if no element uses it."""
        for index, value in enumerate(values):
            operand = self.op.operand(index)
            domain = operand.domain(self) if operand.traps and operand.domain else None
            if domain and value is not None and value.dtype.is_integer:
                is_zero = (value.lo <= 0) & (value.hi >= 0) & domain.nonzero
                if (is_zero | (value.lo < domain.low) | (value.hi > domain.high)).any():
                    raise Undefined(f"a {operand.name} out of range")

    def takes(self, values: Sequence[BoundedValue | None]) -> bool:
        """Whether the operator's result is defined on the infinities and NaN in `values`."""
        return all(needed(value) <= self.op.takes for value in values if value is not None)

    def conforms(self) -> bool:
        """Whether ONNX allows the call's attributes and dtypes at its opset."""
        found = self.op.schema(self.opset)
        if found is None or not found.attrs.issuperset(self.attrs):
            return False
        for tensors, slots in ((self.inputs, found.inputs), (self.outputs, found.outputs)):
            last = len(slots) - 1
            for index, tensor in enumerate(tensors):
                if tensor and tensor.dtype not in slots[index if index < last else last]:
                    return False
        return True

    def lowerable(self, framework: str) -> Conditions:
        """Yield the conditions under which the operator's lowering can write this call."""
        lowering = self.op.lowerings.get(framework)
        yield lowering is not None and self.x.dtype not in lowering.lacks
        yield self.x.dtype in self.op.dtypes
        yield all(0 not in tensor.shape for tensor in filter(None, (*self.inputs, *self.outputs)))
        if lowering:
            yield from lowering.requires(self)

    def emit(self, text: str | Callable[..., str], names: Sequence[str | None]) -> str:
        """Fill in a Lowering's text."""
        if callable(text):
            return text(self, *names)
        return text.format(*names, **{**self.op.attrs, **self.attrs})
