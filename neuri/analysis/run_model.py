"""Running one model on a back end, and on a second one if asked, and judging the answers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.outputs import OutputKind, RunResult
from neuri.abstract.source import Source
from neuri.abstract.tensor import Arrays
from neuri.analysis.first_divergence import Locator
from neuri.analysis.loaded_model import LoadedModel
from neuri.analysis.onnx_import import is_random
from neuri.backends.base import Backend
from neuri.backends.registry import create
from neuri.backends.specs import eager_of, unoptimised
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.judge import attribute, excuse_runtime, judge
from neuri.execution.numerics import numerics_of
from neuri.execution.smoke_test import run_checked
from neuri.formats.python.file_loaders import wrapper
from neuri.ops.opaque import opaque_types
from neuri.oracles.compare import within_tolerance
from neuri.oracles.gradients import gradients_differ
from neuri.oracles.registry import oracle_of
from neuri.oracles.verdict import PASSED, Outcome, Stage, Verdict

_FILE = "the oracle file"


class Judgement(NamedTuple):
    # The back end that was asked, or its framework if that fails with no compiler too.
    backend: Backend
    outcome: Outcome
    # What the outputs were compared with, or None if there was nothing.
    against: str | None
    # In a deep model: the few nodes that show the failure.
    small: Case | None = None


class Execution:
    """Runs and judges one loaded model."""

    def __init__(self, loaded: LoadedModel, executor: Executor) -> None:
        self._loaded = loaded
        self._executor = executor

    def job(self, backend: Backend) -> Job:
        """Return the model's job. A file runs as it is, if the back end takes its format."""
        file, case, spec = self._loaded.file, self._loaded.case, backend.spec
        if file.onnx and spec.format == file.model_type:
            model = file.onnx.SerializeToString()
            return Job(model, self._loaded.inputs, file.outputs, numerics=numerics_of(backend))
        if file.foreign and spec.format == file.model_type:
            if spec.gradients:
                raise UsageError(f"`grad_check=` needs a Graph, and {self._loaded.obstacle}")
            inputs = {name: self._loaded.inputs[name] for name in file.inputs}
            types = [(data.dtype.name, data.shape) for data in inputs.values()]
            source = Source(wrapper(file.path, file.foreign, types), {}, inputs)
            return Job(source, inputs, file.outputs)
        if case is None:
            raise UsageError(
                f"{backend.name} takes {spec.format} models, and {file.path} cannot be written as "
                f"one, since {self._loaded.obstacle}"
            )
        job = Job.of(case, backend)
        takes_it = file.model_type == spec.format == backend.formats[0]
        if takes_it and file.text and ("def gradients(" in file.text) == spec.gradients:
            assert isinstance(job.model, Source)
            return job._replace(model=replace(job.model, text=file.text))
        return job

    def _job_of(self, backend: Backend, case: Case | None) -> Job:
        is_whole = case is self._loaded.case
        return self.job(backend) if case is None or is_whole else Job.of(case, backend)

    def run(self, backend: Backend, case: Case | None) -> RunResult | Outcome:
        """Run the model, or a part of it. Raises UsageError if the file or inputs are at fault."""
        try:
            job = self._job_of(backend, case)
        except InvalidGraph as error:
            return Outcome(Verdict.UNSUPPORTED, Stage.WRITE, str(error))
        answer, loaded = run_checked(self._executor, backend.spec, job), self._loaded
        if not isinstance(answer, Outcome) or not answer.verdict.is_bug:
            return answer
        if loaded.file.foreign:
            at_fault, outcome = attribute(backend, job, answer, partial(self._runs, job))
            if eager_of(at_fault) is at_fault:
                raise UsageError(
                    f"{loaded.file.path} fails with no compiler too, so the file or its "
                    f"inputs are at fault: {at_fault.gist(outcome.message)}"
                )
            return answer
        guessed = loaded.random_inputs and (not loaded.case or opaque_types(loaded.case.graph))
        if guessed and answer.verdict is Verdict.ERROR and answer.stage == Stage.RUN:
            raise UsageError(
                f"the model failed on random inputs, which may not suit it; give real ones with "
                f"`inputs=`. {answer.message}"
            )
        return answer

    def _runs(self, job: Job, backend: Backend) -> Outcome:
        answer = self._executor.run(backend.spec, job)
        return answer if isinstance(answer, Outcome) else PASSED

    def outputs(self, backend: Backend, case: Case | None) -> Arrays | Outcome:
        answer = self.run(backend, case)
        return answer if isinstance(answer, Outcome) else answer.outputs

    def judge(self, backend: Backend, answer: RunResult | Outcome) -> Judgement:
        def try_on(other: Backend) -> Outcome:
            return self._compare(other, self.run(other, self._loaded.case)).outcome

        found = self._compare(backend, answer)
        outcome = excuse_runtime(found.backend, found.outcome, try_on)
        if outcome.verdict is Verdict.UNSUPPORTED:
            return Judgement(found.backend, outcome, None)
        return found

    def _compare(self, backend: Backend, answer: RunResult | Outcome) -> Judgement:
        loaded, case, values = self._loaded, self._loaded.case, self._loaded.values
        if loaded.stored and not isinstance(answer, Outcome):
            return Judgement(backend, within_tolerance(answer.outputs, loaded.stored), _FILE)
        if case is None or values is None:
            return Judgement(backend, answer if isinstance(answer, Outcome) else PASSED, None)
        if isinstance(answer, Outcome) and not answer.verdict.is_bug:
            return Judgement(backend, answer, None)
        if loaded.has_unconfirmed_shapes and not isinstance(answer, Outcome):
            return Judgement(backend, PASSED, None)
        job, eager = self.job(backend), self._executor.eager(backend.spec)
        outcome, against = judge(case, values, job, answer, eager), None
        if not isinstance(answer, Outcome):
            against, stored = oracle_of(case.graph).describe(case.graph), loaded.stored_gradients
            checked = outcome.verdict is Verdict.PASS and backend.spec.gradients and stored
            if checked and gradients_differ(stored, case, values, eager):
                outcome = within_tolerance(answer.gradients, stored, OutputKind.GRADIENT)
                return Judgement(backend, outcome, _FILE)
            # Later nodes may hide a wrong result of an opaque one.
            if outcome.verdict is Verdict.PASS and (loaded.is_loose or loaded.is_overruled):
                return self._node_by_node(backend, answer.outputs, against)

        def try_on(other: Backend) -> Outcome:
            return judge(case, values, self.job(other), self.run(other, case), eager)

        backend, outcome = attribute(backend, job, outcome, try_on)
        if outcome.verdict is Verdict.INVALID:
            raise UsageError(f"{loaded.file.path} cannot be judged: {outcome.message}")
        return Judgement(backend, outcome, against)

    def locator(self, backend: Backend, other: Backend | None = None) -> Locator:
        case, values = self._loaded.case, self._loaded.values
        assert case is not None and values is not None
        second = partial(self.outputs, other) if other else None
        return Locator(case, values, partial(self.outputs, backend), second, numerics_of(backend))

    def _node_by_node(self, backend: Backend, answer: Arrays, against: str) -> Judgement:
        found, against = self.locator(backend).first(answer), f"{against}, node by node"
        if found and found.small:
            words = f"at {self._loaded.label(found.node)}: {found.outcome.message}"
            return Judgement(backend, found.outcome._replace(message=words), against, found.small)
        if found and self._loaded.is_deep and (plain := self._baseline(backend)):
            # Rounding does not explain it if another run in the same precision keeps close.
            values = self._loaded.values or {}
            expected = {name: values[name].stored() for name in self._loaded.file.outputs}
            if within_tolerance(plain, expected).verdict is Verdict.PASS:
                return Judgement(backend, within_tolerance(answer, plain), "unoptimised execution")
        return Judgement(backend, PASSED, against)

    def _baseline(self, backend: Backend) -> Arrays | None:
        """Return the outputs in eager mode or with no optimisation, if that is another run."""
        model, eager = self._loaded.file.onnx, eager_of(backend)
        if eager is backend:
            eager = create(unoptimised(backend.spec))
        if eager.spec == backend.spec or (model and any(map(is_random, model.graph.node))):
            return None
        answer = self._executor.run(eager.spec, self.job(eager))
        outputs = self._loaded.file.outputs
        return (
            None
            if isinstance(answer, Outcome)
            else {name: answer.outputs[name] for name in outputs}
        )

    def against_itself(self, backend: Backend, answer: Arrays) -> Judgement | None:
        plain, way = self._baseline(backend), "unoptimised" if self._loaded.file.onnx else "eager"
        reason = self._loaded.obstacle or "no two runtimes agree on one of its nodes"
        against = f"{way} execution alone, since {reason}"
        return Judgement(backend, within_tolerance(answer, plain), against) if plain else None


def execute(
    loaded: LoadedModel, executor: Executor, backends: Sequence[Backend]
) -> list[Judgement]:
    """Run and judge the model. With no oracle, the first back end meets the second or itself."""
    if loaded.undefined:
        message = f"it is not judged, since PyTorch does not define the result: {loaded.undefined}"
        return [Judgement(each, PASSED._replace(message=message), None) for each in backends]
    execution = Execution(loaded, executor)
    answers = [execution.run(backend, loaded.case) for backend in backends]
    judgements = list(map(execution.judge, backends, answers))
    first, second = answers[0], answers[-1]
    is_open = not judgements[0].against and judgements[0].outcome.verdict is not Verdict.UNSUPPORTED
    if (
        is_open
        and len(backends) > 1
        and isinstance(first, RunResult)
        and isinstance(second, RunResult)
    ):
        other = backends[1].describe(executor.version(backends[1].spec))
        judgements[0] = Judgement(
            backends[0], within_tolerance(first.outputs, second.outputs), other
        )
    elif is_open and isinstance(first, RunResult):
        judgements[0] = execution.against_itself(backends[0], first.outputs) or judgements[0]
    return judgements
