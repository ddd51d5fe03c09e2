"""The supervisor's pool of workers: which are idle, which are busy, and which were refused."""

import contextlib
import logging
import pickle
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from neuri.backends.base import BackendSpec
from neuri.errors import UsageError
from neuri.execution.sandbox.client import MEMORY, Sandbox, Versions
from neuri.execution.sandbox.shared_state import pack
from neuri.fuzzer.workers.dask_client import DaskTransport
from neuri.fuzzer.workers.local import LocalTransport
from neuri.fuzzer.workers.protocol import (
    Message,
    Response,
    SandboxConfig,
    Task,
    Transport,
    Unavailable,
    WorkerConfig,
    WorkerId,
)
from neuri.fuzzer.workers.sandbox_slot import check_versions

T = TypeVar("T")
Call = Callable[[Sandbox], Any]

TICK = 0.2
_CALL_TRIES = 3
# Seconds to wait for another worker when all so far were refused.
_REFUSED_WAIT = 10.0
_log = logging.getLogger("neuri")


class Cluster(NamedTuple):
    address: str
    # Seconds to wait while it has no worker.
    wait_timeout: float
    files: Mapping[str, bytes]


class PoolConfig(NamedTuple):
    # The number of workers. On a cluster, None takes every thread.
    jobs: int | None
    memory: float = MEMORY
    cluster: Cluster | None = None
    # The GPUs that local workers are spread over, as CUDA_VISIBLE_DEVICES names them.
    gpus: tuple[str, ...] = ()


class WorkerLost(NamedTuple):
    """Stands for the result of a task whose worker was lost."""

    problem: str


def _installed(config: SandboxConfig) -> Versions:
    """Return the compilers' versions on this machine. A login node may have none."""
    with contextlib.suppress(UsageError), Sandbox(*config) as sandbox:
        return sandbox.versions
    return {}


def _run_task(sandbox: Sandbox, call: Call) -> Any:
    return call(sandbox)


class WorkerPool:
    """Runs tasks on workers. A task names, by its position, the sandbox that it needs."""

    def __init__(self, sandboxes: Sequence[SandboxConfig], pool_config: PoolConfig) -> None:
        size, memory, cluster, gpus = pool_config
        self._sandboxes, self._config, self.cluster = sandboxes, pool_config, cluster
        # The sandbox that each worker was last given a task for.
        self.held: dict[WorkerId, int] = {}
        # How long each sandbox took to open, the last time.
        self.opening_seconds = [0.0] * len(sandboxes)
        # Why a machine cannot open a sandbox.
        self._unavailable: dict[tuple[str, int], str] = {}
        self.idle: list[WorkerId] = []
        self.busy: dict[WorkerId, Any] = {}
        self._versions: Versions = {}
        self._refused: dict[str, str] = {}
        self._empty_since: float | None = None
        self._has_warned = self._has_admitted = False
        config = WorkerConfig(tuple(sandboxes), memory, cluster and cluster.files)
        self._transport: Transport = (
            DaskTransport(config, cluster.address, size)
            if cluster
            else LocalTransport(config, size or 1, gpus)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def __len__(self) -> int:
        return len(self.idle) + len(self.busy)

    def start(self) -> None:
        """Wait for the workers: all that are local, or the first of a cluster."""
        if self.cluster and len(self._sandboxes) == 1:
            self._versions = _installed(self._sandboxes[0])
        while len(self) < (1 if self.cluster else self._config.jobs or 1):
            self.poll()

    def version(self, spec: BackendSpec) -> str:
        return self._versions[spec.type, spec.python]

    def can_open(self, worker: WorkerId, sandbox: int) -> bool:
        return (worker.machine, sandbox) not in self._unavailable

    def problem_of(self, sandbox: int) -> str:
        """Say why none of the present workers can open the sandbox, if that is so."""
        machines = [worker.machine for worker in (*self.idle, *self.busy)]
        problems = [self._unavailable.get((machine, sandbox), "") for machine in machines]
        return problems[0] if problems and all(problems) else ""

    def assign(
        self, worker: WorkerId, sandbox: int, function: Callable[[Sandbox, T], Any], work: T
    ) -> None:
        self.idle.remove(worker)
        self.busy[worker], self.held[worker] = work, sandbox
        self._transport.send(worker, pack(Task(sandbox, function, work, self._versions)))

    def broadcast(self, message: bytes) -> None:
        self._transport.broadcast(message)

    def call_all(self, calls: Sequence[Sequence[Call]]) -> list[list[Any] | UsageError]:
        """Make each sandbox's calls, all side by side. No other task may be running.

        Return for each sandbox the results of its calls, or else the first error.
        """
        numbers = {call: number for number, group in enumerate(calls) for call in group}
        waiting, results, losses = list(numbers), dict[Call, Any](), Counter[int]()
        errors: dict[int, UsageError] = {}
        while (waiting or self.busy) and len(errors) < len(calls):
            for worker in list(self.idle):
                if call := next((c for c in waiting if self.can_open(worker, numbers[c])), None):
                    waiting.remove(call)
                    self.assign(worker, numbers[call], _run_task, call)
            for call, result in self.poll():
                number = numbers[call]
                losses[number] += isinstance(result, WorkerLost)
                if isinstance(result, UsageError):
                    errors.setdefault(number, result)
                elif not isinstance(result, WorkerLost | Unavailable):
                    results[call] = result
                elif losses[number] < _CALL_TRIES:
                    waiting.append(call)
                else:
                    problem = f"{_CALL_TRIES} workers in a row were lost: {result.problem}"
                    errors.setdefault(number, UsageError(problem))
            for number in (numbers[call] for call in waiting):
                if problem := self.problem_of(number):
                    errors.setdefault(number, UsageError(problem))
            waiting = [call for call in waiting if numbers[call] not in errors]
        return [errors.get(n) or [results[call] for call in group] for n, group in enumerate(calls)]

    def poll(self) -> list[tuple[Any, Any]]:
        """Wait briefly, and return each ended task with its result.

        That may be a UsageError, WorkerLost or Unavailable.
        """
        done = list(filter(None, map(self._handle, self._transport.receive(TICK))))
        if self.cluster and not done:
            self._check_wait_timeout(self.cluster)
        return done

    def _handle(self, message: Message) -> tuple[Any, Any] | None:
        worker, answer, problem = message
        lost = Response(WorkerLost(problem or "it left"), [])
        response: Response = pickle.loads(answer) if answer else lost
        for warning in response.warnings:
            _log.warning("%s", warning)
        if worker not in self.busy and worker not in self.idle:
            if answer or problem:
                self._admit(worker, response)
            return None
        if answer:
            self.idle.append(worker)
            self._note_opening(worker, response)
        else:
            _log.warning("lost %s: %s", self._transport.name(worker), response.value.problem)
            self.idle = [other for other in self.idle if other != worker]
            self.held.pop(worker, None)
        return (self.busy.pop(worker), response.value) if worker in self.busy else None

    def _note_opening(self, worker: WorkerId, response: Response) -> None:
        if response.versions:
            self._versions = response.versions | self._versions
            self.opening_seconds[self.held[worker]] = response.opening_seconds
        if isinstance(response.value, Unavailable):
            key, problem = (worker.machine, self.held.pop(worker)), response.value.problem
            if problem and key not in self._unavailable:
                self._unavailable[key] = problem
                if self.cluster:
                    _log.warning("on %s: %s", self._transport.name(worker), problem)

    def _refusal(self, handshake: Response) -> UsageError | None:
        if isinstance(handshake.value, WorkerLost | Unavailable):
            return UsageError(handshake.value.problem)
        if handshake.versions:
            try:
                check_versions(self._sandboxes[0].specs, handshake.versions, self._versions)
            except UsageError as error:
                return error
            self._versions = self._versions or handshake.versions
        return None

    def _admit(self, worker: WorkerId, handshake: Response) -> None:
        if isinstance(handshake.value, Unavailable) and not handshake.value.problem:
            # It has started while the campaign ends.
            return None
        if (error := self._refusal(handshake)) is None:
            self._has_admitted = True
            if handshake.versions:
                self.held[worker] = 0
            return self.idle.append(worker)
        self._transport.refuse(worker)
        if not self.cluster:
            raise error
        if worker.machine not in self._refused:
            self._refused[worker.machine] = f"refused {self._transport.name(worker)}: {error}"
            _log.warning("%s", self._refused[worker.machine])
        return None

    def _check_wait_timeout(self, cluster: Cluster) -> None:
        now = time.monotonic()
        if not self._transport.is_empty():
            self._empty_since, self._has_warned = None, False
            return
        self._empty_since = self._empty_since or now
        waited, all_refused = now - self._empty_since, self._refused and not self._has_admitted
        limit = min(_REFUSED_WAIT, cluster.wait_timeout) if all_refused else cluster.wait_timeout
        if waited > limit:
            reason = [*self._refused.values()][-1] if all_refused else "see `cluster_wait=`"
            raise UsageError(
                f"{cluster.address} has had no usable worker for {waited:.0f} s; {reason}"
            )
        if waited > 2 and not self._has_warned:
            self._has_warned = True
            _log.warning("waiting for a worker at %s", cluster.address)
