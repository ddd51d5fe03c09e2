"""Agents on this machine. They are forked, since the supervisor has imported all that they need."""

import contextlib
from itertools import count
from multiprocessing import get_context
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess

from neuri.fuzzer.workers.protocol import Message, WorkerConfig, WorkerId
from neuri.fuzzer.workers.worker import serve


def _forked(connection: Connection, supervisors: list[Connection]) -> None:
    # Otherwise no agent would see the supervisor's death.
    for end in supervisors:
        end.close()
    serve(connection)


class LocalTransport:
    def __init__(self, kit: WorkerConfig, size: int) -> None:
        self._kit, self._numbers = kit, count()
        self._connections: dict[WorkerId, Connection] = {}
        self._processes: dict[WorkerId, BaseProcess] = {}
        self._have_answered: set[WorkerId] = set()
        for _ in range(size):
            self._start()

    def _start(self) -> None:
        worker = WorkerId("this machine", next(self._numbers))
        self._connections[worker], theirs = Pipe()
        arguments = theirs, list(self._connections.values())
        self._processes[worker] = get_context("fork").Process(
            target=_forked, args=arguments, daemon=True
        )
        self._processes[worker].start()
        theirs.close()
        self._connections[worker].send(self._kit)

    def name(self, worker: WorkerId) -> str:
        return "a worker"

    def is_empty(self) -> bool:
        return not self._connections

    def send(self, worker: WorkerId, job: bytes) -> None:
        with contextlib.suppress(OSError):
            self._connections[worker].send_bytes(job)

    def tell(self, message: bytes) -> None:
        for worker in self._connections:
            self.send(worker, message)

    def _receive(self, worker: WorkerId) -> Message:
        with contextlib.suppress(EOFError, OSError):
            answer = self._connections[worker].recv_bytes()
            self._have_answered.add(worker)
            return Message(worker, answer)
        self._connections.pop(worker).close()
        (process := self._processes.pop(worker)).join()
        if worker in self._have_answered:
            self._have_answered.remove(worker)
            self._start()
        return Message(worker, None, f"a worker's process ended with code {process.exitcode}")

    def heard(self, timeout: float) -> list[Message]:
        ready = wait(list(self._connections.values()), timeout)
        seats = [worker for worker, connection in self._connections.items() if connection in ready]
        return list(map(self._receive, seats))

    def refuse(self, worker: WorkerId) -> None:
        self.close()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        while self._processes:
            self._processes.popitem()[1].join()
