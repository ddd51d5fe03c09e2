"""The Executor's tasks. Each runs in the sandbox's child, and emits its answer."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.external.client import resolve
from neuri.execution.job import Job
from neuri.execution.runner import Runner
from neuri.execution.sandbox.shared_state import SharedState
from neuri.oracles.verdict import PASSED, Stage


class ScriptRun(NamedTuple):
    code: int
    output: str


def run(state: SharedState, argument: tuple[BackendSpec, Job, bytes]) -> None:
    spec, job, attempt = argument
    if attempt:
        state.remember(attempt)
    state.emit(Runner(create(spec), state).run(job))


def compile_only(state: SharedState, argument: tuple[BackendSpec, Job]) -> None:
    spec, job = argument
    state.emit(Runner(create(spec), state).compile(job))


def run_until(state: SharedState, argument: tuple[BackendSpec, Job, str]) -> None:
    spec, job, stage = argument
    backend = create(spec)
    state.emit(Runner(backend, state).run_until(job, stage, backend.level) or PASSED)


def time_runs(state: SharedState, argument: tuple[BackendSpec, Job, int]) -> None:
    spec, job, count = argument
    backend, times = create(spec), []
    try:
        compiled = resolve(backend).compile(job.model, backend.level, state.enter)
        for _ in range(count):
            state.begin(Stage.RUN)
            began = time.perf_counter()
            compiled(job.inputs)
            times.append(time.perf_counter() - began)
    except Exception:
        # Judging the model tells why.
        times = []
    state.emit(times)


def fired(state: SharedState, argument: tuple[BackendSpec, Job]) -> None:
    spec, job = argument
    try:
        state.emit(resolve(create(spec)).fired(job.model))
    except Exception:
        # The model does not compile.
        state.emit(None)


def call_method(
    state: SharedState, argument: tuple[BackendSpec, Callable[[Backend], Any], str]
) -> None:
    spec, method, error_prefix = argument
    backend = create(spec)
    try:
        state.emit(method(resolve(backend)))
    except Exception as error:
        raise UsageError(f"{error_prefix}{backend.gist(str(error) or repr(error))}") from error


def _as_main(folder: str, variables: dict[str, str]) -> None:
    os.chdir(folder)
    os.environ.update(variables)
    with open("output", "wb") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    try:
        runpy.run_path("repro.py", run_name="__main__")
    except Exception as error:
        # Print it as a new interpreter would, without the frames above the script.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != "repro.py":
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        sys.exit(1)


def run_script_forked(state: SharedState, argument: tuple[BackendSpec, str]) -> None:
    spec, text = argument
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(text, "utf-8")
        arguments = folder, create(spec).script_environment()
        child = multiprocessing.get_context("fork").Process(target=_as_main, args=arguments)
        child.start()
        child.join()
        output = Path(folder, "output").read_text(errors="replace")
    state.emit(ScriptRun(child.exitcode or 0, output))


def run_script(state: SharedState, argument: tuple[BackendSpec, str, dict[str, str]]) -> None:
    spec, text, environment = argument
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(text, "utf-8")
        for name in create(spec).unneeded():
            Path(folder, f"{name}.py").write_text("raise ImportError")
        done = subprocess.run(
            [spec.python or sys.executable, "-u", "repro.py"],
            cwd=folder,
            env=environment | create(spec).script_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output = done.stdout.decode(errors="replace").replace(folder + os.sep, "")
    state.emit(ScriptRun(done.returncode, output))
