"""What a supervisor and its agents say to each other."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import neuri

# These get no answer. Any other message is pickled: first a WorkerConfig, then a function and its argument.
STOP_TESTS, STOP_ALL, ALIVE, END = b"stop tests", b"stop all", b"alive", b"end"
# Seconds after which an agent on a cluster takes a silent supervisor for dead.
LEASE = 20.0


class WorkerConfig(NamedTuple):
    """What an agent starts from. It answers with the compilers' versions."""

    specs: tuple[Any, ...]
    timeout: float
    memory: float
    # On a cluster: the user's patches and plug-ins.
    files: Mapping[str, bytes] | None = None


class Response(NamedTuple):
    # A UsageError is to be raised.
    value: Any
    warnings: list[str]


class WorkerId(NamedTuple):
    machine: str
    # It is another one for each new agent.
    number: int


class Message(NamedTuple):
    worker: WorkerId
    # A pickled Response, or None if the agent is gone.
    answer: bytes | None
    # Why it is gone, unless its machine just left.
    problem: str = ""


class Transport(Protocol):
    """It starts the agents, sends each its WorkerConfig, and replaces those that die."""

    def name(self, worker: WorkerId) -> str: ...

    def is_empty(self) -> bool:
        """Whether it has no agent, not even one that is starting."""

    def send(self, worker: WorkerId, job: bytes) -> None: ...

    def tell(self, message: bytes) -> None:
        """To every agent."""

    def heard(self, timeout: float) -> list[Message]: ...

    def refuse(self, worker: WorkerId) -> None:
        """Do without its machine."""

    def close(self) -> None: ...


@cache
def build() -> str:
    """Jobs are pickles of private classes, so both ends need the very same source."""
    digest = hashlib.sha256()
    for path in sorted(Path(neuri.__file__).parent.rglob("*.py")):
        if path.parent.name != "patches":
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{neuri.__version__} (source {digest.hexdigest()[:8]})"
