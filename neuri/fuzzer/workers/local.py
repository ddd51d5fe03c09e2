"""Agents on this machine. They are forked, since the supervisor has imported all that they need."""

import contextlib
from itertools import count
from multiprocessing import get_context
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess

from neuri.fuzzer.workers.protocol import Heard, Kit, Seat
from neuri.fuzzer.workers.worker import serve


def _forked(connection: Connection, supervisors: list[Connection]) -> None:
    # Otherwise no agent would see the supervisor's death.
    for end in supervisors:
        end.close()
    serve(connection)


class LocalCrew:
    def __init__(self, kit: Kit, size: int) -> None:
        self._kit, self._numbers = kit, count()
        self._connections: dict[Seat, Connection] = {}
        self._processes: dict[Seat, BaseProcess] = {}
        self._have_answered: set[Seat] = set()
        for _ in range(size):
            self._start()

    def _start(self) -> None:
        seat = Seat("this machine", next(self._numbers))
        self._connections[seat], theirs = Pipe()
        arguments = theirs, list(self._connections.values())
        self._processes[seat] = get_context("fork").Process(
            target=_forked, args=arguments, daemon=True
        )
        self._processes[seat].start()
        theirs.close()
        self._connections[seat].send(self._kit)

    def name(self, seat: Seat) -> str:
        return "a worker"

    def is_empty(self) -> bool:
        return not self._connections

    def send(self, seat: Seat, job: bytes) -> None:
        with contextlib.suppress(OSError):
            self._connections[seat].send_bytes(job)

    def tell(self, message: bytes) -> None:
        for seat in self._connections:
            self.send(seat, message)

    def _receive(self, seat: Seat) -> Heard:
        with contextlib.suppress(EOFError, OSError):
            answer = self._connections[seat].recv_bytes()
            self._have_answered.add(seat)
            return Heard(seat, answer)
        self._connections.pop(seat).close()
        (process := self._processes.pop(seat)).join()
        if seat in self._have_answered:
            self._have_answered.remove(seat)
            self._start()
        return Heard(seat, None, f"a worker's process ended with code {process.exitcode}")

    def heard(self, timeout: float) -> list[Heard]:
        ready = wait(list(self._connections.values()), timeout)
        seats = [seat for seat, connection in self._connections.items() if connection in ready]
        return list(map(self._receive, seats))

    def refuse(self, seat: Seat) -> None:
        self.close()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        while self._processes:
            self._processes.popitem()[1].join()
