"""The relay inside a Dask worker, which passes bytes to and from neuri's workers there.

It unpickles nothing. `start` and `ask` return a worker's answer, or a string that says why not.
"""

import contextlib
import os
import tempfile
import threading

from neuri.util.spawn import spawn

_OUTPUT_TAIL = 2000


class _Worker:
    def __init__(self, key: tuple[str, int]) -> None:
        self._key, self._sending = key, threading.Lock()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        environment = dict(os.environ)
        # Dask sets this, which makes each test request its memory from the system again.
        environment.pop("MALLOC_TRIM_THRESHOLD_", None)
        self.connection, self._process = spawn(
            "neuri.fuzzer.workers.worker", self._output, environment
        )
        threading.Thread(target=self._forget_on_exit, daemon=True).start()

    def _forget_on_exit(self) -> None:
        self._process.wait()
        _workers.pop(self._key, None)

    def send(self, message: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):
            self.connection.send_bytes(message)

    def receive(self) -> bytes | str:
        with contextlib.suppress(EOFError, OSError):
            return self.connection.recv_bytes()
        code, descriptor = self._process.wait(), self._output.fileno()
        start = max(os.fstat(descriptor).st_size - _OUTPUT_TAIL, 0)
        tail = os.pread(descriptor, _OUTPUT_TAIL, start)
        last = tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"its process ended with code {code}" + (f": {last}" if last else "")


# By campaign and worker number.
_workers: dict[tuple[str, int], _Worker] = {}


def start(campaign: str, number: int, build: str, config: bytes) -> bytes | str:
    worker = _Worker((campaign, number))
    if isinstance(ours := worker.receive(), str):
        return ours
    if ours.decode() != build:
        worker.connection.close()
        return f"it has neuri {ours.decode()}, and the supervisor has {build}"
    worker.send(config)
    _workers[campaign, number] = worker
    return worker.receive()


def ask(campaign: str, number: int, task: bytes) -> bytes | str:
    if (worker := _workers.get((campaign, number))) is None:
        return "its process has ended"
    worker.send(task)
    return worker.receive()


def tell(campaign: str, message: bytes) -> None:
    for (owner, _), worker in list(_workers.items()):
        if owner == campaign:
            worker.send(message)
