"""The messages between the supervisor and its workers."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import neuri

# These get no answer. Any other message is pickled: first a WorkerConfig, and then tasks, each a
# function and its argument.
STOP_TESTS, STOP_ALL, ALIVE, END = b"stop tests", b"stop all", b"alive", b"end"
# Seconds after which a worker on a cluster assumes that a silent supervisor is dead.
LEASE = 20.0


class WorkerConfig(NamedTuple):
    """A worker's start-up data. It answers with a handshake: the compilers' versions."""

    specs: tuple[Any, ...]
    timeout: float
    memory: float
    # On a cluster: the user's patches and plug-ins.
    files: Mapping[str, bytes] | None = None


class Response(NamedTuple):
    # The task's result, or the UsageError that it raised.
    value: Any
    warnings: list[str]


class WorkerId(NamedTuple):
    machine: str
    # Never reused, not even by a worker's replacement.
    number: int


class Message(NamedTuple):
    worker: WorkerId
    # A pickled Response, or None if the worker is gone.
    answer: bytes | None
    # Why it is gone, unless its machine just left.
    problem: str = ""


class Transport(Protocol):
    """Starts the workers, sends each its WorkerConfig, and replaces those that die."""

    def name(self, worker: WorkerId) -> str: ...

    def is_empty(self) -> bool:
        """Whether it has no worker, not even one that is starting."""

    def send(self, worker: WorkerId, task: bytes) -> None: ...

    def broadcast(self, message: bytes) -> None: ...

    def receive(self, timeout: float) -> list[Message]: ...

    def refuse(self, worker: WorkerId) -> None:
        """Stop using the worker's machine."""

    def close(self) -> None: ...


@cache
def build() -> str:
    """Return neuri's version and source hash. Tasks are pickles, so both ends must match."""
    digest = hashlib.sha256()
    for path in sorted(Path(neuri.__file__).parent.rglob("*.py")):
        if path.parent.name != "patches":
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{neuri.__version__} (source {digest.hexdigest()[:8]})"
