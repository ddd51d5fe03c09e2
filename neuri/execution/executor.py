"""The Executor: using the back ends in a sandbox, from a process that outlives their crashes."""

import contextlib
import os
import signal
from collections.abc import Callable, Collection, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any

from neuri.abstract.graph import Case
from neuri.abstract.outputs import RunResult
from neuri.abstract.program_result import Variant
from neuri.abstract.samples import Trace
from neuri.abstract.tensor import Arrays
from neuri.backends.base import BackendSpec, Gap, Kernel
from neuri.backends.registry import create
from neuri.backends.specs import eager_of
from neuri.errors import UsageError
from neuri.execution import tasks
from neuri.execution.attempt import Attempt
from neuri.execution.job import Job
from neuri.execution.judge import attribute, excuse_runtime, judge
from neuri.execution.sandbox.client import ONE_THREAD, Sandbox
from neuri.execution.sandbox.shared_state import pack
from neuri.execution.tasks import ScriptRun
from neuri.oracles.base import Eager, Values
from neuri.oracles.compare import plain
from neuri.oracles.registry import oracle_of
from neuri.oracles.verdict import Outcome, Verdict

# A script imports its compiler, and starts with cold caches.
_SCRIPT_START_UP = 90.0


class Stopped(Exception):
    """The sandbox was stopped, so nothing more can be run."""


class Executor:
    """Runs one task at a time. With `fresh`, a task gets a child that has run nothing yet."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        # What the sandbox's children have spent on these tasks.
        self.cpu_seconds = 0.0
        # How long the last task took, as the timeout counts.
        self.last_seconds = 0.0
        self._last_evaluated: tuple[Case, Values] | None = None

    def version(self, spec: BackendSpec) -> str:
        return self.sandbox.version(spec)

    def _submit(self, task: Any, argument: Any, **options: Any) -> Any:
        """Return the task's answer, or the Outcome of its child's death."""
        result = self.sandbox.run(task, argument, survives_soft_stop=True, **options)
        self.cpu_seconds += result.cpu_seconds
        self.last_seconds = result.seconds
        if result.death:
            return result.death.outcome
        if not result.events:
            raise Stopped
        return result.events[0]

    # Running and judging.

    def run(
        self, spec: BackendSpec, job: Job, fresh: bool = False, timeout: float | None = None
    ) -> RunResult | Outcome:
        return self._submit(tasks.run, (spec, job, b""), fresh=fresh, timeout=timeout)

    def _run_remembered(
        self, spec: BackendSpec, case: Case, job: Job, fresh: bool, timeout: float | None
    ) -> RunResult | Outcome:
        """Run the job, and put its case into the child's history."""
        argument = spec, job, pack(Attempt(-1, spec, case))
        return self._submit(tasks.run, argument, fresh=fresh, timeout=timeout)

    def run_case(
        self, spec: BackendSpec, case: Case, variant: Variant | None = None
    ) -> RunResult | Outcome:
        return self.run(spec, Job.of(case, create(spec), variant))

    def compile(self, spec: BackendSpec, job: Job) -> Outcome:
        """Compile the model unoptimised, and do not run it."""
        return self._submit(tasks.compile_only, (spec, job))

    def run_until(self, spec: BackendSpec, case: Case, stage: str) -> Outcome:
        """Run the case only to the end of a front end's stage."""
        return self._submit(tasks.run_until, (spec, Job.of(case, create(spec)), stage))

    def eager(self, spec: BackendSpec) -> Eager:
        """Return the function that runs a case in the back end's framework, with no compiler."""

        return lambda case, variant=None: self.run_case(eager_of(create(spec)).spec, case, variant)

    def evaluate(self, spec: BackendSpec, case: Case) -> Values:
        """Ask the case's oracle for its values. Asking again for the same case costs nothing."""
        if self._last_evaluated is None or self._last_evaluated[0] is not case:
            self._last_evaluated = case, oracle_of(case.graph).evaluate(case, self.eager(spec))
        return self._last_evaluated[1]

    def expected(self, spec: BackendSpec, case: Case) -> Values:
        """Return the values of the case's outputs alone."""
        values = self.evaluate(spec, case)
        return {name: values[name] for name in case.graph.outputs if name in values}

    def run_and_judge(
        self, spec: BackendSpec, case: Case, fresh: bool = False, timeout: float | None = None
    ) -> Outcome:
        values, job = self.evaluate(spec, case), Job.of(case, create(spec))
        result = self._run_remembered(spec, case, job, fresh, timeout)
        seconds = self.last_seconds
        outcome = judge(case, values, job, result, self.eager(spec))
        outcome = excuse_runtime(
            create(spec), outcome, lambda on: self.run_and_judge(on.spec, case, timeout=timeout)
        )
        self.last_seconds = seconds
        return outcome

    def run_in_turn(
        self, spec: BackendSpec, cases: Sequence[Case], timeout: float | None = None
    ) -> Outcome:
        """Run the cases in one fresh child, and judge the last. A death ends the sequence."""
        *earlier, last = cases
        self.evaluate(spec, last)
        for number, case in enumerate(earlier):
            job = Job.of(case, create(spec))
            result = self._run_remembered(spec, case, job, number == 0, timeout)
            if isinstance(result, Outcome) and result.verdict in (Verdict.CRASH, Verdict.TIMEOUT):
                return result
        return self.run_and_judge(spec, last, not earlier, timeout)

    def fired(self, spec: BackendSpec, case: Case) -> list[str] | None:
        """List the passes that are seen to change the model, or None if it does not compile."""
        answer = self._submit(tasks.fired, (spec, Job.of(case, create(spec))))
        return None if isinstance(answer, Outcome) else answer

    def attribute(
        self, spec: BackendSpec, case: Case, outcome: Outcome
    ) -> tuple[BackendSpec, Outcome]:
        """Return the back end that the case's failure counts against, and how that one fails."""
        backend = create(spec)
        at_fault, outcome = attribute(
            backend, Job.of(case, backend), outcome, lambda on: self.run_and_judge(on.spec, case)
        )
        return at_fault.spec, outcome

    def time_runs(self, spec: BackendSpec, job: Job, count: int) -> list[float]:
        """Return the seconds of each run, or nothing if one fails."""
        answer = self._submit(tasks.time_runs, (spec, job, count))
        return [] if isinstance(answer, Outcome) else answer

    def run_script(self, spec: BackendSpec, text: str, may_fork: bool = False) -> ScriptRun:
        """Run a reproducer in a new interpreter and an empty folder.

        With `may_fork`, it runs in a fork that has imported the compiler and not yet used it.
        """
        if may_fork and not spec.python:
            answer = self._submit(tasks.run_script_forked, (spec, text), fresh=True)
            if not isinstance(answer, Outcome):
                return answer
        paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
        argument = (spec, text, os.environ | ONE_THREAD | own)
        timeout = self.sandbox.timeout + _SCRIPT_START_UP
        answer = self._submit(tasks.run_script, argument, timeout=timeout)
        return ScriptRun(-signal.SIGKILL, answer.message) if isinstance(answer, Outcome) else answer

    # The back end's other methods. Any failure is a UsageError, unless one says otherwise.

    def _call(self, spec: BackendSpec, error_prefix: str, method: Callable[[Any], Any]) -> Any:
        answer = self._submit(tasks.call_method, (spec, method, error_prefix))
        if isinstance(answer, Outcome):
            raise UsageError(f"{error_prefix}{answer.message.splitlines()[0]}")
        return answer

    def check_options(self, spec: BackendSpec) -> None:
        if spec.options:
            self._call(spec, "", methodcaller("check_options"))

    def passes(self, spec: BackendSpec, level: str) -> list[str]:
        """List the passes that can be switched off, or none if the back end fails to."""
        try:
            return list(self._call(spec, "", methodcaller("passes", level)))
        except UsageError:
            return []

    def watched_passes(self, spec: BackendSpec) -> list[str]:
        """List the passes that can be seen to fire, or none if the back end fails to."""
        with contextlib.suppress(UsageError):
            if create(spec).shows_passes:
                return list(self._call(spec, "", methodcaller("watched_passes")))
        return []

    def declared_gaps(self, spec: BackendSpec, operators: Collection[str]) -> list[Gap]:
        prefix = f"{create(spec).name} cannot list its gaps: "
        return list(self._call(spec, prefix, methodcaller("declared_gaps", operators)))

    def profile(self, spec: BackendSpec, job: Job, runs: int) -> list[list[Kernel]]:
        prefix = f"{create(spec).name} cannot time the model: "
        return list(self._call(spec, prefix, methodcaller("profile", job.model, job.inputs, runs)))

    def has_operator(self, spec: BackendSpec, file_format: str, name: str) -> bool | None:
        prefix = f"{create(spec).name} cannot list its operators: "
        return self._call(spec, prefix, methodcaller("has_operator", file_format, name))

    def native_files(self, eager: BackendSpec, job: Job) -> dict[str, bytes]:
        prefix = "the framework cannot save the model: "
        return dict(self._call(eager, prefix, methodcaller("native", job.model)))

    def native_weights(self, eager: BackendSpec, path: Path) -> Arrays:
        prefix = f"{path} does not hold plain tensors by name, and nothing else is loaded: "
        weights = self._call(eager, prefix, methodcaller("native_weights", str(path.absolute())))
        return {name: plain(data) for name, data in (weights or {}).items()}

    def trace(self, spec: BackendSpec, function: Case) -> Trace:
        eager = eager_of(create(spec))
        method = methodcaller("trace", Job.of(function, eager).model)
        found: Trace = self._call(eager.spec, "the function cannot be traced: ", method)
        return found

    def as_onnx(self, eager: BackendSpec, job: Job, path: Path) -> bytes:
        prefix = f"PyTorch cannot export {path}: "
        return bytes(self._call(eager, prefix, methodcaller("as_onnx", job.model)))
