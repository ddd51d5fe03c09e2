"""The one sandbox that a worker holds at a time, so that its memory stays bounded."""

import threading
from collections.abc import Sequence

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import with_eager
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox, Versions
from neuri.execution.smoke_test import smoke_test
from neuri.fuzzer.workers.protocol import WorkerConfig

_MODULES = ("neuri.fuzzer.fuzz_loop", "neuri.execution.executor", "neuri.fuzzer.preload")


def check_versions(specs: Sequence[BackendSpec], theirs: Versions, ours: Versions) -> None:
    """Raise UsageError if a machine has another version than the campaign is on."""
    for spec in with_eager(specs):
        there = theirs[spec.type, spec.python]
        if there != (here := ours.get((spec.type, spec.python), there)):
            raise UsageError(f"{create(spec).name} is {there} there, and the campaign is on {here}")


class SandboxSlot:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._sandbox: Sandbox | None = None
        # Which of the configuration's sandboxes is open and has passed its checks.
        self.number: int | None = None
        self.is_stopped = self._stops_everything = False

    @property
    def sandbox(self) -> Sandbox:
        assert self._sandbox
        return self._sandbox

    def open(self, number: int, versions: Versions) -> None:
        """Replace the sandbox. A cluster's machines may differ, so each tests its compilers."""
        self.close()
        specs, timeout = self._config.sandboxes[number]
        with self._lock:
            self._sandbox = sandbox = Sandbox(specs, timeout, _MODULES, self._config.memory)
            if self.is_stopped:
                sandbox.stop(self._stops_everything)
        check_versions(specs, sandbox.versions, versions)
        for spec in specs if self._config.files is not None else ():
            smoke_test(Executor(sandbox), spec)
        self.number = number

    def stop(self, everything: bool = True) -> None:
        """Stop this sandbox and any later one. Any thread may call this."""
        with self._lock:
            self.is_stopped = True
            self._stops_everything |= everything
            if self._sandbox:
                self._sandbox.stop(everything)

    def close(self) -> None:
        with self._lock:
            sandbox, self._sandbox, self.number = self._sandbox, None, None
        if sandbox:
            sandbox.__exit__()
