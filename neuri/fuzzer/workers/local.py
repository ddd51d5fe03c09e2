"""Workers on this machine. They are forked, since the supervisor has made all their imports."""

import contextlib
import os
from collections.abc import Sequence
from itertools import count
from multiprocessing import get_context
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess

from neuri.fuzzer.workers.protocol import Message, WorkerConfig, WorkerId
from neuri.fuzzer.workers.worker import serve


def _forked(connection: Connection, supervisor_ends: list[Connection], gpu: str | None) -> None:
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    # Otherwise no worker would see the supervisor's death.
    for end in supervisor_ends:
        end.close()
    serve(connection)


class LocalTransport:
    def __init__(self, config: WorkerConfig, size: int, gpus: Sequence[str] = ()) -> None:
        self._config, self._numbers = config, count()
        self._connections: dict[WorkerId, Connection] = {}
        self._processes: dict[WorkerId, BaseProcess] = {}
        self._gpus, self._gpu_of = gpus, dict[WorkerId, str | None]()
        self._have_answered: set[WorkerId] = set()
        for _ in range(size):
            self._start()

    def _start(self) -> None:
        worker = WorkerId("this machine", next(self._numbers))
        self._connections[worker], theirs = Pipe()
        in_use = [self._gpu_of.get(other) for other in self._connections]
        self._gpu_of[worker] = min(self._gpus, key=in_use.count, default=None)
        arguments = theirs, list(self._connections.values()), self._gpu_of[worker]
        process = get_context("fork").Process(target=_forked, args=arguments, daemon=True)
        self._processes[worker] = process
        process.start()
        theirs.close()
        self._connections[worker].send(self._config)

    def name(self, worker: WorkerId) -> str:
        return "a worker"

    def is_empty(self) -> bool:
        return not self._connections

    def send(self, worker: WorkerId, task: bytes) -> None:
        with contextlib.suppress(OSError):
            self._connections[worker].send_bytes(task)

    def broadcast(self, message: bytes) -> None:
        for worker in self._connections:
            self.send(worker, message)

    def _receive_from(self, worker: WorkerId) -> Message:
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

    def receive(self, timeout: float) -> list[Message]:
        ready = wait(list(self._connections.values()), timeout)
        workers = [worker for worker, end in self._connections.items() if end in ready]
        return list(map(self._receive_from, workers))

    def refuse(self, worker: WorkerId) -> None:
        self.close()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        while self._processes:
            self._processes.popitem()[1].join()
