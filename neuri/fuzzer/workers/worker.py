"""The process that owns one sandbox. Triage runs in it, and so costs the supervisor nothing."""

import contextlib
import logging
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from neuri.errors import UsageError
from neuri.execution.health import check_health
from neuri.execution.sandbox.client import ForkServerLost, Sandbox, Versions
from neuri.execution.sandbox.shared_state import pack
from neuri.fuzzer.workers.protocol import (
    ALIVE,
    END,
    LEASE,
    STOP_ALL,
    STOP_TESTS,
    Response,
    WorkerConfig,
    build,
)
from neuri.util import uploaded_files

_MODULES = ("neuri.fuzzer.fuzz_loop", "neuri.execution.executor", "neuri.fuzzer.preload")
# Seconds for ending in order once the supervisor is gone.
_PARTING = 6.0


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def _listen(
    connection: Connection, sandbox: Sandbox, jobs: SimpleQueue[bytes | None], lease: float | None
) -> None:
    with contextlib.suppress(EOFError, OSError):
        while connection.poll(lease) and (message := connection.recv_bytes()) != END:
            if message in (STOP_TESTS, STOP_ALL):
                sandbox.stop(everything=message == STOP_ALL)
            elif message != ALIVE:
                jobs.put(message)
    sandbox.stop()
    jobs.put(None)
    time.sleep(_PARTING)
    os._exit(1)


def _greeting(sandbox: Sandbox, kit: WorkerConfig) -> Versions:
    """The machines of a cluster may differ, so each must be seen to work."""
    for spec in kit.specs if kit.files is not None else ():
        check_health(sandbox, spec)
    return sandbox.versions


def _answer(
    function: Callable[[Sandbox, Any], Any], argument: Any, sandbox: Sandbox, warnings: _Warnings
) -> bytes:
    """Any exception but a UsageError ends this agent, and a new one gets its job."""
    try:
        value = function(sandbox, argument)
    except UsageError as error:
        if isinstance(error, ForkServerLost) and function is not _greeting:
            raise
        value = UsageError(str(error))
    lines, warnings.lines = warnings.lines, []
    return pack(Response(value, lines))


def serve(connection: Connection, lease: float | None = None) -> None:
    # Signals are for the supervisor, which then saves and ends its agents.
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    logger, warnings, jobs = logging.getLogger("neuri"), _Warnings(), SimpleQueue[bytes | None]()
    logger.handlers, logger.propagate = [warnings], False
    with (
        contextlib.suppress(ConnectionError, EOFError, ForkServerLost),
        contextlib.ExitStack() as stack,
    ):
        kit: WorkerConfig = connection.recv()
        if kit.files:
            uploaded_files.unpack(kit.files, stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            sandbox = stack.enter_context(Sandbox(kit.specs, kit.timeout, _MODULES, kit.memory))
        except (OSError, UsageError) as error:
            return connection.send(Response(UsageError(str(error)), []))
        arguments = (connection, sandbox, jobs, lease)
        threading.Thread(target=_listen, args=arguments, daemon=True).start()
        connection.send_bytes(_answer(_greeting, kit, sandbox, warnings))
        for job in iter(jobs.get, None):
            function, argument = pickle.loads(job)
            connection.send_bytes(_answer(function, argument, sandbox, warnings))


def main(descriptor: int) -> None:
    """On a cluster. The first words are plain text, which any release can read."""
    connection = Connection(descriptor)
    connection.send_bytes(build().encode())
    serve(connection, LEASE)
