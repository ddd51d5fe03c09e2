"""The process behind a sandbox: it imports the compilers, then forks and watches a worker.

It never runs a compiler itself, so forking it is safe, and replacing a worker costs no imports.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import psutil

from neuri.backends.base import SCRATCH_VARIABLE, BackendSpec
from neuri.backends.registry import create
from neuri.errors import NotInstalled, UsageError
from neuri.execution.external.client import resolve
from neuri.execution.sandbox.shared_state import SharedState, output_tail
from neuri.oracles.verdict import Verdict

STOP = b"stop"
_TICK = 0.05
_GIB = 1 << 30
# A worker that has grown by this share of its cap is replaced between tasks.
_RECYCLE_SHARE = 1 / 6
# No compiler ends itself with these. They come from the user, or from a system short of memory.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1


class Ending(NamedTuple):
    """How a worker died."""

    verdict: Verdict
    cause: str
    stage: str
    output: str
    current_case: bytes


class Request(NamedTuple):
    # A function and its argument, which only the worker unpickles.
    task: bytes
    # Seconds for each test in it.
    timeout: float
    # The GiB by which the worker may grow.
    memory: float
    # It needs a worker that has run nothing yet.
    fresh: bool


class Reply(NamedTuple):
    event_log: bytes
    # An Ending, an exception that the task raised, or None.
    end: Any
    cpu_seconds: float


class _Lost(NamedTuple):
    """A worker that has died or must be killed. With no cause, its exit status tells."""

    cause: str = ""
    verdict: Verdict = Verdict.CRASH


def _temporary_folder() -> str:
    return os.path.join(os.environ[SCRATCH_VARIABLE], "tmp")


def _serve(connection: Connection, state: SharedState) -> None:
    # A worker never ends in order, so its compiler never removes its own temporary files.
    os.environ["TMPDIR"] = tempfile.tempdir = _temporary_folder()
    os.makedirs(tempfile.tempdir, exist_ok=True)
    # TVM installs a handler of its own on import, which this one then calls.
    faulthandler.enable(all_threads=False)
    while True:
        task, argument = connection.recv()
        error: Exception | None = None
        try:
            task(state, argument)
        except UsageError as failure:
            error = UsageError(str(failure))
        except Exception:
            error = RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
        connection.send(error)


class _Worker:
    def __init__(self, supervisor: Connection, state: SharedState) -> None:
        self.connection, theirs = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                # A group of its own, so that the compiler's child processes die with it.
                os.setpgid(0, 0)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                if sys.platform == "linux":
                    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                supervisor.close()
                self.connection.close()
                _serve(theirs, state)
            except SystemExit as leaving:
                os._exit(leaving.code if isinstance(leaving.code, int) else 1)
            finally:
                os._exit(1)
        theirs.close()
        self._process = psutil.Process(self.pid)
        self._baseline = psutil.Process().memory_info().rss

    def growth(self) -> int:
        try:
            return int(self._process.memory_info().rss - self._baseline)
        except psutil.Error:
            return 0

    def cpu_seconds(self) -> float:
        """It can be read until the dead process is collected."""
        try:
            return float(sum(self._process.cpu_times()[:4]))
        except psutil.Error:
            return 0.0

    def end(self) -> _Lost:
        """Kill it if it lives, and say how it ended."""
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(self.pid, signal.SIGKILL)
        self.connection.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        shutil.rmtree(_temporary_folder(), ignore_errors=True)
        if code >= 0:
            return _Lost(f"the process exited with code {code}")
        name = {number.value: number.name for number in signal.Signals}.get(-code)
        if -code in _FROM_OUTSIDE:
            cause = f"the worker was ended from outside, by {name}; is the machine out of memory?"
            return _Lost(cause, Verdict.INVALID)
        return _Lost(f"the process was killed by {name or f'signal {-code}'}")


class _Keeper:
    def __init__(self, supervisor: Connection) -> None:
        self._supervisor = supervisor
        self._state = SharedState()
        self._worker: _Worker | None = None

    def serve(self) -> None:
        try:
            while True:
                if (message := self._supervisor.recv_bytes()) != STOP:
                    self._supervisor.send(self._answer(pickle.loads(message)))
        except (EOFError, OSError):
            self._dismiss()

    def _dismiss(self) -> _Lost:
        worker, self._worker = self._worker, None
        return worker.end() if worker else _Lost()

    def _answer(self, request: Request) -> Reply:
        state = self._state
        if self._worker and (request.fresh or self._worker.connection.poll()):
            self._dismiss()
        state.reset()
        worker = self._worker = self._worker or _Worker(self._supervisor, state)
        before = worker.cpu_seconds()
        worker.connection.send_bytes(request.task)
        end = self._attend(worker, request.timeout, request.memory)
        spent = max(worker.cpu_seconds() - before, 0.0)
        if isinstance(end, _Lost):
            ending = self._dismiss()
            cause, verdict = end if end.cause else ending
            end = Ending(verdict, cause, state.stage, output_tail(2), state.current_case())
        elif worker.growth() > request.memory * _GIB * _RECYCLE_SHARE:
            self._dismiss()
        return Reply(state.event_log(), end, spent)

    def _attend(self, worker: _Worker, timeout: float, memory: float) -> Any:
        heartbeat, waited, before = -1, 0.0, time.monotonic()
        while not (ready := wait([worker.connection, self._supervisor], _TICK)):
            now = time.monotonic()
            # A long gap between ticks means that the machine slept, not that the test hangs.
            waited = (
                waited + min(now - before, 10 * _TICK)
                if heartbeat == self._state.heartbeat
                else 0.0
            )
            heartbeat, before = self._state.heartbeat, now
            if waited >= timeout:
                return _Lost(f"no result within {timeout:g} s", Verdict.TIMEOUT)
            if worker.growth() > memory * _GIB:
                cause = f"the worker took over {memory:g} GiB of memory, which is fuzz.max_memory"
                return _Lost(cause, Verdict.INVALID)
        if worker.connection not in ready:
            self._supervisor.recv_bytes()
            self._dismiss()
            return None
        try:
            return worker.connection.recv()
        except (EOFError, OSError):
            return _Lost()


def _load(spec: BackendSpec) -> str:
    backend = create(spec)
    try:
        return resolve(backend).load()
    except Exception as error:
        is_missing = type(error).__name__ == "ModuleNotFoundError"
        state = "is not installed" if is_missing else "is broken"
        state += f" for {spec.python}" * bool(spec.python)
        advice = f"; install it with: {backend.install}" * bool(backend.install and not spec.python)
        raise (NotInstalled if is_missing else UsageError)(
            f"{backend.name} {state} ({type(error).__name__}: {error}){advice}"
        ) from error


def _keep(supervisor: Connection) -> None:
    specs, modules = supervisor.recv()
    try:
        versions = [_load(spec) for spec in specs]
    except UsageError as error:
        return supervisor.send(type(error)(str(error)))
    for module in modules:
        importlib.import_module(module)
    # Collections in a worker then skip, and so do not copy, all that the imports built.
    gc.freeze()
    # Tests make many objects and hardly a cycle.
    gc.set_threshold(20_000)
    # A service manager signals every process. This one ends when its supervisor has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    supervisor.send(versions)
    _Keeper(supervisor).serve()


def main(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ConnectionError, EOFError):
        _keep(Connection(descriptor))
    # The supervisor may have been killed. A framework's own clean-up takes seconds, for nothing.
    shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
    os._exit(0)
