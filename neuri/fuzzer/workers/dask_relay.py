"""What runs inside a Dask worker: it passes bytes to and from its agents, and unpickles nothing.

A function here returns an agent's answer, or as text why there is none.
"""

import contextlib
import os
import tempfile
import threading

from neuri.util.spawn import spawn

_OUTPUT_TAIL = 2000


class _Agent:
    def __init__(self, key: tuple[str, int]) -> None:
        self._key, self._sending = key, threading.Lock()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        environment = dict(os.environ)
        # Dask sets this, and it has each test ask the system for its memory again.
        environment.pop("MALLOC_TRIM_THRESHOLD_", None)
        self.connection, self._process = spawn(
            "neuri.fuzzer.workers.worker", self._output, environment
        )
        threading.Thread(target=self._forget_at_its_end, daemon=True).start()

    def _forget_at_its_end(self) -> None:
        self._process.wait()
        _agents.pop(self._key, None)

    def send(self, message: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):
            self.connection.send_bytes(message)

    def receive(self) -> bytes | str:
        with contextlib.suppress(EOFError, OSError):
            return self.connection.recv_bytes()
        code, descriptor = self._process.wait(), self._output.fileno()
        tail = os.pread(
            descriptor, _OUTPUT_TAIL, max(os.fstat(descriptor).st_size - _OUTPUT_TAIL, 0)
        )
        last = tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"its process ended with code {code}" + f": {last}" * bool(last)


# By campaign and seat.
_agents: dict[tuple[str, int], _Agent] = {}


def start(campaign: str, worker: int, build: str, kit: bytes) -> bytes | str:
    agent = _Agent((campaign, worker))
    if isinstance(ours := agent.receive(), str):
        return ours
    if ours.decode() != build:
        agent.connection.close()
        return f"it has neuri {ours.decode()}, and the supervisor has {build}"
    agent.send(kit)
    _agents[campaign, worker] = agent
    return agent.receive()


def ask(campaign: str, worker: int, job: bytes) -> bytes | str:
    if (agent := _agents.get((campaign, worker))) is None:
        return "its process has ended"
    agent.send(job)
    return agent.receive()


def tell(campaign: str, message: bytes) -> None:
    for (owner, _), agent in list(_agents.items()):
        if owner == campaign:
            agent.send(message)
