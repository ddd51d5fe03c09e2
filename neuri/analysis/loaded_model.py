"""A model on disk, with the inputs to run it on and what its outputs are judged against."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from neuri.abstract.graph import Case, InvalidGraph, Node
from neuri.abstract.intervals import Undefined
from neuri.abstract.outputs import OutputKind
from neuri.abstract.tensor import Arrays
from neuri.analysis.onnx_import import imported
from neuri.analysis.onnx_reference import OnnxReference
from neuri.analysis.second_opinion import Observer
from neuri.errors import UsageError, unknown
from neuri.formats.inventory.input_sizes import chosen_shapes, fits
from neuri.formats.model_file import ModelFile, with_weights
from neuri.formats.onnx.reader import pinned_inputs
from neuri.formats.storage import case_dir
from neuri.formats.storage.oracle_file import load_inputs, load_oracle
from neuri.generators.values.model_inputs import inputs_for_graph, inputs_for_types
from neuri.generators.values.quality import UNJUDGED, reject_reason
from neuri.ops import get_op
from neuri.ops.opaque import observations
from neuri.oracles.base import Eager, Values
from neuri.oracles.compare import within_intervals
from neuri.oracles.reference import at_sizes_of
from neuri.oracles.registry import oracle_of
from neuri.oracles.verdict import Verdict
from neuri.util import limits
from neuri.util.safe_read import safe_join

# Intervals stay sharp over so many nodes that no generator chose, and say nothing after so many.
_SHARP, _SHALLOW = 12, 60
# One of more bytes than this takes too long to evaluate on several draws.
_LIGHT = 1 << 20


@dataclass
class LoadedModel:
    file: ModelFile
    inputs: Arrays
    # A model with values that no Graph holds has none, and no intervals.
    case: Case | None = None
    values: Values | None = None
    # The outputs in an oracle file, where they and not the intervals decide.
    stored: Arrays | None = None
    # By tensor.
    stored_gradients: Arrays = field(default_factory=dict)
    random_inputs: bool = False
    notes: list[str] = field(default_factory=list)
    # Why the intervals cannot judge it, if they cannot.
    obstacle: str = ""
    # Why nothing can be demanded of a compiler on this program, if that is so.
    undefined: str = ""

    @cached_property
    def is_loose(self) -> bool:
        """Whether its intervals may have grown too wide for its outputs to say much."""
        case, values = self.case, self.values or {}
        if case and case.graph.is_program:
            return False
        if case and not self.file.graph and len(case.graph.nodes) > _SHARP:
            return True
        return bool(
            case and any(reject_reason(values[name]) is UNJUDGED for name in case.graph.outputs)
        )

    @property
    def disputed(self) -> list[str]:
        """The opaque operators on which a runtime differs, and `onnx.reference` is no support."""
        seen = observations(self.case.graph) if self.case else []
        names = [
            name
            for name, each in seen
            if each.opinions.disputed_by and OnnxReference.name not in each.opinions.confirmed_by
        ]
        return list(dict.fromkeys(names))

    @property
    def is_overruled(self) -> bool:
        """Whether an opaque node has other runtimes' results in place of the compiler's."""
        seen = observations(self.case.graph) if self.case else []
        return any(each.opinions.given_by for _, each in seen)

    @property
    def has_unconfirmed_shapes(self) -> bool:
        """Whether an opaque node that the compiler fails on has one other runtime's results."""
        seen = observations(self.case.graph) if self.case else []
        return any(len(each.opinions.given_by) == 1 for _, each in seen)

    @property
    def is_deep(self) -> bool:
        return bool(self.case and len(self.case.graph.nodes) > _SHALLOW and self.is_loose)

    @cached_property
    def _node_names(self) -> dict[str, str]:
        protos = self.file.onnx.graph.node if self.file.onnx else ()
        return {result: proto.name for proto in protos for result in proto.output if proto.name}

    def name_of(self, node: Node) -> str:
        """Return the node's name in the file, or else that of its first result."""
        return self._node_names.get(node.outputs[0], node.outputs[0])

    def label(self, node: Node) -> str:
        return f"{self.name_of(node)} ({get_op(node.op).kind})"


class Runners(NamedTuple):
    """What loading a model may need a framework or a compiler for."""

    # Reads a framework's file of weights.
    read_weights: Callable[[Path], Arrays]
    # Makes what decides the results of an ONNX model's opaque nodes, on some inputs.
    observer: Callable[[Any, Arrays], Observer]
    eager: Eager


class InputKeys(NamedTuple):
    """Where the inputs come from, as the keys of `cmp` and `model.sizes` say."""

    # `auto`, a path or None.
    oracle: str | None
    raw_input: Path | None
    seed: int
    sizes: Mapping[str, Any]


def _check_inputs(file: ModelFile, inputs: Arrays, source: Path) -> None:
    declared = file.inputs
    constants = {tensor.name for tensor in file.onnx.graph.initializer} if file.onnx else set()
    for name in inputs.keys() - declared.keys() - constants:
        raise UsageError(f"{source}: {unknown('model input', name, declared)}")
    for name, port in declared.items():
        if name not in inputs:
            raise UsageError(f"{source} has no value for the model's input {name}")
        data = inputs[name]
        if port.dtype not in ("", data.dtype.name) or not fits(port, data.shape):
            raise UsageError(
                f"{source}: input {name} is {data.dtype} {list(data.shape)}, "
                f"but the model takes {port.describe()}"
            )


def _index_ranges(model: Any) -> dict[str, int]:
    """Find the inputs that pick rows of a table, as token numbers do, with the row count."""
    tables = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    lookups = [node for node in model.graph.node if node.op_type == "Gather"]
    rows = [node for node in lookups if not any(item.i for item in node.attribute)]
    return {node.input[1]: tables[node.input[0]][0] for node in rows if node.input[0] in tables}


def _guessed(file: ModelFile, keys: InputKeys) -> LoadedModel:
    """Draw inputs by their types, and by what their readers need if all nodes are known."""
    shapes, notes = chosen_shapes(list(file.inputs.values()), keys.sizes)
    notes.insert(0, f"the inputs are random, from `seed={keys.seed}`")
    if file.graph and not keys.sizes:
        return LoadedModel(
            file, inputs_for_graph(file.graph, keys.seed), random_inputs=True, notes=notes[:1]
        )
    for name in file.inputs.keys() - shapes.keys():
        raise UsageError(
            f"{file.path} does not state the shape of {name}; give it as in "
            f"`sizes='{{{name}:[1,3,224,224]}}'`, or give inputs with `inputs=`"
        )
    for name, shape in shapes.items():
        limits.check_tensor(f"the input {name} of {file.path}", shape)
    total = sum(map(prod, shapes.values()))
    limits.check(file.path, total, "elements in all", limits.ALL_ELEMENTS)
    types = {name: (port.dtype or "float32", shapes[name]) for name, port in file.inputs.items()}
    inputs = inputs_for_types(types, keys.seed, _index_ranges(file.onnx) if file.onnx else {})
    inputs |= pinned_inputs(file.onnx) if file.onnx else {}
    with contextlib.suppress(InvalidGraph):
        if file.onnx and file.onnx.ByteSize() < _LIGHT and len(file.onnx.graph.node) <= _SHALLOW:
            graph = imported(file.onnx, inputs, lenient=True)[0].graph
            inputs = inputs_for_graph(graph, keys.seed)
    return LoadedModel(file, inputs, random_inputs=True, notes=notes)


def _with_inputs(file: ModelFile, keys: InputKeys) -> LoadedModel:
    oracle, raw_input = keys.oracle, keys.raw_input
    if raw_input and oracle not in (None, "auto"):
        raise UsageError("`oracle=` and `inputs=` both give the inputs; use one of them")
    if keys.sizes and (raw_input or oracle not in (None, "auto")):
        raise UsageError("`sizes=` is for random inputs, and these are given")
    if raw_input:
        _check_inputs(file, inputs := load_inputs(raw_input), raw_input)
        return LoadedModel(file, inputs)
    source = (
        safe_join(file.folder, case_dir.ORACLE)
        if oracle == "auto"
        else Path(oracle or "").expanduser()
    )
    if oracle is None or (oracle == "auto" and (keys.sizes or not source.exists())):
        return _guessed(file, keys)
    inputs, stored, _ = load_oracle(source)
    _check_inputs(file, inputs, source)
    tensors = file.graph.types if file.graph else ()
    leaves = {OutputKind.GRADIENT.label(name): name for name in tensors}
    outputs, gradients = {}, {}
    for name, data in (stored or {}).items():
        if name in file.outputs:
            outputs[name] = data
        elif name in leaves:
            gradients[leaves[name]] = data
        else:
            raise UsageError(f"{source}: {unknown('model output', name, file.outputs)}")
    return LoadedModel(file, inputs, stored=outputs or None, stored_gradients=gradients)


def _add_graph(loaded: LoadedModel, runners: Runners) -> None:
    file, graph = loaded.file, loaded.file.graph
    assert graph is not None
    read = load_inputs if file.text else runners.read_weights
    if file.weights and (changed := with_weights(graph, read(file.weights), file.weights)):
        graph, loaded.stored, loaded.stored_gradients = changed, None, {}
        loaded.notes.append(f"{file.weights} has other weights than the graph, and they are used")
    inputs = {name: graph.types[name].dtype.cast(loaded.inputs[name]) for name in graph.inputs}
    case, reference = (
        at_sizes_of(graph, inputs) if graph.is_dynamic else (Case(graph, inputs), None)
    )
    loaded.case, loaded.values = case, oracle_of(graph).evaluate(case, runners.eager, reference)


def _import(loaded: LoadedModel, new_observer: Callable[[Any, Arrays], Observer]) -> None:
    model, given = loaded.file.onnx, loaded.inputs
    inputs = {info.name: given[info.name] for info in model.graph.input if info.name in given}
    observer = cache(lambda: new_observer(model, inputs))
    try:
        loaded.case, loaded.values = imported(model, inputs, lambda *node: observer().decide(*node))
    except InvalidGraph as error:
        loaded.obstacle = str(error)
    if loaded.case and observations(loaded.case.graph):
        loaded.notes += observer().notes


def with_graph(loaded: LoadedModel) -> LoadedModel:
    """Give an ONNX model its Graph, if the catalogue has every operator of it."""
    loaded = replace(loaded, obstacle="", stored=None)
    try:
        loaded.case, loaded.values = imported(loaded.file.onnx, loaded.inputs)
    except (InvalidGraph, Undefined) as error:
        loaded.obstacle = str(error)
    return loaded


def _add_reference(loaded: LoadedModel, runners: Runners) -> None:
    if loaded.file.graph:
        _add_graph(loaded, runners)
    elif loaded.file.foreign:
        loaded.obstacle = f"its format is {loaded.file.foreign.file_format}"
    else:
        _import(loaded, runners.observer)
    if (values := loaded.values) is None or loaded.is_deep:
        return
    # An oracle file holds bfloat16 as float32.
    held = {n: values[n].as_stored() for n in loaded.stored or {}}
    if within_intervals(loaded.stored or {}, held).verdict is Verdict.PASS:
        loaded.stored = None
    else:
        loaded.notes.append("the oracle file differs from the reference, and is taken to be right")


def _load_program(file: ModelFile, keys: InputKeys, eager: Eager) -> LoadedModel:
    """Load a user's function or a graph of recorded calls. Eager mode alone says what is right."""
    graph = file.graph
    assert graph is not None
    if graph.code and (keys.raw_input or keys.sizes or keys.oracle not in (None, "auto")):
        raise UsageError(f"{file.path} makes its own arguments, in inputs()")
    has_inputs = keys.raw_input or (keys.oracle and not keys.sizes)
    if not graph.code and not (
        has_inputs
        and (keys.oracle != "auto" or keys.raw_input or (file.folder / case_dir.ORACLE).exists())
    ):
        raise UsageError(f"{file.path} has recorded calls, whose inputs cannot be drawn; give them")
    inputs = {} if graph.code else _with_inputs(file, keys).inputs
    loaded = LoadedModel(file, inputs, Case(graph, {name: inputs[name] for name in graph.inputs}))
    try:
        loaded.values = oracle_of(graph).evaluate(Case(graph, inputs), eager)
    except InvalidGraph as error:
        raise UsageError(f"{file.path} cannot be judged, since {error}") from error
    except Undefined as error:
        loaded.undefined = str(error)
    return loaded


def load_model(file: ModelFile, keys: InputKeys, runners: Runners) -> LoadedModel:
    """Find the model's inputs, and the values to judge its outputs by."""
    if not file.foreign and not file.outputs:
        raise UsageError(f"{file.path} has no outputs")
    if file.graph and file.graph.is_program:
        return _load_program(file, keys, runners.eager)
    try:
        loaded = _with_inputs(file, keys)
        _add_reference(loaded, runners)
    except InvalidGraph as error:
        raise UsageError(f"{file.path} is not valid with these inputs: {error}") from error
    except Undefined as error:
        raise UsageError(
            f"{file.path} has no defined result on these inputs: they cause {error}"
        ) from error
    return loaded
