"""Keeping the sandboxes that work on single models needs."""

from contextlib import ExitStack
from dataclasses import replace

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.config.schema import Config
from neuri.config.workers import TIMEOUT_FACTOR, sandbox_for
from neuri.errors import UsageError
from neuri.execution.executor import Executor


class Sandboxes(ExitStack):
    """Starts a sandbox for each choice of back ends, and keeps it until the end."""

    def __init__(self, config: Config, timeout_factor: float = TIMEOUT_FACTOR) -> None:
        super().__init__()
        self._config = config
        self._timeout_factor = timeout_factor
        self._open: dict[str, Executor] = {}
        self._types: set[str] = set()
        self._missing: set[str] = set()

    def of(self, specs: tuple[BackendSpec, ...]) -> Executor:
        if repr(specs) not in self._open:
            sandbox = self.enter_context(sandbox_for(self._config, specs, self._timeout_factor))
            executor = Executor(sandbox)
            self._types.update(spec.type for spec in specs)
            for spec in specs:
                executor.check_options(spec)
            self._open[repr(specs)] = executor
        return self._open[repr(specs)]

    def for_any_options(self, spec: BackendSpec) -> Executor:
        """Return a sandbox that serves each set of options which a campaign may vary."""
        varied = create(spec).varied
        options = {name: value for name, value in spec.options.items() if name not in varied}
        return self.of((replace(spec, options=options, other_example=False),))

    def close_all_but(self, backend_type: str) -> None:
        """End every sandbox if any holds another back end, so that memory stays bounded."""
        if self._types - {backend_type}:
            self.close()
            self._open, self._types = {}, set()

    def if_installed(self, spec: BackendSpec) -> Executor | None:
        """Return the sandbox of one back end, or None if that cannot be loaded."""
        if repr(spec) not in self._missing:
            try:
                (executor := self.of((spec,))).version(spec)
                return executor
            except UsageError:
                self._missing.add(repr(spec))
        return None
