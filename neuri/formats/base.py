"""The Format record: all that the rest of the package knows about a type of model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import DType
from neuri.abstract.graph import DEFAULT_ORACLE, Case, Graph, Node
from neuri.abstract.op import Call, Conditions, Op
from neuri.abstract.program_result import Variant
from neuri.abstract.usage import Usage
from neuri.abstract.writes import Write


class WriteOptions(NamedTuple):
    gradients: bool = False
    # Whether the model may write to its inputs.
    writes_inputs: bool = False
    # For a back end that takes whole programs: how eager mode is to run one.
    variant: Variant | None = None


class Program(NamedTuple):
    """A graph, written in a format."""

    # What a back end's `compile` takes.
    model: Any
    writes: Sequence[Write] = ()
    # The tensors whose gradients a run returns, in order.
    gradients: Sequence[str] = ()
    # The bfloat16 outputs that the model itself casts to float32.
    as_float32: Sequence[str] = ()


class ModelScript(NamedTuple):
    """A format's part of a reproducer."""

    imports: str
    # They define what a back end's Script sees.
    statements: str
    # An expression for the model as `compile` takes it, and statements that it needs besides.
    argument: str
    argument_setup: str = ""
    argument_imports: str = ""
    # The inputs to trace with, if the format is traced.
    example: Mapping[str, Any] | None = None
    # For a script that returns the framework's tensors: lines that make an array of the tensor
    # `actual`, and the expression for a dtype, with `{}` for its name.
    to_array: str = ""
    dtype: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """A type of model, as `model.type` and `Backend.formats` name it."""

    name: str

    # What it can express.
    dtypes: tuple[DType, ...]
    # The dtypes of an operator's primary input, at any of the opsets.
    op_dtypes: Callable[[Op, tuple[int, ...]], tuple[DType, ...]]
    # What a call must satisfy to be written.
    requires: Callable[[Call], Conditions] = lambda call: ()
    # Whether it has the whole of each operator at each opset, and not some uses of the newest.
    has_opsets: bool = False
    has_dynamic_shapes: bool = False
    # Whether an operand that decides a shape may be an input or a result.
    has_run_time_shapes: bool = False
    # Whether empty tensors, infinities and NaN mean what the catalogue says.
    has_edge_values: bool = False
    # Whether it promises that unsigned arithmetic wraps around.
    wraps: bool = True
    has_gradients: bool = False
    has_recorded_calls: bool = False
    # Whether a model is compiled by tracing it on example inputs.
    is_traced: bool = False

    # Writing. `write` and `check` raise InvalidGraph.
    write: Callable[[Case, WriteOptions], Program]
    check: Callable[[Any], None]
    # The case with tensor names that the format allows, and what each changed one was before.
    rename: Callable[[Case], tuple[Case, dict[str, str]]] = lambda case: (case, {})
    # A model's files, by name, each with the function that gives its content.
    files: Mapping[str, Callable[[Any], bytes]]
    script: Callable[[Any, Graph], ModelScript]
    # What the format's users call a node, if that is not its ONNX type.
    call_name: Callable[[Graph, Node], str] = lambda graph, node: ""

    # Running. `eager` is the back end that runs a model with no compiler, if there is one.
    compiler: str
    eager: str = ""
    oracle: str = DEFAULT_ORACLE
    # For a framework's own kinds of file that only some back ends take: those, the default first.
    file_backends: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether the eager back end can export such a file as ONNX.
    exports_onnx: bool = False

    # Generating and reducing.
    add_idioms: Callable[[Graph, Draw], Graph] = lambda graph, draw: graph
    # The uses that a model leaves out when it is meant for no back end in particular.
    usually_unsupported: Callable[[], Iterable[Usage]] = tuple
    # Whether a call is written channels-last, and so ends in a transpose that may be the fault.
    ends_in_transpose: Callable[[Call], bool] = lambda call: False
