"""The tests and failures that wait for a worker."""

from collections import Counter, deque
from collections.abc import Sequence

from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.events import TestResult
from neuri.oracles.verdict import Verdict
from neuri.triage.dedup import TriageResult, unexamined
from neuri.triage.failure import Failure

# Work that has lost its worker so often is taken to be the cause.
_MOST_LOSSES = 3


class WorkQueue:
    def __init__(self, indexes: range, failures: Sequence[Failure]) -> None:
        self.tests = deque([indexes])
        self.failures = list(failures)
        self._size = 1
        self._losses: Counter[tuple[str, int]] = Counter()

    def to_test(self) -> range:
        waiting = self.tests.popleft()
        if waiting[self._size :]:
            self.tests.appendleft(waiting[self._size :])
        return waiting[: self._size]

    def to_triage(self) -> tuple[Failure, ...]:
        """All at once: shared out, the hits of one new bug would each be reduced."""
        failures, self.failures = self.failures, []
        return tuple(failures)

    def take_back(self, result: BatchResult | TriageResult, batch_seconds: float) -> None:
        if isinstance(result, TriageResult):
            self.failures[:0] = result.left
            return
        self.failures += result.failures
        self.tests.extendleft(reversed(result.left))
        fitting = len(result.tested) * batch_seconds / max(result.seconds, 1e-3)
        self._size = max(min(int(fitting), 4 * self._size), 1)

    def lost_tests(self, indexes: range, problem: str) -> BatchResult:
        """None of them was counted. They come again in smaller batches, which finds a culprit."""
        key = "test", indexes.start
        self._losses[key] += len(indexes) == 1
        if self._losses[key] < _MOST_LOSSES:
            return BatchResult(left=[indexes])
        reason = f"it lost its worker {_MOST_LOSSES} times: {problem}"
        return BatchResult([TestResult(indexes.start, Verdict.INVALID, reason=reason)], seconds=1.0)

    def lost_failures(self, failures: Sequence[Failure]) -> TriageResult:
        key = "failure", failures[0].seed
        self._losses[key] += 1
        settled = [unexamined(failures[0])] * (self._losses[key] >= _MOST_LOSSES)
        return TriageResult([*settled], list(failures[len(settled) :]), 0.0)
