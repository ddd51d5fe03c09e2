"""A sandbox's fork server: it imports the compilers, then forks and watches a child.

It never runs a compiler itself, so forking it is safe, and replacing a child costs no imports.
"""

import contextlib
import ctypes
import errno
import faulthandler
import gc
import importlib
import os
import pickle
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import psutil

from neuri.backends.base import SCRATCH_VARIABLE, BackendSpec, SetupError
from neuri.backends.registry import create
from neuri.errors import NotInstalled, UsageError
from neuri.execution.crashes import both_ends, explain_exit
from neuri.execution.external.client import remote_cpu_seconds, resolve
from neuri.execution.sandbox.shared_state import SharedState
from neuri.execution.sandbox.stopwatch import Stopwatch, cpu_seconds
from neuri.oracles.verdict import Outcome, Verdict
from neuri.util.frame_stack import call_with_room

STOP = b"stop"
_TICK = 0.05
_GIB = 1 << 30
# A child that has grown by this share of its cap is replaced between tasks.
_RECYCLE_SHARE = 1 / 6
_PR_SET_PDEATHSIG = 1
# The stages in which neuri's code runs, and not the compiler's.
_OWN_STAGES = ("setup", "generate", "oracle")
_HEAP_DAMAGE = re.compile("SIGSEGV|SIGABRT|SIGBUS")


class ChildExit(NamedTuple):
    """How a child died, or why it was killed."""

    outcome: Outcome
    # What the task last gave `SharedState.set_current_case`. `Sandbox.run` unpickles it.
    current_case: Any
    # What the child last ran, as `SharedState.history` gives it.
    history: tuple[bytes, ...] = ()


class Request(NamedTuple):
    # A function and its argument, which only the child unpickles.
    task: bytes
    # Seconds for each test in it.
    timeout: float
    # The GiB by which the child may grow.
    memory: float
    # Whether it needs a child that has run nothing yet.
    fresh: bool


class Reply(NamedTuple):
    event_log: bytes
    # An exception is one that the task raised.
    end: ChildExit | Exception | None
    cpu_seconds: float
    # How long its last test took, as the timeout counts.
    seconds: float


def _temporary_folder() -> str:
    return os.path.join(os.environ[SCRATCH_VARIABLE], "tmp")


def _full_disk() -> UsageError:
    folder = os.path.dirname(os.environ[SCRATCH_VARIABLE])
    return UsageError(f"the temporary folder {folder} is full", "free some space, or set TMPDIR")


def _serve(connection: Connection, state: SharedState) -> None:
    # A child never exits cleanly, so its compiler never removes its own temporary files.
    os.environ["TMPDIR"] = tempfile.tempdir = _temporary_folder()
    with contextlib.suppress(OSError):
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
        except Exception as failure:
            error = RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
            if getattr(failure, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                error = _full_disk()
        connection.send((error, remote_cpu_seconds()))


class _Child:
    def __init__(self, client: Connection, state: SharedState) -> None:
        self.connection, theirs = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                # A group of its own, so that the compiler's subprocesses die with it.
                os.setpgid(0, 0)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                if sys.platform == "linux":
                    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                client.close()
                self.connection.close()
                call_with_room(lambda: _serve(theirs, state))
            except SystemExit as leaving:
                os._exit(leaving.code if isinstance(leaving.code, int) else 1)
            finally:
                os._exit(1)
        theirs.close()
        self._process = psutil.Process(self.pid)
        self.stopwatch = Stopwatch()
        # What its processes in other environments have spent, as it last said.
        self.remote_seconds = 0.0
        self._baseline = psutil.Process().memory_info().rss

    def growth(self) -> int:
        try:
            return int(self._process.memory_info().rss - self._baseline)
        except psutil.Error:
            return 0

    def cpu_seconds(self) -> float:
        """Its CPU time with that of its subprocesses, which can be read until it is reaped."""
        return cpu_seconds(self._process) + self.remote_seconds

    def kill(self) -> int:
        """Kill it if it lives, reap it, and return its exit code."""
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(self.pid, signal.SIGKILL)
        self.connection.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        shutil.rmtree(_temporary_folder(), ignore_errors=True)
        return code


def _child_exit(cause: Outcome, state: SharedState) -> ChildExit:
    """Add the stage, output and case. A death in neuri's own code is not the compiler's fault."""
    verdict, stage = cause.verdict, state.stage
    output = both_ends(state.output()) if verdict is Verdict.CRASH else ""
    if stage == "oracle" and _HEAP_DAMAGE.search(cause.message):
        # A compiler that has damaged the heap kills whatever allocates next.
        stage = "run"
    elif stage in _OWN_STAGES:
        verdict = Verdict.INVALID
    outcome = Outcome(verdict, stage, f"{cause.message}\n{output}".strip())
    return ChildExit(outcome, state.current_case(), state.history())


class _ForkServer:
    def __init__(self, client: Connection) -> None:
        self._client = client
        self._state = SharedState()
        self._child: _Child | None = None

    def serve(self) -> None:
        try:
            while True:
                if (message := self._client.recv_bytes()) != STOP:
                    self._client.send(self._answer(pickle.loads(message)))
        except (EOFError, OSError):
            self._kill_child()

    def _kill_child(self) -> int:
        child, self._child = self._child, None
        return child.kill() if child else 0

    def _answer(self, request: Request) -> Reply:
        state = self._state
        if self._child and (request.fresh or self._child.connection.poll()):
            self._kill_child()
        state.reset()
        if self._child is None:
            state.clear_history()
        child = self._child = self._child or _Child(self._client, state)
        before = child.cpu_seconds()
        child.connection.send_bytes(request.task)
        end = self._watch(child, request.timeout, request.memory)
        spent = max(child.cpu_seconds() - before, 0.0)
        if isinstance(end, Outcome):
            code = self._kill_child()
            death = _child_exit(end if end.message else explain_exit(code), state)
            return Reply(state.event_log(), death, spent, child.stopwatch.seconds)
        if state.is_spoilt or child.growth() > request.memory * _GIB * _RECYCLE_SHARE:
            self._kill_child()
        return Reply(state.event_log(), end, spent, child.stopwatch.seconds)

    def _watch(self, child: _Child, timeout: float, memory: float) -> Outcome | Exception | None:
        """Wait for the task to end, and return any exception that it raised.

        An Outcome means that the child must be killed or, with no message, that it has died.
        """
        heartbeat, stopwatch = -1, child.stopwatch
        stopwatch.restart()
        while not (ready := wait([child.connection, self._client], _TICK)):
            if heartbeat != self._state.heartbeat:
                heartbeat = self._state.heartbeat
                stopwatch.restart()
            stopwatch.advance()
            if stopwatch.seconds >= timeout:
                return Outcome(Verdict.TIMEOUT, message=f"no result within {timeout:g} s")
            if child.growth() > memory * _GIB:
                cause = f"the worker took over {memory:g} GiB of memory, which is `max_memory=`"
                return Outcome(Verdict.INVALID, message=cause)
        if child.connection not in ready:
            self._client.recv_bytes()
            self._kill_child()
            return None
        try:
            error, child.remote_seconds = child.connection.recv()
        except (EOFError, OSError):
            return Outcome(Verdict.CRASH)
        return error


def _load(spec: BackendSpec) -> str:
    backend = create(spec)
    try:
        return resolve(backend).load()
    except Exception as error:
        if type(error).__name__ == SetupError.__name__:
            raise NotInstalled(f"{backend.name} is not available ({error})") from error
        is_missing = type(error).__name__ == "ModuleNotFoundError"
        state = "is not installed" if is_missing else "is broken"
        state += f" for {spec.python}" if spec.python else ""
        can_install = backend.install and not spec.python
        advice = f"install it with: {backend.install}" if can_install else ""
        raise (NotInstalled if is_missing else UsageError)(
            f"{backend.name} {state} ({type(error).__name__}: {error})", advice
        ) from error


def _load_and_serve(client: Connection) -> None:
    specs, modules = client.recv()
    try:
        versions = [_load(spec) for spec in specs]
    except UsageError as error:
        return client.send(error)
    for module in modules:
        importlib.import_module(module)
    # Garbage collection in a child then skips, and so does not copy, all that the imports built.
    gc.freeze()
    # Collect rarely: tests make many objects and few cycles.
    gc.set_threshold(20_000)
    # A service manager signals every process. This one must last until the supervisor has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    client.send(versions)
    _ForkServer(client).serve()


def main(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ConnectionError, EOFError):
        _load_and_serve(Connection(descriptor))
    # The client may have been killed before it could do this.
    shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
    # Skip the frameworks' own clean-up, which takes seconds.
    os._exit(0)
