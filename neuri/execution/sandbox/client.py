"""Running tasks in a process that may crash or hang, from one that imports no compiler."""

import contextlib
import io
import os
import pickle
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from neuri.backends.base import SCRATCH_VARIABLE, BackendSpec
from neuri.backends.registry import with_eager
from neuri.errors import UsageError
from neuri.execution.sandbox.forkserver import STOP, Ending, Request
from neuri.execution.sandbox.shared_state import SharedState, log_file, output_tail, pack
from neuri.oracles.verdict import Outcome, Verdict
from neuri.util.spawn import spawn

T = TypeVar("T")
# By the back end's type and interpreter.
Versions = dict[tuple[str, str | None], str]

# Workers are the parallelism, so no library may start threads of its own.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS"), "1"
)
# The GiB by which a worker may grow.
MEMORY = 6.0
_OWN_STAGES = ("setup", "generate", "oracle")
_DAMAGED = re.compile("SIGSEGV|SIGABRT|SIGBUS")


class ForkServerLost(UsageError):
    pass


class ChildExit(NamedTuple):
    outcome: Outcome
    # What the task last packed for `SharedState.set_current_case`.
    current_case: Any


class Result(NamedTuple):
    """All that a task emitted, up to its end or its worker's death."""

    events: list[Any]
    death: ChildExit | None = None
    cpu_seconds: float = 0.0


def _unpickled(data: bytes) -> list[Any]:
    stream, items = io.BytesIO(data), []
    # A worker that is killed may leave half of its last item.
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            items.append(pickle.load(stream))
    return items


def _death(ending: Ending) -> ChildExit:
    verdict = ending.verdict
    # A compiler that has damaged the heap kills whatever allocates next.
    is_aftermath = ending.stage == "oracle" and _DAMAGED.search(ending.cause)
    if ending.stage in _OWN_STAGES and not is_aftermath:
        verdict = Verdict.INVALID
    output = "\n".join(ending.output.splitlines()[-40:]) * (ending.verdict is Verdict.CRASH)
    current_case = None
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        current_case = pickle.loads(ending.current_case)
    stage = "run" if is_aftermath else ending.stage
    outcome = Outcome(verdict, stage, f"{ending.cause}\n{output}".strip())
    return ChildExit(outcome, current_case)


class Sandbox:
    """One worker at a time, replaced whenever it dies. `modules` are imported ahead of it."""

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
        self.seen_to_work: list[BackendSpec] = []
        self.scratch = tempfile.mkdtemp(prefix="neuri-")
        self._output = log_file()
        self._sending = threading.Lock()
        self._versions: Versions = {}
        # Whether a task is refused, by its `survives_soft_stop`; and that of the task that was last sent.
        self._stopped = {False: False, True: False}
        self._lingering = False
        environment = os.environ | ONE_THREAD | {SCRATCH_VARIABLE: self.scratch}
        # Ctrl-C is for the supervisor alone, or it would pass for a crash.
        self._connection, self._keeper = spawn(
            "neuri.execution.sandbox.forkserver", self._output, environment, new_session=True
        )
        self._connection.send((self._specs, modules))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        try:
            self._keeper.wait(5 if self._versions else 0)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            self._keeper.wait()
        self._output.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            lines = output_tail(self._output.fileno()).splitlines()
            raise ForkServerLost(
                f"the process that holds {self._names} ended with code {self._keeper.wait()}"
                + (f": {lines[-1]}" if lines else "")
            ) from None

    def version(self, spec: BackendSpec) -> str:
        return self.versions[spec.type, spec.python]

    @property
    def versions(self) -> Versions:
        """Wait until the compilers are imported. Options make no difference to a version."""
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
        """Call a module-level function in the worker, or with `fresh` in a new one.

        After `stop` it does nothing. A task that `survives_soft_stop` waits for `stop(everything=True)`.
        """
        self.versions  # noqa: B018
        request = Request(pack((task, argument)), timeout or self.timeout, self._memory, fresh)
        with self._sending, contextlib.suppress(OSError):
            if self._stopped[survives_soft_stop]:
                return Result([])
            self._lingering = survives_soft_stop
            self._connection.send(request)
        event_log, end, cpu_seconds = self._receive()
        if isinstance(end, Exception):
            raise end
        return Result(_unpickled(event_log), None if end is None else _death(end), cpu_seconds)

    def stop(self, everything: bool = True) -> None:
        """From any thread: end the running task, whose events so far are still returned."""
        with self._sending, contextlib.suppress(OSError):
            self._stopped = {False: True, True: everything or self._stopped[True]}
            if everything and not self._versions:
                self._keeper.kill()
            elif self._stopped[self._lingering]:
                self._connection.send_bytes(STOP)
