"""Running tasks in a process that may crash or hang, from one that imports no compiler."""

import contextlib
import io
import os
import pickle
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Self, TypeVar

from neuri.backends.base import SCRATCH_VARIABLE, BackendSpec
from neuri.backends.specs import with_eager
from neuri.errors import UsageError
from neuri.execution.sandbox.forkserver import STOP, ChildExit, Request
from neuri.execution.sandbox.shared_state import SharedState, log_file, output_tail, pack
from neuri.util.spawn import spawn

T = TypeVar("T")
# By the back end's type and interpreter.
Versions = dict[tuple[str, str | None], str]

# Parallelism comes from processes, so no library may start threads of its own.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS"), "1"
)
# The GiB by which a child may grow.
MEMORY = 6.0


class ForkServerLost(UsageError):
    pass


class _StopState(Enum):
    RUNNING = auto()
    TESTS_STOPPED = auto()
    ALL_STOPPED = auto()


class Result(NamedTuple):
    """All that a task emitted, up to its end or its child's death."""

    events: list[Any]
    death: ChildExit | None = None
    cpu_seconds: float = 0.0
    # How long its last test took, as the timeout counts.
    seconds: float = 0.0


def _unpickled(data: bytes) -> list[Any]:
    stream, items = io.BytesIO(data), []
    # A child that is killed may leave half of its last item.
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            items.append(pickle.load(stream))
    return items


def _with_case_unpickled(death: ChildExit) -> ChildExit:
    try:
        return death._replace(current_case=pickle.loads(death.current_case))
    except (EOFError, pickle.UnpicklingError):
        return death._replace(current_case=None)


class Sandbox:
    """Runs tasks in a child, which is replaced when it dies. The fork server imports `modules`."""

    def __init__(
        self,
        specs: Sequence[BackendSpec],
        timeout: float,
        modules: Sequence[str] = (),
        memory: float = MEMORY,
    ) -> None:
        self._names = " and ".join(spec.type for spec in specs)
        self._specs = with_eager(specs)
        self.timeout = timeout
        self._memory = memory
        self.healthy_specs: list[BackendSpec] = []
        self.scratch = tempfile.mkdtemp(prefix="neuri-")
        self._output = log_file()
        self._sending = threading.Lock()
        self._versions: Versions = {}
        self._state = _StopState.RUNNING
        self._last_task_survives = False
        environment = os.environ | ONE_THREAD | {SCRATCH_VARIABLE: self.scratch}
        # Ctrl-C is for the supervisor alone, or it would pass for a crash.
        self._connection, self._fork_server = spawn(
            "neuri.execution.sandbox.forkserver", self._output, environment, new_session=True
        )
        self._connection.send((self._specs, modules))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        try:
            self._fork_server.wait(5 if self._versions else 0)
        except subprocess.TimeoutExpired:
            self._fork_server.kill()
            self._fork_server.wait()
        self._output.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            lines = output_tail(self._output.fileno()).splitlines()
            raise ForkServerLost(
                f"the process that holds {self._names} ended with code {self._fork_server.wait()}"
                + (f": {lines[-1]}" if lines else "")
            ) from None

    def version(self, spec: BackendSpec) -> str:
        return self.versions[spec.type, spec.python]

    @property
    def versions(self) -> Versions:
        """The compilers' versions, once they are imported. Options do not affect a version."""
        if not self._versions:
            if isinstance(answer := self._receive(), UsageError):
                raise answer
            builds = [(spec.type, spec.python) for spec in self._specs]
            self._versions = dict(zip(builds, answer, strict=True))
        return self._versions

    def run(
        self,
        task: Callable[[SharedState, T], None],
        argument: T,
        *,
        fresh: bool = False,
        timeout: float | None = None,
        survives_soft_stop: bool = False,
    ) -> Result:
        """Call a module-level function in the child, or with `fresh` in a new child.

        After `stop` it does nothing, except that `survives_soft_stop` lets a task outlast
        `stop(everything=False)`.
        """
        self.versions  # noqa: B018
        request = Request(pack((task, argument)), timeout or self.timeout, self._memory, fresh)
        with self._sending, contextlib.suppress(OSError):
            if self._is_stopped(survives_soft_stop):
                return Result([])
            self._last_task_survives = survives_soft_stop
            self._connection.send(request)
        event_log, end, cpu_seconds, seconds = self._receive()
        if isinstance(end, Exception):
            raise end
        death = None if end is None else _with_case_unpickled(end)
        return Result(_unpickled(event_log), death, cpu_seconds, seconds)

    def _is_stopped(self, survives_soft_stop: bool) -> bool:
        if self._state is _StopState.TESTS_STOPPED:
            return not survives_soft_stop
        return self._state is _StopState.ALL_STOPPED

    def stop(self, everything: bool = True) -> None:
        """End the running task, which still returns its events. Any thread may call this."""
        with self._sending, contextlib.suppress(OSError):
            if self._state is not _StopState.ALL_STOPPED:
                self._state = _StopState.ALL_STOPPED if everything else _StopState.TESTS_STOPPED
            if everything and not self._versions:
                self._fork_server.kill()
            elif self._is_stopped(self._last_task_survives):
                self._connection.send_bytes(STOP)
