"""Write a model in another format, and check that it gives the same outputs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from collections.abc import Mapping
from dataclasses import replace
from tempfile import TemporaryDirectory

from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.tensor import Arrays
from neuri.analysis.loaded_model import LoadedModel, with_graph
from neuri.analysis.run_model import Execution
from neuri.backends.base import Backend
from neuri.backends.registry import EAGER, create
from neuri.cli.config import settings
from neuri.cli.config.backends import backend_specs
from neuri.cli.config.hydra_app import BUG, OK, UNSUPPORTED, Command, launch
from neuri.cli.config.schema import BackendKeys, Config, ModelKeys
from neuri.cli.model_session import Sandboxes, case_for, opened
from neuri.cli.output.console import plural, printable, say, warn
from neuri.errors import UsageError, unknown
from neuri.execution.driving import native_files, run_job
from neuri.execution.health import ask
from neuri.execution.job import Job
from neuri.execution.sandbox.client import Sandbox
from neuri.formats import dot
from neuri.formats.model_file import open_model
from neuri.formats.python.codegen import as_variables
from neuri.formats.storage import graph_json
from neuri.formats.storage.case_dir import Written, save_test
from neuri.instrument.bake_weights import under_tool
from neuri.oracles.compare import judge, plain, within_tolerance
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Verdict

_TARGETS = ("onnx", "torch", "tensorflow", "json", "yaml")


def _plainly(config: Config, model_type: str) -> Config:
    """With the back end that runs such models with no optimisation."""
    backend = BackendKeys(EAGER.get(model_type, "onnxruntime"), optmax=False)
    return replace(config, backend=backend, model=ModelKeys(sizes=config.model.sizes))


def _source(
    config: Config, path: Path, sandboxes: Sandboxes
) -> tuple[LoadedModel, Arrays | Outcome]:
    """The model with a Graph, and what it gives in its own framework."""
    original = open_model(path)
    model_type = original.model_type
    subject, sandbox, (backend, *_) = opened(_plainly(config, model_type), original, sandboxes)
    execution = Execution(subject, sandbox)
    answer = execution.run(backend, subject.case)
    if subject.file.foreign and model_type == "torch":
        failing = f"PyTorch cannot export {path}: "
        content = ask(sandbox, backend.spec, failing, "as_onnx", execution.job(backend).model)
        with TemporaryDirectory() as scratch:
            Path(scratch, "exported.onnx").write_bytes(content)
            file = open_model(Path(scratch, "exported.onnx"))
        if isinstance(answer, dict):
            answer = dict(zip(file.outputs, answer.values(), strict=False))
        inputs = {name: subject.inputs[name] for name in file.inputs}
        subject = with_graph(replace(subject, file=replace(file, path=path), inputs=inputs))
    return subject, answer


def _at_a_tolerance(
    answer: Arrays, original: Arrays | Outcome, case: Case, values: Mapping[str, BoundedValue]
) -> tuple[Outcome, str]:
    """`case` has the original's names for the outputs."""
    if isinstance(original, Outcome):
        return within_tolerance(
            answer, {n: values[n].stored() for n in answer if n in values}
        ), "the reference"
    pairs = zip(answer, case.graph.outputs, strict=False)
    return within_tolerance(
        answer, {new: plain(original[old]) for new, old in pairs}
    ), "the original"


def _written(target: str, case: Case, job: Job, sandbox: Sandbox, backend: Backend) -> Written:
    model_type, more = backend.spec.format, {}
    if model_type != "onnx":
        more = native_files(sandbox, backend, job)
    if target == "yaml":
        more["graph.yaml"] = graph_json.as_yaml(
            graph_json.to_json(case.graph) | {"model_type": model_type}
        )
    return Written(model_type, job.model, more)


def run(config: Config) -> int:
    keys, path, picture = config.convert, settings.one_model(config), settings.picture(config)
    if keys.to is None:
        raise UsageError(f"name a format with convert.to: {', '.join(_TARGETS)}")
    if keys.to not in _TARGETS:
        raise unknown("convert.to", keys.to, _TARGETS)
    folder, tool = settings.path(keys.save), keys.tool and settings.path(keys.tool).absolute()
    if tool and not tool.is_file():
        raise UsageError(f"convert.tool: there is no file {tool}")
    with Sandboxes(config) as sandboxes:
        subject, expected = _source(config, path, sandboxes)
        if folder.resolve() == subject.file.folder.resolve():
            raise UsageError(f"convert.save={folder} holds the model itself; choose another folder")
        case, values = case_for(subject, "converted"), subject.values
        if tool:
            sandbox = sandboxes.of(backend_specs(_plainly(config, "onnx"))[:1])
            expected, weights = under_tool(sandbox, tool, case)
            case = Case(replace(case.graph, constants=case.graph.constants | weights), case.inputs)
            values = None
            say(f"The tool changed {plural(len(weights), 'constant')}.")
        model_type = keys.to if keys.to in _TARGETS[:3] else subject.file.model_type
        backend = create(backend_specs(_plainly(config, model_type))[0])
        renamed, before = (case, {}) if model_type == "onnx" else as_variables(case)
        values = values if values and not before else evaluate(renamed)
        try:
            job, sandbox = Job.of(renamed, backend), sandboxes.of((backend.spec,))
        except InvalidGraph as error:
            say(printable(f"{path} cannot be written as {keys.to}: {error}"))
            return UNSUPPORTED
        answer = run_job(sandbox, backend, job)
        outcome, against = judge(answer, renamed.graph, values), "the reference"
        needs_more = outcome.verdict is Verdict.PASS and (subject.is_loose or tool)
        if needs_more and isinstance(answer, dict):
            outcome, against = _at_a_tolerance(answer, expected, case, values)
        if tool and outcome.verdict is Verdict.MISMATCH:
            raise UsageError(
                f"the tool does more than change weights, which no file can hold: {outcome.message}"
            )
        written = _written(keys.to, renamed, job, sandbox, backend)
    names = save_test(folder, renamed, values, picture, written)
    say(f"Wrote {', '.join(sorted({name.partition('/')[0] for name in names}))} to {folder}")
    if "graph.dot" in names:
        warn(dot.INSTALL_HINT)
    for note in subject.notes:
        say(f"note: {printable(note)}")
    if case.graph.is_dynamic and model_type != "onnx":
        say("note: the source is for these inputs' sizes alone")
    if outcome.verdict is Verdict.PASS:
        say(f"On {backend.name}, its outputs agree with {against}.")
        return OK
    say(
        printable(
            f"On {backend.name}, it ends in {outcome.verdict}: {backend.gist(outcome.message)}"
        )
    )
    return BUG if outcome.verdict.is_bug else UNSUPPORTED


COMMAND = Command("model_convert", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
