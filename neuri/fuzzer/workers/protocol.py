"""The messages between the supervisor and its workers."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import neuri
from neuri.backends.base import BackendSpec
from neuri.execution.sandbox.client import Sandbox, Versions

# These get no answer. Any other message is pickled: first a WorkerConfig, and then Tasks.
STOP_TESTS, STOP_ALL, ALIVE, END = b"stop tests", b"stop all", b"alive", b"end"
# Seconds after which a worker on a cluster assumes that a silent supervisor is dead.
LEASE = 20.0


class SandboxConfig(NamedTuple):
    # The back end under test, then any second one that runs the same tests.
    specs: tuple[BackendSpec, ...]
    timeout: float


class WorkerConfig(NamedTuple):
    """A worker's start-up data. It answers with a handshake, after opening a sole sandbox."""

    # It holds one of these at a time.
    sandboxes: tuple[SandboxConfig, ...]
    memory: float
    # On a cluster: the user's patches and plug-ins.
    files: Mapping[str, bytes] | None = None


class Task(NamedTuple):
    # Which of the worker's sandboxes it needs.
    sandbox: int
    function: Callable[[Sandbox, Any], Any]
    argument: Any
    # The versions that the campaign is on, as far as they are known.
    versions: Versions


class Unavailable(NamedTuple):
    """Stands for the result of a task whose sandbox cannot be opened on that machine."""

    # Empty if the campaign was stopped meanwhile.
    problem: str


class Response(NamedTuple):
    # The task's result, the UsageError that it raised, or Unavailable.
    value: Any
    warnings: list[str]
    # If a sandbox was opened for it: the compilers' versions, and how long that took.
    versions: Versions | None = None
    opening_seconds: float = 0.0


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
