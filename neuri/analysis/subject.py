"""A model on disk, with the inputs to run it on and what its outputs are judged against."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx

from neuri.abstract.graph import Case, Graph, InvalidGraph
from neuri.abstract.intervals import Undefined, Value
from neuri.abstract.tensor import Arrays
from neuri.backends.runner import Job
from neuri.errors import UsageError, unknown
from neuri.formats import folder
from neuri.formats.graph_json import load_graph
from neuri.formats.onnx_reader import declared_inputs, from_onnx, load_onnx
from neuri.formats.onnx_writer import PRODUCER, to_onnx
from neuri.formats.oracle_file import load_inputs, load_oracle
from neuri.generators.inputs import inputs_for_graph, inputs_for_types
from neuri.oracles.compare import within_intervals
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict


@dataclass
class Subject:
    job: Job
    # Only a model that this project generated has a Graph, and with it intervals.
    graph: Graph | None = None
    intervals: dict[str, Value] | None = None
    # The outputs in an oracle file, where they and not the intervals decide.
    stored: Arrays | None = None
    random_inputs: bool = False
    notes: list[str] = field(default_factory=list)


def _load_model(path: Path) -> tuple[onnx.ModelProto, Graph | None]:
    if not path.exists():
        raise UsageError(f"there is no model at {path}")
    graph_path = path / folder.GRAPH if path.is_dir() else path
    if graph_path.suffix.lower() == ".json" and graph_path.exists():
        graph = load_graph(graph_path)
        try:
            model = to_onnx(graph)
            onnx.checker.check_model(model, full_check=True)
        except Exception as error:
            raise UsageError(f"{graph_path} is not a valid graph: {error}") from error
        return model, graph
    model = load_onnx(path / folder.MODEL if path.is_dir() else path)
    try:
        return model, from_onnx(model) if model.producer_name == PRODUCER else None
    except InvalidGraph:
        # Someone has edited it beyond the catalogue.
        return model, None


def _check_inputs(model: onnx.ModelProto, inputs: Arrays, source: Path) -> None:
    declared = declared_inputs(model)
    for name in (
        inputs.keys() - declared.keys() - {tensor.name for tensor in model.graph.initializer}
    ):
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


def load_subject(path: Path, oracle: str | None, raw_input: Path | None, seed: int) -> Subject:
    """`oracle` is `auto`, a path or None, as the key `cmp.oracle` is."""
    model, graph = _load_model(path)
    names = [info.name for info in model.graph.output]
    source, stored = raw_input, None
    if raw_input is None and oracle is not None:
        beside = (path if path.is_dir() else path.parent) / folder.ORACLE
        source = (
            Path(oracle).expanduser() if oracle != "auto" else beside if beside.exists() else None
        )
    elif oracle not in (None, "auto"):
        raise UsageError("cmp.oracle and cmp.raw_input both give the inputs; use one of them")
    try:
        if source is None:
            declared = declared_inputs(model)
            inputs = inputs_for_graph(graph, seed) if graph else inputs_for_types(declared, seed)
        else:
            inputs, stored = (load_inputs(source), None) if raw_input else load_oracle(source)[:2]
            _check_inputs(model, inputs, source)
            for name in (stored or {}).keys() - set(names):
                raise UsageError(f"{source}: {unknown('model output', name, names)}")
        values = graph and evaluate(Case(graph, {name: inputs[name] for name in graph.inputs}))
    except InvalidGraph as error:
        raise UsageError(f"{path} is not valid with these inputs: {error}") from error
    except Undefined as error:
        raise UsageError(
            f"{path} has no defined result on these inputs: they cause {error}"
        ) from error

    subject = Subject(Job(model.SerializeToString(), inputs, names), graph, stored=stored or None)
    subject.random_inputs = source is None
    if subject.random_inputs:
        subject.notes.append(f"the inputs are random, from mgen.seed={seed}")
    if values:
        subject.intervals = {name: values[name] for name in names}
        agreement = within_intervals(stored or {}, {name: values[name] for name in stored or {}})
        if agreement.verdict is Verdict.PASS:
            subject.stored = None
        else:
            subject.intervals = None
            subject.notes.append(f"{source} differs from the reference, and is taken to be right")
    return subject
