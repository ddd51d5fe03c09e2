"""A back end whose compiler lives in another Python environment, behind a pipe."""

import faulthandler
import inspect
import os
import signal
import subprocess
from collections.abc import Callable, Collection
from multiprocessing.connection import Pipe
from typing import Any

import neuri
from neuri.abstract.samples import Entry, Trace
from neuri.abstract.source import Source
from neuri.backends.adapter_faults import Blame
from neuri.backends.base import Backend, Compiled, Gap, Kernel
from neuri.execution.external.server import send
from neuri.util.uploaded_files import local_path

# Only this package is lent to the other environment, so that its own compiler is the one found.
_START = """
import sys
del sys.path[0]
import importlib.util
spec = importlib.util.spec_from_file_location("neuri", sys.argv[1])
sys.modules["neuri"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["neuri"])
from neuri.execution.external.server import serve
serve(int(sys.argv[2]))
"""


class RemoteError(Exception):
    """An error from the other environment. It is raised as a subclass with the original's name."""

    blame = Blame()
    stack: tuple[str, ...] = ()


class _Process:
    def __init__(self, backend: Backend) -> None:
        self._connection, theirs = Pipe()
        command = [str(backend.spec.python), "-c", _START, neuri.__file__, str(theirs.fileno())]
        self._subprocess = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        theirs.close()
        kind, is_file = type(backend), backend.spec.type.endswith(".py")
        path = local_path(backend.spec.type) if is_file else inspect.getfile(kind)
        send(self._connection, path, kind.__name__, backend.spec)

    def close(self) -> None:
        self._connection.close()
        self._subprocess.kill()
        self._subprocess.wait()

    def ask(self, *request: Any, enter: Callable[[str], None] = print) -> Any:
        # If `enter` raises, read the answer first, or the next request would get it.
        interruption: BaseException | None = None
        try:
            send(self._connection, *request)
            kind, value = self._connection.recv()
            while kind == "stage":
                try:
                    enter(value)
                except BaseException as raised:
                    interruption = raised
                kind, value = self._connection.recv()
        except (EOFError, OSError):
            self._die_likewise()
        if interruption:
            raise interruption
        if kind == "failed":
            name, text, blame, stack = value
            raise type(name, (RemoteError,), {"blame": blame, "stack": stack})(text)
        return value

    def _die_likewise(self) -> None:
        """Exit as the subprocess did, so that the fork server reports it like any crash."""
        code = self._subprocess.wait()
        if code < 0:
            faulthandler.disable()
            if -code != signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code)


_MOST_PROCESSES = 4
# By child and back end, least recently used first. They die with their child's process group.
_processes: dict[tuple[int, str], _Process] = {}


class Remote(Backend):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._key = os.getpid(), repr(backend.spec)

    def _process(self) -> _Process:
        if self._key not in _processes:
            _processes[self._key] = _Process(self._backend)
            _processes[self._key].ask("load")
        _processes[self._key] = _processes.pop(self._key)
        if len(_processes) > _MOST_PROCESSES:
            _processes.pop(next(iter(_processes))).close()
        return _processes[self._key]

    def load(self) -> str:
        process = _Process(self._backend)
        try:
            return str(process.ask("load"))
        finally:
            process.close()

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        process = self._process()
        process.ask("compile", model, level, enter=enter)
        return lambda inputs: process.ask("run", inputs)

    def unsupported(self, stage: str, error: Exception) -> bool:
        return isinstance(error, RemoteError) and error.blame.is_unsupported

    def passes(self, level: str) -> list[str]:
        return list(self._process().ask("passes", level))

    def declared_gaps(self, operators: Collection[str]) -> list[Gap]:
        return list(self._process().ask("declared_gaps", operators))

    def fired(self, model: Any) -> list[str]:
        return list(self._process().ask("fired", model))

    def inferred_types(self, model: Any) -> list[Any]:
        return list(self._process().ask("inferred_types", model))

    def watched_passes(self) -> list[str]:
        return list(self._process().ask("watched_passes"))

    def check_options(self) -> None:
        self._process().ask("check_options")

    def profile(self, model: Any, inputs: dict[str, Any], runs: int) -> list[list[Kernel]]:
        return list(self._process().ask("profile", model, inputs, runs))

    def has_operator(self, file_format: str, name: str) -> bool | None:
        return self._process().ask("has_operator", file_format, name)

    def native(self, model: Any) -> dict[str, bytes]:
        return dict(self._process().ask("native", model))

    def native_weights(self, path: str) -> Any:
        return self._process().ask("native_weights", path)

    def op_db_names(self) -> list[str]:
        return list(self._process().ask("op_db_names"))

    def op_db_entry(self, name: str) -> Entry | None:
        return self._process().ask("op_db_entry", name)

    def trace(self, source: Source) -> Trace:
        return self._process().ask("trace", source)


def resolve(backend: Backend) -> Backend:
    """Return the back end itself, or with `backend.python` a proxy for it."""
    return Remote(backend) if backend.spec.python else backend
