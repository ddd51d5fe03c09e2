"""Keeping every worker busy with batches of tests, and first with their failures."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from neuri.backends.base import BackendSpec
from neuri.backends.health import check_health
from neuri.backends.sandbox import Sandbox
from neuri.fuzzer.batches import BatchResult, run_batch
from neuri.fuzzer.events import Failure
from neuri.fuzzer.triage import Triage, TriageResult, run_triage
from neuri.fuzzer.trials import Batch

# Long enough that messages cost little, and short enough for a live screen.
_BATCH_SECONDS = 0.5
_TICK = 0.2
_MODULES = ("neuri.fuzzer.trials", "neuri.analysis.bench", "neuri.fuzzer.warmth")
# Seconds that triage may go on for after the tests are stopped: at the time limit, and otherwise.
_GRACE, _HURRIED_GRACE = 5.0, 2.0


class _Queue:
    def __init__(self, indexes: range, failures: Sequence[Failure]) -> None:
        self.tests = deque([indexes])
        self.failures = list(failures)
        self._size = 1

    def to_test(self) -> range:
        waiting = self.tests.popleft()
        if waiting[self._size :]:
            self.tests.appendleft(waiting[self._size :])
        return waiting[: self._size]

    def to_triage(self) -> tuple[Failure, ...]:
        """All at once: shared out, the hits of one new bug would each be reduced."""
        failures, self.failures = self.failures, []
        return tuple(failures)

    def take_back(self, result: BatchResult | TriageResult) -> None:
        if isinstance(result, TriageResult):
            self.failures[:0] = result.left
            return
        self.failures += result.failures
        self.tests.extendleft(reversed(result.left))
        fitting = len(result.tested) * _BATCH_SECONDS / max(result.seconds, 1e-3)
        self._size = max(min(int(fitting), 4 * self._size), 1)


class Pool:
    def __init__(self, specs: Sequence[BackendSpec], jobs: int, timeout: float) -> None:
        self._specs = specs
        self._stack = ExitStack()
        self.sandboxes = [
            self._stack.enter_context(Sandbox(specs, timeout, _MODULES)) for _ in range(jobs)
        ]
        self.interrupted = False
        # When triage is to stop too, once the tests have been.
        self._closing: float | None = None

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

    def stop(self, grace: float = _HURRIED_GRACE) -> None:
        now = time.monotonic()
        self._closing = min(now + grace, self._closing or now + grace)
        for sandbox in self.sandboxes:
            sandbox.stop(everything=self._closing <= now)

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
        triage_of: Callable[[tuple[Failure, ...]], Triage] | None,
        on_tick: Callable[[list[BatchResult | TriageResult]], None],
        seconds: float | None = None,
        failures: Sequence[Failure] = (),
    ) -> None:
        """Run the tests until they or the seconds end, calling back several times a second.

        With `triage_of`, each failure comes back from triage, if only unexamined.
        """
        deadline = None if seconds is None else time.monotonic() + seconds
        queue, idle = _Queue(indexes, failures), list(self.sandboxes)
        running: dict[Future[Any], Sandbox] = {}
        error: BaseException | None = None
        with self._catching_signals(), ThreadPoolExecutor(len(idle)) as threads:
            try:
                while True:
                    late = deadline is not None and time.monotonic() >= deadline
                    if late or self.interrupted or error or self._closing:
                        self.stop(_GRACE if late and not self.interrupted else _HURRIED_GRACE)
                    while idle and queue.failures and triage_of:
                        sandbox, triage = idle.pop(), triage_of(queue.to_triage())
                        running[threads.submit(run_triage, sandbox, triage)] = sandbox
                    while idle and queue.tests and not self._closing:
                        sandbox, batch = idle.pop(), batch_of(queue.to_test())
                        running[threads.submit(run_batch, sandbox, batch)] = sandbox
                    if not running:
                        break
                    results = []
                    for future in wait(running, _TICK, FIRST_COMPLETED).done:
                        idle.append(running.pop(future))
                        if future.exception():
                            error = error or future.exception()
                        else:
                            results.append(future.result())
                            queue.take_back(future.result())
                    on_tick(results)
            finally:
                if running:
                    self.stop(0)
        if error:
            raise error
