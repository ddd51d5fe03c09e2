"""Running one model on a back end, and on a second one if asked, and judging the answers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.source import Source
from neuri.abstract.tensor import Arrays
from neuri.analysis.driving import run_job, unoptimised
from neuri.analysis.examine import blame, examine
from neuri.analysis.gradients import gradients_differ
from neuri.analysis.importing import is_random
from neuri.analysis.subject import Subject
from neuri.backends.base import Backend
from neuri.backends.jobs import Job
from neuri.backends.registry import eager_of
from neuri.backends.sandbox import Sandbox
from neuri.errors import UsageError
from neuri.ops.opaque import opaque_types
from neuri.oracles.compare import within_tolerance
from neuri.oracles.verdict import PASSED, Outcome, Verdict

_FILE = "the oracle file"


class Judgement(NamedTuple):
    # The back end that was asked, or its framework if that fails with no compiler too.
    backend: Backend
    outcome: Outcome
    # What the outputs were compared with, or None if there was nothing.
    against: str | None


class _Execution:
    def __init__(self, subject: Subject, sandbox: Sandbox) -> None:
        self._subject = subject
        self._sandbox = sandbox

    def job(self, backend: Backend) -> Job:
        """A file that was named runs as it is, if the back end takes it."""
        file, case, spec = self._subject.file, self._subject.case, backend.spec
        if file.onnx and spec.format == "onnx":
            return Job(file.onnx.SerializeToString(), self._subject.inputs, file.outputs)
        if case is None:
            raise UsageError(
                f"{backend.name} takes {spec.format} models, and {file.path} cannot be written as "
                "one, since {self._subject.obstacle}"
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
        if case is None or values is None or subject.obstacle:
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
        return Judgement(*blame(backend, case, values, outcome, self.run), against * ran)

    def against_itself(self, backend: Backend, answer: Arrays) -> Judgement | None:
        model, inputs = self._subject.file.onnx, self._subject.inputs
        if backend.level == backend.levels[0] or any(map(is_random, model.graph.node)):
            return None
        try:
            plain = unoptimised(self._sandbox, backend, model, inputs)
        except InvalidGraph:
            return None
        against = f"unoptimised execution alone, since {self._subject.obstacle}"
        return Judgement(backend, within_tolerance(answer, plain), against)


def execute(subject: Subject, sandbox: Sandbox, backends: Sequence[Backend]) -> list[Judgement]:
    """With nothing better to go by, the first back end is compared with the second or itself."""
    execution = _Execution(subject, sandbox)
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
