"""Running a saved model or a finding, and examining its failure."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from neuri.abstract.graph import Case, InvalidGraph
from neuri.analysis.loaded_model import InputKeys, LoadedModel, Runners, load_model
from neuri.analysis.run_model import Judgement, execute
from neuri.analysis.second_opinion import Observer
from neuri.analysis.user_function import traced
from neuri.api.sandboxes import Sandboxes
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create, find
from neuri.backends.specs import eager_of, storable
from neuri.config import settings
from neuri.config.backends import backend_specs, specs_for_file
from neuri.config.schema import BackendKeys, Config
from neuri.errors import UsageError
from neuri.execution.attempt import Attempt
from neuri.execution.executor import Executor
from neuri.execution.sandbox.shared_state import pack
from neuri.formats.model_file import ModelFile, open_model
from neuri.formats.registry import get_format
from neuri.oracles.verdict import Outcome
from neuri.report.finding import Finding, describe
from neuri.report.finding_dir import (
    needs_other_models,
    stored_backend,
    stored_sequence,
)
from neuri.triage.context import Context
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.pipeline import diagnose
from neuri.triage.signature import same_failure


def _trusted(stored: BackendSpec, path: Path) -> BackendSpec:
    """Reject a stored back end that names code to run: a folder may come from anyone."""
    if stored.type.endswith(".py") or stored.python:
        python = f" `python={stored.python}`" if stored.python else ""
        raise UsageError(
            f"{path} was found with code outside neuri; name it: `backend={stored.type}`{python}"
        )
    return stored


def _without_paths(stored: BackendSpec, path: Path, given: Mapping[str, Any]) -> BackendSpec:
    """Reject the options of a stored finding that name files or a server."""
    stored, kind = storable(stored), find(stored.type)
    for key in (*kind.paths, *kind.addresses):
        if stored.options.get(key) and key not in given:
            texts = {name: value for name, value in stored.options.items() if type(value) is str}
            keys = " ".join(f"`options.{name}={value}`" for name, value in texts.items())
            what = (
                "files outside its folder; name them" if key in kind.paths else "a server; name it"
            )
            raise UsageError(f"{path} was found with {what}: `backend={stored.type}` {keys}")
    return stored


def _specs(config: Config, file: ModelFile) -> tuple[BackendSpec, ...]:
    """Choose the back ends. If none is named, a finding replays on the one that found it."""
    stored = stored_backend(file.folder)
    first, *others = specs_for_file(
        config, file.model_type, file.foreign and file.foreign.file_format
    )
    if stored and config.backend == BackendKeys():
        first = _without_paths(_trusted(stored, file.path), file.path, {})
    elif stored:
        # A wrong gradient shows only when gradients are computed.
        gradients = first.gradients or (stored.gradients and create(first).has_gradients)
        first = replace(first, gradients=gradients, other_example=stored.other_example)
    return (first, *others)


def spec_for_recheck(config: Config, folder: Path, name: str) -> BackendSpec | None:
    """Return the finding's settings under the user's, or None if they name another back end."""
    stored, keys = stored_backend(folder), config.backend
    assert stored is not None
    asked = backend_specs(replace(config, backend=replace(keys, options={})))[0]
    if keys.type and create(asked).name != name:
        return None
    own_type = asked.type if keys.type else stored.type
    # The point may be to try another build, so the one that it was found in is not insisted on.
    _trusted(replace(stored, type="" if keys.type else stored.type, python=None), folder)
    stored = _without_paths(replace(stored, type=own_type), folder, keys.options)
    return replace(
        stored,
        python=asked.python,
        optmax=stored.optmax and keys.optmax,
        target=stored.target if keys.target == BackendKeys.target else keys.target,
        options={**stored.options, **keys.options},
    )


class Replayed(NamedTuple):
    loaded: LoadedModel
    executor: Executor
    backends: list[Backend]
    judgements: list[Judgement]

    @property
    def failed(self) -> Judgement | None:
        return next((j for j in self.judgements if j.outcome.verdict.is_bug), None)


def opened(
    config: Config, file: ModelFile, sandboxes: Sandboxes
) -> tuple[LoadedModel, Executor, list[Backend]]:
    raw_input = None if config.cmp.raw_input is None else settings.path(config.cmp.raw_input)
    seed = settings.seed(config.mgen.seed)
    specs = _specs(config, file)
    executor, backends = sandboxes.of(specs), [create(spec) for spec in specs]
    loaded = load_model(
        file,
        InputKeys(config.cmp.oracle, raw_input, seed, config.model.sizes),
        Runners(
            partial(executor.native_weights, eager_of(backends[0]).spec),
            partial(Observer, executor, backends[0], sandboxes.if_installed),
            executor.eager(specs[0]),
        ),
    )
    return loaded, executor, backends


def judged(config: Config, path: Path, sandboxes: Sandboxes) -> Replayed:
    loaded, executor, backends = opened(config, open_model(path), sandboxes)
    if needs_other_models(loaded.file.folder):
        cases = stored_sequence(loaded.file.folder)
        outcomes = [(backend, executor.run_in_turn(backend.spec, cases)) for backend in backends]
        against = f"the reference, in the last of {len(cases)} models in one process"
        judgements = [Judgement(*each, against) for each in outcomes]
        return Replayed(loaded, executor, backends, judgements)
    return Replayed(loaded, executor, backends, execute(loaded, executor, backends))


def case_for(loaded: LoadedModel, purpose: str, suggest_convert: bool = True) -> Case:
    if loaded.case is None:
        can_convert = suggest_convert and get_format(loaded.file.model_type).exports_onnx
        advice = "; model_convert makes an ONNX model of it" if can_convert else ""
        raise UsageError(f"{loaded.file.path} cannot be {purpose}: {loaded.obstacle}{advice}")
    return loaded.case


def _traced_if_it_fails(
    executor: Executor, spec: BackendSpec, function: Case, outcome: Outcome
) -> tuple[Case, Outcome, str]:
    """Return a user's function as a graph of its calls, or as it is with a note that says why."""
    try:
        case = traced(executor, spec, function)
    except InvalidGraph as error:
        return function, outcome, f"the function is reported as it is, since {error}"
    if same_failure(create(spec), outcome, again := executor.run_and_judge(spec, case)):
        return case, again, ""
    note = "the function is reported as it is, since a trace of its calls does not fail"
    return function, outcome, note


class Examined(NamedTuple):
    diagnosis: Diagnosis
    finding: Finding
    note: str


def examined(config: Config, replayed: Replayed, failed: Judgement) -> Examined:
    """Triage a model's failure."""
    loaded, spec, executor = replayed.loaded, failed.backend.spec, replayed.executor
    whole, note = case_for(loaded, "made into a finding"), ""
    case, outcome = failed.small or whole, failed.outcome
    earlier = list[Case]()
    if needs_other_models(loaded.file.folder):
        *earlier, case = stored_sequence(loaded.file.folder)
    elif whole.graph.code:
        whole, outcome, note = _traced_if_it_fails(executor, spec, whole, outcome)
        case = whole
    is_from_file = not loaded.file.graph or loaded.stored or loaded.stored_gradients
    if (is_from_file or loaded.file.text) and not earlier:
        outcome = executor.run_and_judge(spec, case)
    if not outcome.verdict.is_bug:
        raise UsageError(
            f"{loaded.file.path} cannot be made into a finding: its graph's results agree with "
            "the reference, so the difference comes from the file or from what it is compared with"
        )
    reduce, seconds = config.fuzz.reduce, settings.reduce_seconds(config)
    history = tuple(pack(Attempt(-1, spec, each)) for each in earlier)
    failure = Failure(0, spec, case, outcome, executor.expected(spec, case), history=history)
    diagnosis = diagnose(Context(executor, reduce, seconds), failure)
    diagnosis = replace(diagnosis, nodes_before=len(whole.graph.nodes))
    finding = describe(diagnosis, executor.version(spec), None)
    settings.known_bugs(config).label(finding)
    return Examined(diagnosis, finding, note)
