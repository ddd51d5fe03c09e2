"""A model on disk, with the inputs to run it on and what its outputs are judged against."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.intervals import Undefined, Value
from neuri.abstract.tensor import Arrays
from neuri.analysis.importing import imported
from neuri.backends.jobs import GRADIENT
from neuri.errors import UsageError, unknown
from neuri.formats import folder
from neuri.formats.model_file import ModelFile, with_weights
from neuri.formats.onnx_reader import pinned_inputs
from neuri.formats.oracle_file import load_inputs, load_oracle
from neuri.generators.inputs import inputs_for_graph, inputs_for_types
from neuri.generators.quality import UNJUDGED, flaw
from neuri.oracles.compare import within_intervals
from neuri.oracles.reference import at_sizes_of, evaluate
from neuri.oracles.verdict import Verdict

# In a model of more nodes than this, intervals that are wide have merely grown so.
_SHALLOW = 60


@dataclass
class Subject:
    file: ModelFile
    inputs: Arrays
    # A model with values that no Graph holds has none, and no intervals.
    case: Case | None = None
    values: dict[str, Value] | None = None
    # The outputs in an oracle file, where they and not the intervals decide.
    stored: Arrays | None = None
    stored_gradients: Arrays = field(default_factory=dict)
    random_inputs: bool = False
    notes: list[str] = field(default_factory=list)
    # Why the intervals cannot judge it, if they cannot.
    obstacle: str = ""


def _check_inputs(file: ModelFile, inputs: Arrays, source: Path) -> None:
    declared: Mapping[str, Any] = file.inputs
    constants = {tensor.name for tensor in file.onnx.graph.initializer} if file.onnx else set()
    for name in inputs.keys() - declared.keys() - constants:
        raise UsageError(f"{source}: {unknown('model input', name, declared)}")
    for name, (dtype, dims) in declared.items():
        if name not in inputs:
            raise UsageError(f"{source} has no value for the model's input {name}")
        data = inputs[name]
        fits = data.ndim == len(dims) and all(
            dim in (None, size) for dim, size in zip(dims, data.shape, strict=True)
        )
        if data.dtype != dtype or not fits:
            wanted = ["?" if dim is None else dim for dim in dims]
            raise UsageError(
                f"{source}: input {name} is {data.dtype} {list(data.shape)}, "
                f"but the model takes {dtype} {wanted}"
            )


def _guessed(file: ModelFile, seed: int) -> Arrays:
    """By their types, and then by what the nodes that read them need, if all are known ones."""
    inputs = inputs_for_types(file.inputs, seed) | pinned_inputs(file.onnx)
    with contextlib.suppress(InvalidGraph):
        if len(file.onnx.graph.node) <= _SHALLOW:
            return inputs_for_graph(imported(file.onnx, inputs, lenient=True)[0].graph, seed)
    return inputs


def _with_inputs(file: ModelFile, oracle: str | None, raw_input: Path | None, seed: int) -> Subject:
    if raw_input and oracle not in (None, "auto"):
        raise UsageError("cmp.oracle and cmp.raw_input both give the inputs; use one of them")
    if raw_input:
        _check_inputs(file, inputs := load_inputs(raw_input), raw_input)
        return Subject(file, inputs)
    source = file.folder / folder.ORACLE if oracle == "auto" else Path(oracle or "").expanduser()
    if oracle is None or (oracle == "auto" and not source.exists()):
        graph, note = file.graph, f"the inputs are random, from mgen.seed={seed}"
        inputs = inputs_for_graph(graph, seed) if graph else _guessed(file, seed)
        return Subject(file, inputs, random_inputs=True, notes=[note])
    inputs, stored, _ = load_oracle(source)
    _check_inputs(file, inputs, source)
    others = {name: data for name, data in (stored or {}).items() if name not in file.outputs}
    for name in others:
        if not (file.graph and name.removeprefix(GRADIENT) in file.graph.types):
            raise UsageError(f"{source}: {unknown('model output', name, file.outputs)}")
    outputs = {name: data for name, data in (stored or {}).items() if name not in others}
    return Subject(file, inputs, stored=outputs or None, stored_gradients=others)


def _add_graph(subject: Subject, read_weights: Callable[[Path], Arrays]) -> None:
    file, graph = subject.file, subject.file.graph
    assert graph is not None
    read = load_inputs if file.text else read_weights
    if file.weights and (changed := with_weights(graph, read(file.weights), file.weights)):
        graph, subject.stored, subject.stored_gradients = changed, None, {}
        subject.notes.append(f"{file.weights} has other weights than the graph, and they are used")
    inputs = {name: graph.types[name].dtype.cast(subject.inputs[name]) for name in graph.inputs}
    subject.case, subject.values = (
        at_sizes_of(graph, inputs)
        if graph.is_dynamic
        else (Case(graph, inputs), evaluate(Case(graph, inputs)))
    )


def _import(subject: Subject, observe: Callable[[Any, Arrays], Arrays]) -> None:
    model, given = subject.file.onnx, subject.inputs
    inputs = {info.name: given[info.name] for info in model.graph.input if info.name in given}
    try:
        subject.case, values = imported(model, inputs, lambda exposed: observe(exposed, inputs))
    except InvalidGraph as error:
        subject.obstacle = str(error)
        return
    graph, subject.values = subject.case.graph, values
    if len(graph.nodes) > _SHALLOW and any(
        flaw(values[name]) is UNJUDGED for name in graph.outputs
    ):
        subject.obstacle = "its intervals grow too wide"


def _add_reference(
    subject: Subject,
    read_weights: Callable[[Path], Arrays],
    observe: Callable[[Any, Arrays], Arrays],
) -> None:
    if subject.file.graph:
        _add_graph(subject, read_weights)
    else:
        _import(subject, observe)
    if (values := subject.values) is None or subject.obstacle:
        return
    # An oracle file holds bfloat16 as float32.
    held = {n: values[n].as_stored() for n in subject.stored or {}}
    if within_intervals(subject.stored or {}, held).verdict is Verdict.PASS:
        subject.stored = None
    else:
        subject.notes.append("the oracle file differs from the reference, and is taken to be right")


def load_subject(
    file: ModelFile,
    oracle: str | None,
    raw_input: Path | None,
    seed: int,
    read_weights: Callable[[Path], Arrays],
    observe: Callable[[Any, Arrays], Arrays],
) -> Subject:
    """`oracle` is `auto`, a path or None, as the key `cmp.oracle` is.

    `observe` runs an ONNX model on inputs, with no optimisation.
    """
    try:
        subject = _with_inputs(file, oracle, raw_input, seed)
        _add_reference(subject, read_weights, observe)
    except InvalidGraph as error:
        raise UsageError(f"{file.path} is not valid with these inputs: {error}") from error
    except Undefined as error:
        raise UsageError(
            f"{file.path} has no defined result on these inputs: they cause {error}"
        ) from error
    return subject
