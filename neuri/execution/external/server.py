"""The RPC server for `backend.python`, and the messages that both ends exchange.

It runs in the compiler's own environment, which has NumPy and none of our other dependencies.
"""

import faulthandler
import io
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from neuri.abstract.program_result import ProgramResult
from neuri.backends.adapter_faults import blame, is_failure, text_of
from neuri.backends.base import stack_of
from neuri.backends.plug_in_files import run_file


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


def serve(descriptor: int) -> None:
    """Answer each request with any number of `stage` messages, then `done` or `failed`."""
    connection = Connection(descriptor)
    path, class_name, spec = connection.recv()
    backend, stage = run_file(path, spec.type.endswith(".py"))[class_name](spec), ""
    compiled: Any = None

    def enter(name: str) -> None:
        nonlocal stage
        stage = name
        send(connection, "stage", name)

    while True:
        try:
            stage, *arguments = connection.recv()
        except EOFError:
            return
        try:
            result: Any = None
            if stage == "compile":
                compiled = backend.compile(*arguments, enter)
            elif stage == "run":
                result = as_arrays(compiled(*arguments))
            else:
                result = getattr(backend, stage)(*arguments)
                faulthandler.enable(all_threads=False)
        except BaseException as error:
            if not is_failure(error):
                raise
            blamed = blame(backend, stage, error)
            send(
                connection,
                "failed",
                (type(error).__name__, text_of(error), blamed, stack_of(error)),
            )
        else:
            send(connection, "done", result)
