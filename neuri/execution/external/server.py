"""The fork server in another environment, and the messages that both ends exchange.

It runs in the compiler's own environment, which has NumPy and none of our other dependencies.
"""

import contextlib
import faulthandler
import gc
import io
import os
import pickle
import resource
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from neuri.abstract.program_result import ProgramResult
from neuri.backends.adapter_faults import blame, is_failure, text_of
from neuri.backends.base import stack_of
from neuri.backends.plug_in_files import run_file

_MODELS_KEPT = 3


def as_array(result: Any) -> Any:
    """Convert a result to an array. An ONNX sequence of mixed shapes is flattened and joined."""
    if isinstance(result, list) and len({np.shape(item) for item in result}) > 1:
        return np.concatenate([np.ravel(item) for item in result])
    return np.asarray(result)


def as_arrays(results: Any) -> Any:
    return results if isinstance(results, ProgramResult) else list(map(as_array, results))


def from_npy(data: bytes) -> Any:
    return np.load(io.BytesIO(data))


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """Pickle arrays as .npy data, since NumPy 1 cannot unpickle those of NumPy 2."""
        if not isinstance(item, np.ndarray | np.generic):
            return NotImplemented
        buffer = io.BytesIO()
        np.save(buffer, item, allow_pickle=False)
        return from_npy, (buffer.getvalue(),)


def send(connection: Connection, *message: Any) -> None:
    buffer = io.BytesIO()
    _Pickler(buffer, 4).dump(message)
    connection.send_bytes(buffer.getvalue())


def own_cpu_seconds() -> float:
    """Return this process's CPU time, with that of finished children such as a C++ compiler."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class _Server:
    """Answers each request with any number of `stage` messages, then `done` or `failed`."""

    def __init__(self, kind: Any, connection: Connection) -> None:
        self._kind, self._connection, self._stage = kind, connection, ""
        self._seconds = own_cpu_seconds()
        # The last models that were compiled, by their back ends' settings.
        self._compiled: dict[str, Any] = {}

    def _enter(self, stage: str) -> None:
        self._stage = stage
        send(self._connection, "stage", stage)

    def _result(self, backend: Any, arguments: Sequence[Any]) -> Any:
        key = repr(backend.spec)
        if self._stage == "compile":
            for old in [key, *list(self._compiled)[:-_MODELS_KEPT]]:
                self._compiled.pop(old, None)
            self._compiled[key] = backend.compile(*arguments, self._enter)
            return None
        if self._stage == "run":
            return as_arrays(self._compiled[key](*arguments))
        return getattr(backend, self._stage)(*arguments)

    def answer(self, spec: Any, method: str, *arguments: Any) -> bool:
        """Call a method of the back end, send what came of it, and return whether it worked."""
        backend, self._stage = self._kind(spec), method
        try:
            kind, value = "done", self._result(backend, arguments)
        except BaseException as error:
            if not is_failure(error):
                raise
            blamed = blame(backend, self._stage, error)
            kind, value = "failed", (type(error).__name__, text_of(error), blamed, stack_of(error))
        before, self._seconds = self._seconds, own_cpu_seconds()
        send(self._connection, kind, value, self._seconds - before)
        return kind == "done"


def _serve_a_child(kind: Any, connection: Connection) -> None:
    # A compiler may have installed a handler of its own, which this one then calls.
    faulthandler.enable(all_threads=False)
    server = _Server(kind, connection)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            server.answer(*connection.recv())


@contextlib.contextmanager
def _ending_this_process() -> Iterator[None]:
    try:
        yield
    except SystemExit as leaving:
        os._exit(leaving.code if isinstance(leaving.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _watch_a_fork(kind: Any, connection: Connection, status: Connection) -> None:
    """Fork the process that runs the compiler, and report its exit code."""
    group, temporary_folder = status.recv()
    os.setpgid(0, group)
    if temporary_folder:
        os.environ["TMPDIR"] = tempfile.tempdir = temporary_folder
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        with _ending_this_process():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _serve_a_child(kind, connection)
    connection.close()
    send(status, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def serve(descriptor: int) -> None:
    """Import the compiler, and then fork for each pair of descriptors that is sent."""
    connection = Connection(descriptor)
    path, class_name, spec = connection.recv()
    kind = run_file(path, spec.type.endswith(".py"))[class_name]
    if not _Server(kind, connection).answer(spec, "load"):
        return
    gc.freeze()
    # Its forks need no reaping, and a service manager's signal is for the supervisor.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    control = socket.socket(fileno=os.dup(descriptor))
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            with _ending_this_process(), contextlib.suppress(EOFError, OSError):
                _watch_a_fork(kind, *map(Connection, descriptors))
        for each in descriptors:
            os.close(each)
    # Skip the frameworks' own clean-up, which takes seconds.
    os._exit(0)
