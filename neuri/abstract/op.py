"""The operator record, and a Call: one use of a record with attributes and operand types."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BF16, I64, DType
from neuri.abstract.graph import InvalidGraph
from neuri.abstract.intervals import Value
from neuri.abstract.tensor import MAX_RANK, Dim, TensorType

Attrs: TypeAlias = dict[str, Any]
# Attributes, and the type of each data operand: None for an omitted one.
Drawn: TypeAlias = tuple[Attrs, list[Any]]
# Bools on ints, Terms while z3 is choosing.
Conditions: TypeAlias = Iterable[Any]
# (call, *operand Values) -> the Value of the output, or a list for several.
Rule: TypeAlias = Callable[..., Any]


_COMMON = tuple(dtype for dtype in ALL if dtype is not BF16)
# The model formats, and the dtypes that each is written with.
FORMAT_DTYPES = {"onnx": _COMMON, "torch": ALL, "tensorflow": _COMMON}


class Domain(NamedTuple):
    """The values on which an operator is worth testing."""

    low: float
    high: float
    nonzero: bool = False
    whole: bool = False


class Operand(NamedTuple):
    """A data operand."""

    name: str
    domain: Callable[["Call"], Domain | None] | None = None
    # Real models hold a constant here, and a compiler may support nothing else.
    usually_constant: bool = False
    # An integer outside the domain is an error at run time, not just an unknown result.
    traps: bool = False


class Param(NamedTuple):
    """An operand whose value decides shapes. The record reads it as an attribute."""

    name: str
    dtype: DType = I64
    # Before this opset it is an attribute in ONNX too.
    since: int = 0


class Spelling(NamedTuple):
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


def _alone(draw: Draw, x: TensorType) -> Drawn:
    return {}, [x]


def _like_first(call: "Call") -> TensorType:
    return call.x


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """All that the project knows about an operator. The semantics are ONNX's."""

    name: str
    # Empty for an operator that ONNX lacks.
    onnx: str
    # The first opset with these semantics.
    since: int = 7
    # The dtypes and ranks of operand number `lead`.
    dtypes: tuple[DType, ...]
    ranks: range = range(MAX_RANK + 1)
    lead: int = 0
    # Dtypes, besides bfloat16, that only a framework has.
    beyond_onnx: tuple[DType, ...] = ()
    # In ONNX's order. The last one repeats if the operator is variadic.
    operands: tuple[Operand | Param, ...] = (Operand("x"),)
    # Each attribute and Param, with its default or None.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # Attributes that z3 may change, each with its least value. A smaller entry is a marker, like
    # Reshape's -1, and stays as drawn.
    sizes: Mapping[str, int] = field(default_factory=dict)
    # Further names that a patch can read from `self`.
    aliases: Mapping[str, Callable[["Call"], Any]] = field(default_factory=dict)

    # Propose a use of the existing tensor `x`, on plain ints. The returned types hold the very
    # object `x` where it is to be connected. None gives up.
    draw: Callable[[Draw, TensorType], Drawn | None] = _alone
    # `requires`, `infer` and `work` must hold for Terms as well as ints.
    requires: Callable[["Call"], Conditions] = lambda call: ()
    infer: Callable[["Call"], TensorType | list[TensorType]] = _like_first
    # Arithmetic steps per output element.
    work: Callable[["Call"], Dim] | None = None
    # `requires` is complete for operands of any rank, so they need not have the drawn shape.
    any_shapes: bool = False

    # (call, *operand arrays) -> array, or a list for several outputs.
    reference: Callable[..., Any]
    bounds: Rule
    # (call, *operand Values) -> masks of the operands' elements that have no single derivative.
    kinks: Rule = lambda call, *values: ()

    # Kinds of use that a compiler may lack, besides dtype, rank and string attributes.
    traits: Callable[["Call"], Iterable[str]] = lambda call: ()
    # How often it is drawn, relative to the others.
    weight: int = 2
    spellings: Mapping[str, Spelling] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The ONNX type, else the name."""
        return self.onnx or self.name

    def dtypes_in(self, formats: Iterable[str]) -> tuple[DType, ...]:
        """Those in which every one of the formats can express it."""
        dtypes = self.dtypes
        for name in formats:
            if not (self.onnx if name == "onnx" else name in self.spellings):
                return ()
            lacking = self.beyond_onnx if name == "onnx" else self.spellings[name].lacks
            dtypes = tuple(d for d in dtypes if d in FORMAT_DTYPES[name] and d not in lacking)
        return dtypes

    @cached_property
    def params(self) -> tuple[Param, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Param))

    @cached_property
    def _data(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Operand))

    def operand(self, index: int) -> Operand:
        """The data operand at `index`, Params not counted."""
        return self._data[min(index, len(self._data) - 1)]


class Call:
    """An operator with its attributes and Params (`call["axis"]`) and its data operands' types."""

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
        """The type of the leading operand."""
        return self.inputs[self.op.lead]

    @property
    def outputs(self) -> list[TensorType]:
        if self._outputs is None:
            inferred = self.op.infer(self)
            self._outputs = inferred if isinstance(inferred, list) else [inferred]
        return self._outputs

    def validate(self) -> None:
        """Raise InvalidGraph unless a call that came from a file is one that the record covers."""
        op = self.op
        try:
            valid = self.x.dtype in op.dtypes and self.x.rank in op.ranks and all(op.requires(self))
            tensors = filter(None, (*self.inputs, *self.outputs)) if valid else ()
            valid = valid and all(dim > 0 for tensor in tensors for dim in tensor.shape)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            valid = False
        if not valid:
            types = ", ".join(map(str, self.inputs))
            raise InvalidGraph(f"{op.name} does not take {types} with {self.attrs}")

    def apply(self, *arrays: Any) -> Any:
        return self.op.reference(self, *arrays)

    def evaluate(self, values: Sequence[Value | None]) -> list[Value]:
        """Compute the outputs and their intervals. Call it with NumPy's warnings off."""
        result = self.op.bounds(self, *values)
        return result if isinstance(result, list) else [result]

    def expressible(self, format_name: str) -> Conditions:
        yield self.x.dtype in self.op.dtypes_in([format_name])
        if format_name in self.op.spellings:
            yield from self.op.spellings[format_name].requires(self)

    def spell(self, text: str | Callable[..., str], names: Sequence[str | None]) -> str:
        """Fill in a Spelling's text."""
        if callable(text):
            return text(self, *names)
        return text.format(*names, **{**self.op.attrs, **self.attrs})
