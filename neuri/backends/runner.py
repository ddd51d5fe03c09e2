"""Running one model on one back end, inside a worker."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuri.abstract.graph import Case
from neuri.abstract.tensor import Arrays
from neuri.backends.base import Backend
from neuri.backends.monitor import Monitor
from neuri.formats.onnx_writer import to_onnx
from neuri.oracles.verdict import Outcome, Verdict

_LONGEST_MESSAGE = 4000


class Job(NamedTuple):
    """A model in the form that a compiler takes."""

    model: bytes
    inputs: Arrays
    outputs: Sequence[str]

    @classmethod
    def of(cls, case: Case) -> "Job":
        return cls(to_onnx(case.graph).SerializeToString(), case.inputs, case.graph.outputs)


class _FarEnough(BaseException):
    pass


class Runner:
    def __init__(self, backend: Backend, monitor: Monitor) -> None:
        self.backend = backend
        self.monitor = monitor

    def run(self, job: Job) -> Arrays | Outcome:
        """Return the outputs, or how it failed."""
        backend = self.backend
        result = self._attempt(job, backend.level)
        lacking = isinstance(result, Outcome) and result.verdict is Verdict.UNSUPPORTED
        if lacking and backend.level != backend.levels[0]:
            assert isinstance(result, Outcome)
            if not isinstance(self._attempt(job, backend.levels[0]), Outcome):
                # The optimiser itself made something that the compiler cannot run.
                text = f"{result.message}\nThe model runs at level {backend.levels[0]}."
                return Outcome(Verdict.ERROR, result.stage, text)
        return result

    def probe(self, job: Job, stage: str) -> Outcome | None:
        """Run unoptimised to the end of `stage`. Return any failure, cut to its gist."""
        try:
            result = self._attempt(job, self.backend.levels[0], last_stage=stage)
        except _FarEnough:
            return None
        if not isinstance(result, Outcome):
            return None
        return result._replace(message=self.backend.gist(result.message))

    def _attempt(self, job: Job, level: str, last_stage: str | None = None) -> Arrays | Outcome:
        named: list[str] = []

        def enter(stage: str) -> None:
            if named and named[-1] == last_stage:
                raise _FarEnough
            named.append(stage)
            self.monitor.enter(stage)

        self.monitor.enter("compile")
        try:
            compiled = self.backend.compile(job.model, level, enter)
            enter("run")
            results = [np.asarray(result) for result in compiled(job.inputs)]
            # Freeing a model is the compiler's code too, and can crash.
            del compiled
        except Exception as error:
            stage = self.monitor.stage
            verdict = (
                Verdict.UNSUPPORTED if self.backend.unsupported(stage, error) else Verdict.ERROR
            )
            text = f"{type(error).__name__}: {str(error).strip()}"
            return Outcome(verdict, stage, text[:_LONGEST_MESSAGE])
        finally:
            self.monitor.enter("oracle")
        return dict(zip(job.outputs, results, strict=False))
