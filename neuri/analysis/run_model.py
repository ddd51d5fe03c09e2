"""Running one model on a back end, and on a second one if asked, and judging the answers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.source import Source
from neuri.abstract.tensor import Arrays
from neuri.analysis.first_divergence import Locator
from neuri.analysis.loaded_model import LoadedModel
from neuri.analysis.onnx_import import is_random
from neuri.backends.base import Backend
from neuri.backends.registry import at_level, create, eager_of
from neuri.errors import UsageError
from neuri.execution.driving import run_job
from neuri.execution.health import run_in
from neuri.execution.job import Job
from neuri.execution.judge import blame, examine
from neuri.execution.sandbox.client import Sandbox
from neuri.formats.python.file_loaders import wrapper
from neuri.ops.opaque import opaque_types
from neuri.oracles.compare import within_tolerance
from neuri.oracles.gradients import gradients_differ
from neuri.oracles.verdict import PASSED, Outcome, Verdict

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
    def __init__(self, subject: LoadedModel, sandbox: Sandbox) -> None:
        self._subject = subject
        self._sandbox = sandbox

    def job(self, backend: Backend) -> Job:
        """A file that was named runs as it is, if the back end takes it."""
        file, case, spec = self._subject.file, self._subject.case, backend.spec
        if file.onnx and spec.format == "onnx":
            return Job(file.onnx.SerializeToString(), self._subject.inputs, file.outputs)
        if file.foreign and spec.format == file.model_type:
            if spec.gradients:
                raise UsageError(f"mgen.grad_check needs a Graph, and {self._subject.obstacle}")
            inputs = {name: self._subject.inputs[name] for name in file.inputs}
            types = [(data.dtype.name, data.shape) for data in inputs.values()]
            source = Source(wrapper(file.path, file.foreign, types), {}, inputs)
            return Job(source, inputs, file.outputs)
        if case is None:
            raise UsageError(
                f"{backend.name} takes {spec.format} models, and {file.path} cannot be written as "
                f"one, since {self._subject.obstacle}"
            )
        job = Job.of(case, backend)
        takes_it = file.model_type == spec.format == backend.formats[0]
        if takes_it and file.text and ("def gradients(" in file.text) == spec.gradients:
            assert isinstance(job.model, Source)
            return job._replace(model=replace(job.model, text=file.text))
        return job

    def run(self, backend: Backend, case: Case | None) -> Arrays | Outcome:
        try:
            if case is None or case is self._subject.case:
                job = self.job(backend)
            else:
                job = Job.of(case, backend)
        except InvalidGraph as error:
            return Outcome(Verdict.UNSUPPORTED, "write", str(error))
        answer = run_job(self._sandbox, backend, job)
        if self._subject.file.foreign and isinstance(answer, Outcome) and answer.verdict.is_bug:
            eager = eager_of(backend)
            if isinstance(plain := run_in(self._sandbox, eager.spec, job), Outcome):
                raise UsageError(
                    f"{self._subject.file.path} fails with no compiler too, so the file or its "
                    f"inputs are at fault: {eager.gist(plain.message)}"
                )
            return answer
        guessed = self._subject.random_inputs and (
            not (case := self._subject.case) or opaque_types(case.graph)
        )
        if guessed and isinstance(answer, Outcome) and answer[:2] == (Verdict.ERROR, "run"):
            raise UsageError(
                f"the model failed on random inputs, which may not suit it; give real ones with "
                f"cmp.raw_input. {answer.message}"
            )
        return answer

    def judge(self, backend: Backend, answer: Arrays | Outcome) -> Judgement:
        subject, case, values = self._subject, self._subject.case, self._subject.values
        ran = not isinstance(answer, Outcome)
        if subject.stored and not isinstance(answer, Outcome):
            return Judgement(backend, within_tolerance(answer, subject.stored), _FILE)
        if case is None or values is None:
            return Judgement(backend, answer if isinstance(answer, Outcome) else PASSED, None)
        against = "the reference"
        if unknown := opaque_types(case.graph):
            against += f", which takes {', '.join(unknown)} from unoptimised execution"
        if isinstance(answer, Outcome):
            outcome = answer
        else:
            outcome = examine(backend, case, values, self.job(backend), answer, self.run)
            stored, eager = subject.stored_gradients, eager_of(backend)
            checked = outcome.verdict is Verdict.PASS and backend.spec.gradients and stored
            if checked and gradients_differ(stored, case, values, partial(self.run, eager)):
                return Judgement(backend, within_tolerance(answer, stored), _FILE)
            if outcome.verdict is Verdict.PASS and subject.is_loose:
                return self._node_by_node(backend, answer, against)
        return Judgement(*blame(backend, case, values, outcome, self.run), against * ran)

    def locator(self, backend: Backend, other: Backend | None = None) -> Locator:
        case, values = self._subject.case, self._subject.values
        assert case is not None and values is not None
        second = partial(self.run, other) if other else None
        return Locator(case, values, partial(self.run, backend), second)

    def _node_by_node(self, backend: Backend, answer: Arrays, against: str) -> Judgement:
        found, against = self.locator(backend).first(answer), f"{against}, node by node"
        if found and found.small:
            words = f"at {self._subject.label(found.node)}: {found.outcome.message}"
            return Judgement(backend, found.outcome._replace(message=words), against, found.small)
        if found and self._subject.is_deep and (plain := self._baseline(backend)):
            # Rounding does not explain it if another run in the same precision keeps close.
            values = self._subject.values or {}
            expected = {name: values[name].stored() for name in self._subject.file.outputs}
            if within_tolerance(plain, expected).verdict is Verdict.PASS:
                return Judgement(backend, within_tolerance(answer, plain), "unoptimised execution")
        return Judgement(backend, PASSED, against)

    def _baseline(self, backend: Backend) -> Arrays | None:
        """The outputs in eager mode or with no optimisation, if that is another run."""
        model, eager = self._subject.file.onnx, eager_of(backend)
        if eager is backend:
            eager = create(at_level(backend.spec, backend.levels[0]))
        if eager.spec == backend.spec or (model and any(map(is_random, model.graph.node))):
            return None
        answer = run_in(self._sandbox, eager.spec, self.job(eager))
        outputs = self._subject.file.outputs
        return None if isinstance(answer, Outcome) else {name: answer[name] for name in outputs}

    def against_itself(self, backend: Backend, answer: Arrays) -> Judgement | None:
        plain, way = self._baseline(backend), "unoptimised" if self._subject.file.onnx else "eager"
        against = f"{way} execution alone, since {self._subject.obstacle}"
        return Judgement(backend, within_tolerance(answer, plain), against) if plain else None


def execute(subject: LoadedModel, sandbox: Sandbox, backends: Sequence[Backend]) -> list[Judgement]:
    """With nothing better to go by, the first back end is compared with the second or itself."""
    execution = Execution(subject, sandbox)
    answers = [execution.run(backend, subject.case) for backend in backends]
    judgements = list(map(execution.judge, backends, answers))
    first, second = answers[0], answers[-1]
    unjudged = len(backends) > 1 and not judgements[0].against
    if unjudged and isinstance(first, dict) and isinstance(second, dict):
        other = backends[1].describe(sandbox.version(backends[1].spec))
        judgements[0] = Judgement(backends[0], within_tolerance(first, second), other)
    elif not judgements[0].against and isinstance(first, dict):
        judgements[0] = execution.against_itself(backends[0], first) or judgements[0]
    return judgements
