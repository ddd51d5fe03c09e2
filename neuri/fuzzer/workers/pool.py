"""The supervisor's pool of workers: which are idle, which are busy, and which were refused."""

import contextlib
import logging
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import with_eager
from neuri.errors import UsageError
from neuri.execution.sandbox.client import MEMORY, Sandbox, Versions
from neuri.execution.sandbox.shared_state import pack
from neuri.fuzzer.workers.dask_client import DaskTransport
from neuri.fuzzer.workers.local import LocalTransport
from neuri.fuzzer.workers.protocol import Message, Response, Transport, WorkerConfig, WorkerId

T = TypeVar("T")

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
    timeout: float
    memory: float = MEMORY
    cluster: Cluster | None = None


class WorkerLost(NamedTuple):
    """Stands for the result of a task whose worker was lost."""

    problem: str


def _installed(specs: Sequence[BackendSpec], timeout: float) -> Versions:
    """Return the compilers' versions on this machine. A login node may have none."""
    with contextlib.suppress(UsageError), Sandbox(specs, timeout) as sandbox:
        return sandbox.versions
    return {}


def _run_task(sandbox: Sandbox, task: Callable[[Sandbox], Any]) -> Any:
    return task(sandbox)


class WorkerPool:
    def __init__(self, specs: Sequence[BackendSpec], pool_config: PoolConfig) -> None:
        size, timeout, memory, cluster = pool_config
        self._specs, self._config, self.cluster = specs, pool_config, cluster
        self.idle: list[WorkerId] = []
        self.busy: dict[WorkerId, Any] = {}
        self._versions: Versions = {}
        self._refused: dict[str, str] = {}
        self._empty_since: float | None = None
        self._has_warned = self._has_admitted = False
        config = WorkerConfig(tuple(specs), timeout, memory, cluster and cluster.files)
        self._transport: Transport = (
            DaskTransport(config, cluster.address, size)
            if cluster
            else LocalTransport(config, size or 1)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def __len__(self) -> int:
        return len(self.idle) + len(self.busy)

    def start(self) -> None:
        """Wait for the workers: all that are local, or the first of a cluster."""
        if self.cluster:
            self._versions = _installed(self._specs, self._config.timeout)
        while len(self) < (1 if self.cluster else self._config.jobs or 1):
            self.poll()

    def version(self, spec: BackendSpec) -> str:
        return self._versions[spec.type, spec.python]

    def assign(self, function: Callable[[Sandbox, T], Any], work: T) -> None:
        self.busy[worker := self.idle.pop()] = work
        self._transport.send(worker, pack((function, work)))

    def broadcast(self, message: bytes) -> None:
        self._transport.broadcast(message)

    def call_all(self, tasks: Sequence[Callable[[Sandbox], Any]]) -> list[Any]:
        """Run the tasks side by side and return their results. No other task may be running."""
        waiting, results, losses = list(tasks), dict[object, Any](), 0
        while len(results) < len(tasks):
            while waiting and self.idle:
                self.assign(_run_task, waiting.pop(0))
            for task, result in self.poll():
                if isinstance(result, UsageError):
                    raise result
                if not isinstance(result, WorkerLost):
                    results[task] = result
                elif (losses := losses + 1) < _CALL_TRIES:
                    waiting.append(task)
                else:
                    raise UsageError(f"{_CALL_TRIES} workers in a row were lost: {result.problem}")
        return [results[task] for task in tasks]

    def poll(self) -> list[tuple[Any, Any]]:
        """Wait briefly, and return each ended task with its result, UsageError or WorkerLost."""
        done = list(filter(None, map(self._handle, self._transport.receive(TICK))))
        if self.cluster and not done:
            self._check_wait_timeout(self.cluster)
        return done

    def _handle(self, message: Message) -> tuple[Any, Any] | None:
        worker, answer, problem = message
        lost = Response(WorkerLost(problem or "it left"), [])
        value, warnings = pickle.loads(answer) if answer else lost
        for warning in warnings:
            _log.warning("%s", warning)
        if worker not in self.busy and worker not in self.idle:
            if answer or problem:
                self._admit(worker, value if answer else UsageError(problem))
            return None
        if answer:
            self.idle.append(worker)
        else:
            _log.warning("lost %s: %s", self._transport.name(worker), value.problem)
            self.idle = [other for other in self.idle if other != worker]
        return (self.busy.pop(worker), value) if worker in self.busy else None

    def _version_error(self, versions: Versions) -> UsageError | None:
        self._versions = self._versions or versions
        for spec in with_eager(self._specs):
            if (theirs := versions[spec.type, spec.python]) != self.version(spec):
                name, ours = create(spec).name, self.version(spec)
                return UsageError(f"{name} is {theirs} there, and the campaign is on {ours}")
        return None

    def _admit(self, worker: WorkerId, handshake: Versions | UsageError) -> None:
        error = handshake if isinstance(handshake, UsageError) else self._version_error(handshake)
        if error is None:
            self._has_admitted = True
            return self.idle.append(worker)
        self._transport.refuse(worker)
        if not self.cluster:
            raise error
        if worker.machine not in self._refused:
            self._refused[worker.machine] = f"refused {self._transport.name(worker)}: {error}"
            _log.warning("%s", self._refused[worker.machine])

    def _check_wait_timeout(self, cluster: Cluster) -> None:
        now = time.monotonic()
        if not self._transport.is_empty():
            self._empty_since, self._has_warned = None, False
            return
        self._empty_since = self._empty_since or now
        waited, all_refused = now - self._empty_since, self._refused and not self._has_admitted
        limit = min(_REFUSED_WAIT, cluster.wait_timeout) if all_refused else cluster.wait_timeout
        if waited > limit:
            reason = [*self._refused.values()][-1] if all_refused else "see fuzz.cluster_wait"
            raise UsageError(
                f"{cluster.address} has had no usable worker for {waited:.0f} s; {reason}"
            )
        if waited > 2 and not self._has_warned:
            self._has_warned = True
            _log.warning("waiting for a worker at %s", cluster.address)
