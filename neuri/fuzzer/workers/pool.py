"""Which agents are idle, which are busy and with what, and which are not fit to work."""

import contextlib
import logging
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create, with_eager
from neuri.errors import UsageError
from neuri.execution.sandbox.client import MEMORY, Sandbox, Versions
from neuri.execution.sandbox.shared_state import pack
from neuri.fuzzer.workers.dask_client import DaskTransport
from neuri.fuzzer.workers.local import LocalTransport
from neuri.fuzzer.workers.protocol import Message, Response, Transport, WorkerConfig, WorkerId

T = TypeVar("T")
R = TypeVar("R")

TICK = 0.2
_CALL_TRIES = 3
# When every worker so far was refused, others get so many seconds to turn up.
_LAST_CHANCE = 10.0
_log = logging.getLogger("neuri")


class Cluster(NamedTuple):
    address: str
    # Seconds to wait while it has no worker.
    patience: float
    files: Mapping[str, bytes]


class PoolConfig(NamedTuple):
    # On a cluster, None takes every thread.
    jobs: int | None
    timeout: float
    memory: float = MEMORY
    cluster: Cluster | None = None


class WorkerLost(NamedTuple):
    """In the place of a job's result."""

    problem: str


def _installed(specs: Sequence[BackendSpec], timeout: float) -> Versions:
    """None where the supervisor's machine lacks the compilers, as a login node may."""
    with contextlib.suppress(UsageError), Sandbox(specs, timeout) as sandbox:
        return sandbox.versions
    return {}


class WorkerPool:
    def __init__(self, specs: Sequence[BackendSpec], pool_config: PoolConfig) -> None:
        jobs, timeout, memory, cluster = pool_config
        self._specs, self._workplace, self.cluster = specs, pool_config, cluster
        self.idle: list[WorkerId] = []
        self.busy: dict[WorkerId, Any] = {}
        self._versions: Versions = {}
        self._refused: dict[str, str] = {}
        self._alone_since: float | None = None
        self._said_so = self._has_worked = False
        kit = WorkerConfig(tuple(specs), timeout, memory, cluster and cluster.files)
        self._transport: Transport = (
            DaskTransport(kit, cluster.address, jobs) if cluster else LocalTransport(kit, jobs or 1)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def __len__(self) -> int:
        return len(self.idle) + len(self.busy)

    def start(self) -> None:
        """Wait for the agents: all that are local, or the first of a cluster."""
        if self.cluster:
            self._versions = _installed(self._specs, self._workplace.timeout)
        while len(self) < (1 if self.cluster else self._workplace.jobs or 1):
            self.finished()

    def version(self, spec: BackendSpec) -> str:
        return self._versions[spec.type, spec.python]

    def assign(self, function: Callable[[Sandbox, T], Any], work: T) -> None:
        self.busy[worker := self.idle.pop()] = work
        self._transport.send(worker, pack((function, work)))

    def tell(self, message: bytes) -> None:
        self._transport.tell(message)

    def call(self, function: Callable[[Sandbox, T], R], argument: T) -> R:
        """While no other job runs."""
        for _ in range(_CALL_TRIES):
            while not self.idle:
                self.finished()
            self.assign(function, argument)
            while not (done := self.finished()):
                pass
            if isinstance(result := done[0][1], UsageError):
                raise result
            if not isinstance(result, WorkerLost):
                return result
        raise UsageError(f"{_CALL_TRIES} workers in a row were lost: {result.problem}")

    def finished(self) -> list[tuple[Any, Any]]:
        """Wait for a moment. Return each job that ended, with its result, a UsageError or WorkerLost."""
        done = list(filter(None, map(self._take, self._transport.heard(TICK))))
        if self.cluster and not done:
            self._check_patience(self.cluster)
        return done

    def _take(self, heard: Message) -> tuple[Any, Any] | None:
        worker, answer, problem = heard
        said: Response = (
            pickle.loads(answer) if answer else Response(WorkerLost(problem or "it left"), [])
        )
        value, warnings = said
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

    def _objection(self, versions: Versions) -> UsageError | None:
        self._versions = self._versions or versions
        for spec in with_eager(self._specs):
            if (theirs := versions[spec.type, spec.python]) != self.version(spec):
                name, ours = create(spec).name, self.version(spec)
                return UsageError(f"{name} is {theirs} there, and the campaign is on {ours}")
        return None

    def _admit(self, worker: WorkerId, greeting: Versions | UsageError) -> None:
        objection = greeting if isinstance(greeting, UsageError) else self._objection(greeting)
        if objection is None:
            self._has_worked = True
            return self.idle.append(worker)
        self._transport.refuse(worker)
        if not self.cluster:
            raise objection
        if worker.machine not in self._refused:
            self._refused[worker.machine] = f"refused {self._transport.name(worker)}: {objection}"
            _log.warning("%s", self._refused[worker.machine])

    def _check_patience(self, cluster: Cluster) -> None:
        now = time.monotonic()
        if not self._transport.is_empty():
            self._alone_since, self._said_so = None, False
            return
        self._alone_since = self._alone_since or now
        waited, all_unfit = now - self._alone_since, self._refused and not self._has_worked
        if waited > (min(_LAST_CHANCE, cluster.patience) if all_unfit else cluster.patience):
            reason = [*self._refused.values()][-1] if all_unfit else "see fuzz.cluster_wait"
            raise UsageError(
                f"{cluster.address} has had no usable worker for {waited:.0f} s; {reason}"
            )
        if waited > 2 and not self._said_so:
            self._said_so = True
            _log.warning("waiting for a worker at %s", cluster.address)
