"""A worker: the process that holds a sandbox, and runs batches and triage for a supervisor."""

import contextlib
import logging
import os
import pickle
import signal
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from queue import SimpleQueue

from neuri.errors import UsageError
from neuri.execution.executor import Stopped
from neuri.execution.sandbox.client import ForkServerLost, Versions
from neuri.execution.sandbox.shared_state import pack
from neuri.fuzzer.workers.protocol import (
    ALIVE,
    END,
    LEASE,
    STOP_ALL,
    STOP_TESTS,
    Response,
    Task,
    Unavailable,
    WorkerConfig,
    build,
)
from neuri.fuzzer.workers.sandbox_slot import SandboxSlot
from neuri.util import uploaded_files

# Seconds for a clean exit once the supervisor is gone.
_SHUTDOWN_GRACE = 6.0


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())

    def take(self) -> list[str]:
        lines, self.lines = self.lines, []
        return lines


def _listen(
    connection: Connection, slot: SandboxSlot, tasks: SimpleQueue[bytes | None], lease: float | None
) -> None:
    with contextlib.suppress(EOFError, OSError):
        while connection.poll(lease) and (message := connection.recv_bytes()) != END:
            if message in (STOP_TESTS, STOP_ALL):
                slot.stop(everything=message == STOP_ALL)
            elif message != ALIVE:
                tasks.put(message)
    slot.stop()
    tasks.put(None)
    time.sleep(_SHUTDOWN_GRACE)
    os._exit(1)


def _open(slot: SandboxSlot, number: int, versions: Versions) -> Response:
    """Open a sandbox. The response has its versions, or else the value Unavailable."""
    began = time.monotonic()
    try:
        slot.open(number, versions)
    except (OSError, UsageError, Stopped) as error:
        slot.close()
        return Response(Unavailable("" if slot.is_stopped else str(error)), [])
    return Response(None, [], slot.sandbox.versions, time.monotonic() - began)


def _answer(task: Task, slot: SandboxSlot) -> Response:
    """Run a task. Any exception but a UsageError ends this worker, and a new one gets the task."""
    response = Response(None, [])
    if task.sandbox != slot.number:
        response = _open(slot, task.sandbox, task.versions)
        if isinstance(response.value, Unavailable):
            return response
    try:
        value = task.function(slot.sandbox, task.argument)
    except ForkServerLost:
        raise
    except UsageError as error:
        value = UsageError(str(error))
    return response._replace(value=value)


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
        slot = stack.enter_context(contextlib.closing(SandboxSlot(config)))
        arguments = (connection, slot, tasks, lease)
        threading.Thread(target=_listen, args=arguments, daemon=True).start()

        def send(response: Response) -> None:
            connection.send_bytes(pack(response._replace(warnings=warnings.take())))

        # A machine that cannot open the only sandbox is of no use, and is refused at once.
        send(_open(slot, 0, {}) if len(config.sandboxes) == 1 else Response(None, []))
        for task in iter(tasks.get, None):
            send(_answer(pickle.loads(task), slot))


def main(descriptor: int) -> None:
    """Serve on a cluster. The first message is plain text, so that any release can read it."""
    connection = Connection(descriptor)
    connection.send_bytes(build().encode())
    serve(connection, LEASE)
