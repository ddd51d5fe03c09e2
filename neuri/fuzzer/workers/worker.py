"""A worker: the process that owns one sandbox, and runs batches and triage for a supervisor."""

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
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import ForkServerLost, Sandbox, Versions
from neuri.execution.sandbox.shared_state import pack
from neuri.execution.smoke_test import smoke_test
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
# Seconds for a clean exit once the supervisor is gone.
_SHUTDOWN_GRACE = 6.0


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def _listen(
    connection: Connection, sandbox: Sandbox, tasks: SimpleQueue[bytes | None], lease: float | None
) -> None:
    with contextlib.suppress(EOFError, OSError):
        while connection.poll(lease) and (message := connection.recv_bytes()) != END:
            if message in (STOP_TESTS, STOP_ALL):
                sandbox.stop(everything=message == STOP_ALL)
            elif message != ALIVE:
                tasks.put(message)
    sandbox.stop()
    tasks.put(None)
    time.sleep(_SHUTDOWN_GRACE)
    os._exit(1)


def _handshake(sandbox: Sandbox, config: WorkerConfig) -> Versions:
    """Return the compilers' versions. A cluster's machines may differ, so each is tested first."""
    for spec in config.specs if config.files is not None else ():
        smoke_test(Executor(sandbox), spec)
    return sandbox.versions


def _answer(
    function: Callable[[Sandbox, Any], Any], argument: Any, sandbox: Sandbox, warnings: _Warnings
) -> bytes:
    """Run a task and pack its Response.

    Any exception but a UsageError ends this worker, and a new one gets the task.
    """
    try:
        value = function(sandbox, argument)
    except UsageError as error:
        if isinstance(error, ForkServerLost) and function is not _handshake:
            raise
        value = UsageError(str(error))
    lines, warnings.lines = warnings.lines, []
    return pack(Response(value, lines))


def serve(connection: Connection, lease: float | None = None) -> None:
    # Signals are for the supervisor, which then saves and ends its workers.
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    logger, warnings, tasks = logging.getLogger("neuri"), _Warnings(), SimpleQueue[bytes | None]()
    logger.handlers, logger.propagate = [warnings], False
    with (
        contextlib.suppress(ConnectionError, EOFError, ForkServerLost),
        contextlib.ExitStack() as stack,
    ):
        config: WorkerConfig = connection.recv()
        if config.files:
            uploaded_files.unpack(config.files, stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            sandbox = stack.enter_context(
                Sandbox(config.specs, config.timeout, _MODULES, config.memory)
            )
        except (OSError, UsageError) as error:
            return connection.send(Response(UsageError(str(error)), []))
        arguments = (connection, sandbox, tasks, lease)
        threading.Thread(target=_listen, args=arguments, daemon=True).start()
        connection.send_bytes(_answer(_handshake, config, sandbox, warnings))
        for task in iter(tasks.get, None):
            function, argument = pickle.loads(task)
            connection.send_bytes(_answer(function, argument, sandbox, warnings))


def main(descriptor: int) -> None:
    """Serve on a cluster. The first message is plain text, so that any release can read it."""
    connection = Connection(descriptor)
    connection.send_bytes(build().encode())
    serve(connection, LEASE)
