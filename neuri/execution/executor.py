"""Trying cases on back ends in a sandbox, one at a time, from a process that outlives them."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from neuri.abstract.graph import Case
from neuri.abstract.tensor import Arrays
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.execution.external.client import resolve
from neuri.execution.job import Job
from neuri.execution.judge import examine
from neuri.execution.runner import Runner
from neuri.execution.sandbox.client import ONE_THREAD, Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import PASSED, Outcome

# A script imports its compiler, and starts with cold caches.
_SCRIPT_START_UP = 90.0


class Stopped(Exception):
    """The sandbox was stopped, so nothing more can be tried."""


class ScriptRun(NamedTuple):
    code: int
    output: str


def _examine(state: SharedState, argument: tuple[BackendSpec, Case]) -> None:
    def run(backend: Backend, case: Case) -> Arrays | Outcome:
        state.begin("oracle")
        return Runner(backend, state).run(Job.of(case, backend))

    backend, case = create(argument[0]), argument[1]
    job = Job.of(case, backend)
    result = Runner(backend, state).run(job)
    state.emit(examine(backend, case, evaluate(case), job, result, run))


def _probe(state: SharedState, argument: tuple[BackendSpec, Case, str]) -> None:
    backend, case, stage = create(argument[0]), *argument[1:]
    state.emit(Runner(backend, state).probe(Job.of(case, backend), stage) or PASSED)


def _passes(state: SharedState, argument: tuple[BackendSpec, str]) -> None:
    state.emit(resolve(create(argument[0])).passes(argument[1]))


def _as_main(folder: str) -> None:
    os.chdir(folder)
    with open("output", "wb") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    runpy.run_path("repro.py", run_name="__main__")


def _forked_script(state: SharedState, text: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(text, "utf-8")
        child = multiprocessing.get_context("fork").Process(target=_as_main, args=(folder,))
        child.start()
        child.join()
        output = Path(folder, "output").read_text(errors="replace")
    state.emit(ScriptRun(child.exitcode or 0, output))


def _script(state: SharedState, argument: tuple[BackendSpec, str, dict[str, str]]) -> None:
    spec, text, environment = argument
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(text, "utf-8")
        for name in create(spec).unneeded():
            Path(folder, f"{name}.py").write_text("raise ImportError")
        done = subprocess.run(
            [spec.python or sys.executable, "-u", "repro.py"],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output = done.stdout.decode(errors="replace").replace(folder + os.sep, "")
    state.emit(ScriptRun(done.returncode, output))


class Executor:
    """`cpu_seconds` is what the sandbox's workers have spent for it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.cpu_seconds = 0.0

    def _ask(self, task: Any, argument: Any, **how: Any) -> Any:
        """The task's answer, or the Outcome of its worker's death."""
        events, death, cpu_seconds = self.sandbox.run(
            task, argument, survives_soft_stop=True, **how
        )
        self.cpu_seconds += cpu_seconds
        if not (events or death):
            raise Stopped
        return death.outcome if death else events[0]

    def examine(
        self, spec: BackendSpec, case: Case, fresh: bool = False, timeout: float | None = None
    ) -> Outcome:
        return self._ask(_examine, (spec, case), fresh=fresh, timeout=timeout)

    def probe(self, spec: BackendSpec, case: Case, stage: str) -> Outcome:
        """Only as far as the end of a front end's stage."""
        return self._ask(_probe, (spec, case, stage))

    def passes(self, spec: BackendSpec, level: str) -> list[str]:
        answer = self._ask(_passes, (spec, level))
        return [] if isinstance(answer, Outcome) else answer

    def run_script(self, spec: BackendSpec, text: str, raises: bool = False) -> ScriptRun:
        """In a new interpreter and an empty folder, without what `load` has set up.

        An ONNX script that `raises` does so in any process, so it is spared the compiler's import.
        """
        if raises and spec.format == "onnx" and not spec.python:
            answer = self._ask(_forked_script, text, fresh=True)
            if not isinstance(answer, Outcome):
                return answer
        paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        environment = (
            os.environ
            | ONE_THREAD
            | {
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
                # It would leave its kernels in the user's own cache.
                "TORCHINDUCTOR_CACHE_DIR": os.path.join(self.sandbox.scratch, "inductor"),
            }
        )
        argument = (spec, text, environment)
        answer = self._ask(_script, argument, timeout=self.sandbox.timeout + _SCRIPT_START_UP)
        return ScriptRun(-signal.SIGKILL, answer.message) if isinstance(answer, Outcome) else answer
