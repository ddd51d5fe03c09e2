"""Keeping every worker busy with batches of tests, and first with their failures."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from neuri.errors import UsageError
from neuri.fuzzer.batch import BatchResult, run_batch
from neuri.fuzzer.fuzz_loop import Batch
from neuri.fuzzer.work_queue import WorkQueue
from neuri.fuzzer.workers.pool import TICK, WorkerLost, WorkerPool
from neuri.fuzzer.workers.protocol import STOP_ALL, STOP_TESTS
from neuri.triage.dedup import Triage, TriageResult, run_triage
from neuri.triage.failure import Failure

Result = BatchResult | TriageResult

# A batch is long enough that messages cost little, and short enough for a live screen. A cluster's
# messages cost more, and a large crew's are more.
_BATCH_SECONDS, _ON_A_CLUSTER, _FOR_EACH_SEAT, _LONGEST_BATCH = 0.5, 1.5, 0.02, 2.0
# Seconds that triage may go on for after the tests are stopped: at the time limit, and otherwise.
_GRACE, _HURRIED_GRACE = 5.0, 2.0
# A worker that has not answered so long after that is left behind.
_ABANDON_AFTER = 10.0


class Scheduler:
    def __init__(self, workers: WorkerPool) -> None:
        self._workers = workers
        self._queue = WorkQueue(range(0), ())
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
        # It is said again and again, for the workers that are new.
        if now - self._told >= TICK:
            self._told = now
            self._workers.tell(STOP_ALL if self._closing <= now else STOP_TESTS)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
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

    def _result(self, work: Batch | Triage, answer: Result | WorkerLost) -> Result:
        queue, workers = self._queue, self._workers
        if isinstance(answer, WorkerLost) and isinstance(work, Batch):
            answer = queue.lost_tests(work.indexes, answer.problem)
        elif isinstance(answer, WorkerLost):
            assert isinstance(work, Triage)
            answer = queue.lost_failures(work.failures)
        least = _ON_A_CLUSTER if workers.cluster else _BATCH_SECONDS
        queue.take_back(answer, min(max(least, _FOR_EACH_SEAT * len(workers)), _LONGEST_BATCH))
        return answer

    def run(
        self,
        indexes: range,
        batch_of: Callable[[range], Batch],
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

        def hand_out() -> None:
            while workers.idle and queue.failures and triage_of:
                workers.assign(run_triage, triage_of(queue.to_triage()))
            while workers.idle and queue.tests and not self._closing:
                workers.assign(run_batch, batch_of(queue.to_test()))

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
            for work, answer in workers.finished():
                if isinstance(answer, UsageError):
                    error, answer = error or answer, WorkerLost(str(answer))
                results.append(self._result(work, answer))
            on_tick(results)
        if error:
            raise error
