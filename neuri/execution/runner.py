"""Running one model on one back end, inside the sandbox's child."""

import contextlib
import re

import numpy as np

from neuri.abstract.outputs import RunResult
from neuri.abstract.tensor import Arrays
from neuri.backends.adapter_faults import blame, is_failure, method_fault, text_of
from neuri.backends.base import Backend, Compiled, stack_of
from neuri.errors import UsageError
from neuri.execution.crashes import both_ends, explain_exit
from neuri.execution.external.client import RemoteError, resolve
from neuri.execution.external.server import as_arrays
from neuri.execution.job import Job
from neuri.execution.sandbox.shared_state import SharedState
from neuri.oracles.verdict import Outcome, Stage, Verdict

_LONGEST_MESSAGE = 4000
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded")
_FULL_GPU = re.compile(
    r"out of memory|\w+_OUT_OF_MEMORY|\w+_ALLOC_FAILED|cudaErrorMemoryAllocation"
    r"|OOM when allocating|Failed to allocate memory for requested buffer",
    re.IGNORECASE,
)
COMPILED = Outcome(Verdict.PASS, Stage.COMPILE)


def succeeded(result: RunResult | Outcome) -> bool:
    return not isinstance(result, Outcome) or result.verdict is Verdict.PASS


class _StageEnded(BaseException):
    """Leaves a compile early, past any `except Exception` in the back end."""


def _abridged(text: str) -> str:
    """Shorten a compiler's log to its two ends and its first `error:` line."""
    if len(text) <= _LONGEST_MESSAGE:
        return text
    half = _LONGEST_MESSAGE // 2
    errors = [line[:half] for line in text.splitlines() if ": error: " in line][:1]
    start = text[:half].rpartition("\n")[0] or text[:half]
    return "\n".join([start, "...", *[f"{line}\n..." for line in errors], text[-half:]])


def _halved(inputs: Arrays) -> Arrays:
    """Make the inputs of the first of two runs. Only floats change: others may be indices or sizes.

    A compiler that keeps something of a run then goes wrong. They may not suit the model, as a
    Resize's scales do not, so an exception in that run is ignored.
    """
    return {name: np.array(x / 2 if x.dtype.kind == "f" else x) for name, x in inputs.items()}


class Runner:
    def __init__(self, backend: Backend, state: SharedState) -> None:
        self.backend = backend
        self.state = state
        self._resolved = resolve(backend)
        self._compiled: Compiled | None = None

    def run(self, job: Job, keep: bool = False) -> RunResult | Outcome:
        """Return the outputs, or how it failed. With `keep`, `rerun` may follow."""
        backend = self.backend
        result = self._attempt(job, backend.level, keep=keep)
        lacking = isinstance(result, Outcome) and result.verdict is Verdict.UNSUPPORTED
        can_compare = not (backend.one_level_per_process or backend.refuses_when_optimised)
        if lacking and can_compare and backend.level != backend.levels[0]:
            assert isinstance(result, Outcome)
            if succeeded(self._attempt(job, backend.levels[0])):
                # The optimiser itself made something that the compiler cannot run.
                text = f"{result.message}\nThe model runs at level {backend.levels[0]}."
                return result._replace(verdict=Verdict.ERROR, message=text)
        return result

    def rerun(self, job: Job) -> RunResult | Outcome:
        """Run the model that was kept, on the job's inputs."""
        return self._attempt(job, None, keep=True)

    def run_until(self, job: Job, stage: str, level: str) -> Outcome | None:
        """Run to the end of `stage`, and return any failure."""
        try:
            result = self._attempt(job, level, last_stage=stage)
        except _StageEnded:
            return None
        return result if isinstance(result, Outcome) and not succeeded(result) else None

    def compile(self, job: Job) -> Outcome:
        """Compile unoptimised, and do not run."""
        result = self._attempt(job, self.backend.levels[0], runs=False)
        return result if isinstance(result, Outcome) else COMPILED

    def _attempt(
        self,
        job: Job,
        level: str | None,
        last_stage: str | None = None,
        keep: bool = False,
        runs: bool = True,
    ) -> RunResult | Outcome:
        named: list[str] = []

        def enter(stage: str) -> None:
            if named and named[-1] == last_stage:
                raise _StageEnded
            named.append(stage)
            self.state.enter(stage)

        self.state.enter(Stage.COMPILE)
        try:
            if level or not self._compiled:
                self._compiled = self._resolved.compile(
                    job.model, level or self.backend.level, enter
                )
            if not (runs and self.backend.runs):
                return COMPILED
            enter(Stage.RUN)
            if self.backend.runs_twice:
                with contextlib.suppress(Exception):
                    self._compiled(_halved(job.inputs))
            # A compiler may write to its inputs, and the case must stay as it is.
            inputs = {name: data.copy() for name, data in job.inputs.items()}
            results = as_arrays(self._compiled(inputs))
            # Freeing a model is the compiler's code too, and can crash.
            self._compiled = self._compiled if keep else None
        except BaseException as error:
            if not is_failure(error):
                raise
            outcome = self._outcome_of(error)
            if self.backend.spec.target == "cuda" and outcome.verdict is not Verdict.UNSUPPORTED:
                # After some errors, CUDA refuses all work until the process ends.
                self.state.mark_spoilt()
            return outcome
        finally:
            self.state.enter(Stage.ORACLE)
        return job.named(results)

    def _outcome_of(self, error: BaseException) -> Outcome:
        backend, stage, message = self.backend, self.state.stage, text_of(error)
        if full := _FULL_DISK.search(message):
            return Outcome(Verdict.INVALID, stage, f"the compiler cannot write: {full[0]}")
        if backend.spec.target == "cuda" and (full := _FULL_GPU.search(message)):
            return Outcome(Verdict.INVALID, stage, f"the GPU's memory is full: {full[0]}")
        if isinstance(error, RemoteError):
            blamed, stack = error.blame, error.stack
        else:
            blamed, stack = blame(backend, stage, error), stack_of(error)
        if blamed.is_setup:
            raise UsageError(f"{backend.name}: {message}")
        if blamed.own_fault:
            return Outcome(Verdict.INVALID, stage, _abridged(blamed.own_fault))
        if blamed.signal < 0:
            return Outcome(Verdict.CRASH, stage, _abridged(message))
        if blamed.signal:
            verdict, _, cause, *_ = explain_exit(-blamed.signal)
            output = _abridged(both_ends(message)) if verdict is Verdict.CRASH else ""
            return Outcome(verdict, stage, f"{cause}\n{output}".strip())
        text = _abridged(f"{type(error).__name__}: {message.strip()}")
        # Triage calls these later, where their mistakes would end the command.
        for method, argument in (("gist", text), ("former_gist", text), ("origin", stack)):
            try:
                getattr(backend, method)(argument)
            except Exception as second:
                return Outcome(Verdict.INVALID, stage, method_fault(backend, method, second))
        verdict = Verdict.UNSUPPORTED if blamed.is_unsupported else Verdict.ERROR
        return Outcome(verdict, stage, text, stack=stack)
