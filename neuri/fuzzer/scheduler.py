"""Keeping every worker busy with batches of tests, and first with their failures."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from neuri.errors import UsageError
from neuri.execution.sandbox.client import Sandbox
from neuri.fuzzer.batch import BatchResult, run_batch
from neuri.fuzzer.fuzz_loop import Batch
from neuri.fuzzer.work_queue import WorkQueue
from neuri.fuzzer.workers.pool import TICK, WorkerLost, WorkerPool
from neuri.fuzzer.workers.protocol import STOP_ALL, STOP_TESTS
from neuri.triage.failure import Failure
from neuri.triage.task import Triage, TriageResult, run_triage

Result = BatchResult | TriageResult

# A batch is long enough that messages cost little, and short enough for a live screen.
_BATCH_SECONDS, _LONGEST_BATCH = 0.5, 2.0
# It is longer on a cluster, where a message costs more, and with many workers.
_ON_A_CLUSTER, _FOR_EACH_WORKER = 1.5, 0.02
# Seconds that triage may go on for after the tests are stopped: at the time limit, and otherwise.
_GRACE, _HURRIED_GRACE = 5.0, 2.0
# A worker that has not answered so long after that is left behind.
_ABANDON_AFTER = 10.0


class BatchSource:
    """Makes batches, of a size that follows how long its tests take."""

    def __init__(self, make: Callable[[range], Batch]) -> None:
        self.make = make
        self.size = 1
        # What its batches have taken so far.
        self.seconds = 0.0

    def record(self, result: BatchResult, wanted_seconds: float) -> None:
        self.seconds += result.seconds
        fitting = len(result.tests) * wanted_seconds / max(result.seconds, 1e-3)
        self.size = max(min(int(fitting), 4 * self.size), 1)


class _BatchTask(NamedTuple):
    source: int
    batch: Batch


_Task = _BatchTask | Triage


def _run_batch(sandbox: Sandbox, task: _BatchTask) -> BatchResult:
    return run_batch(sandbox, task.batch)


class Scheduler:
    def __init__(self, workers: WorkerPool) -> None:
        self._workers = workers
        self._queue = WorkQueue(range(0), ())
        self._sources: Sequence[BatchSource] = ()
        self.interrupted = False
        # When triage is to stop too, once the tests have been.
        self._closing: float | None = None
        self._told = 0.0

    @property
    def waiting(self) -> list[Failure]:
        """The failures that have not come back from triage."""
        triages = [work for work in self._workers.busy.values() if isinstance(work, Triage)]
        return [*[each for work in triages for each in work.failures], *self._queue.failures]

    def stop(self, grace: float = _HURRIED_GRACE) -> None:
        now = time.monotonic()
        self._closing = min(now + grace, self._closing or now + grace)
        # The message is repeated, for workers that have started since.
        if now - self._told >= TICK:
            self._told = now
            self._workers.broadcast(STOP_ALL if self._closing <= now else STOP_TESTS)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Make Ctrl-C only set a flag, so that it cannot break in while a result is saved."""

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

    def _result(self, work: _Task, answer: Result | WorkerLost) -> Result:
        if isinstance(answer, WorkerLost):
            answer = (
                self._queue.lost_failures(work.failures)
                if isinstance(work, Triage)
                else self._queue.lost_tests(work.batch.indexes, answer.problem)
            )
        self._queue.put_back(answer)
        if isinstance(answer, BatchResult) and not isinstance(work, Triage):
            answer.source = work.source
            least = _ON_A_CLUSTER if self._workers.cluster else _BATCH_SECONDS
            seconds = min(max(least, _FOR_EACH_WORKER * len(self._workers)), _LONGEST_BATCH)
            self._sources[work.source].record(answer, seconds)
        return answer

    def _next_batch(self) -> _BatchTask:
        """Give the next batch to the source that has had the least time."""
        at, source = min(enumerate(self._sources), key=lambda pair: pair[1].seconds)
        return _BatchTask(at, source.make(self._queue.take_tests(source.size)))

    def run(
        self,
        indexes: range,
        sources: Sequence[BatchSource],
        triage_of: Callable[[tuple[Failure, ...]], Triage] | None,
        on_tick: Callable[[list[Result]], None],
        seconds: float | None = None,
        failures: Sequence[Failure] = (),
    ) -> None:
        """Run the tests until they or the seconds end, calling back several times a second.

        With `triage_of`, each failure comes back from triage, if only unexamined, or is `waiting`.
        """
        deadline = None if seconds is None else time.monotonic() + seconds
        workers, error = self._workers, None
        queue = self._queue = WorkQueue(indexes, failures)
        self._sources = sources

        def hand_out() -> None:
            while workers.idle and queue.failures and triage_of:
                workers.assign(run_triage, triage_of(queue.take_failures()))
            while workers.idle and queue.tests and not self._closing:
                workers.assign(_run_batch, self._next_batch())

        while not (self._closing and time.monotonic() > self._closing + _ABANDON_AFTER):
            late = deadline is not None and time.monotonic() >= deadline
            if late or self.interrupted or error or self._closing:
                self.stop(_GRACE if late and not self.interrupted else _HURRIED_GRACE)
            hand_out()
            if not workers.busy and (
                self._closing or not (queue.tests or (triage_of and queue.failures))
            ):
                break
            results = []
            for work, answer in workers.poll():
                if isinstance(answer, UsageError):
                    error, answer = error or answer, WorkerLost(str(answer))
                results.append(self._result(work, answer))
            on_tick(results)
        if error:
            raise error
