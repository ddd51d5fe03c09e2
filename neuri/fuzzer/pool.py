"""Keeping every worker busy with batches."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Self

from neuri.backends.base import BackendSpec
from neuri.backends.health import check_health
from neuri.backends.sandbox import Sandbox
from neuri.fuzzer.batches import BatchResult, run_batch
from neuri.fuzzer.trials import Batch

# Long enough that messages cost little, and short enough for a live screen.
_BATCH_SECONDS = 0.5
_TICK = 0.2


class Pool:
    def __init__(self, specs: Sequence[BackendSpec], jobs: int, timeout: float) -> None:
        self._specs = specs
        self._stack = ExitStack()
        self.sandboxes = [
            self._stack.enter_context(Sandbox(specs, timeout, ["neuri.fuzzer.trials"]))
            for _ in range(jobs)
        ]
        self.interrupted = False
        self._stopping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> None:
        """Wait until the compilers are imported and seen to work."""
        for spec in self._specs:
            check_health(self.sandboxes[0], spec)
        for sandbox in self.sandboxes:
            sandbox.version(self._specs[0])

    def version(self, spec: BackendSpec) -> str:
        return self.sandboxes[0].version(spec)

    def stop(self) -> None:
        self._stopping = True
        for sandbox in self.sandboxes:
            sandbox.stop()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Ctrl-C must not break in while a result is being saved, so it only sets a flag."""

        def interrupt(*_: object) -> None:
            self.interrupted = True

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if in_main_thread else []
        if in_main_thread and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, interrupt) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(
        self,
        indexes: range,
        batch_of: Callable[[range], Batch],
        on_tick: Callable[[list[BatchResult]], None],
        seconds: float | None = None,
    ) -> None:
        """Run the tests until they or the seconds end, calling back several times a second."""
        deadline = None if seconds is None else time.monotonic() + seconds
        todo, idle, size = deque([indexes]), list(self.sandboxes), 1
        running: dict[Future[BatchResult], Sandbox] = {}
        error: BaseException | None = None
        with self._catching_signals(), ThreadPoolExecutor(len(idle)) as threads:
            try:
                while True:
                    late = deadline is not None and time.monotonic() >= deadline
                    if (late or self.interrupted or error) and not self._stopping:
                        self.stop()
                    while idle and todo and not self._stopping:
                        waiting = todo.popleft()
                        if waiting[size:]:
                            todo.appendleft(waiting[size:])
                        sandbox = idle.pop()
                        running[threads.submit(run_batch, sandbox, batch_of(waiting[:size]))] = (
                            sandbox
                        )
                    if not running:
                        break
                    results = []
                    for future in wait(running, _TICK, FIRST_COMPLETED).done:
                        idle.append(running.pop(future))
                        if future.exception():
                            error = error or future.exception()
                            continue
                        results.append(result := future.result())
                        todo.extendleft(reversed(result.left))
                        fitting = len(result.tested) * _BATCH_SECONDS / max(result.seconds, 1e-3)
                        size = max(min(int(fitting), 4 * size), 1)
                    on_tick(results)
            finally:
                if running:
                    self.stop()
        if error:
            raise error
