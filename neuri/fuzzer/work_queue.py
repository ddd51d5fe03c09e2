"""The tests and failures that wait for a worker."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.events import TestResult
from neuri.oracles.verdict import Verdict
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.task import TriageResult

# Work that has lost its worker so often is taken to be the cause.
_MOST_LOSSES = 3


class WorkQueue:
    """Any source of batches may take a test's number. A failure stays with its source."""

    def __init__(self, indexes: range, failures: Mapping[int, Sequence[Failure]]) -> None:
        self.tests = deque([indexes])
        self.failures = defaultdict(list, {at: list(group) for at, group in failures.items()})
        self._losses: Counter[tuple[str, int]] = Counter()

    def take_tests(self, count: int) -> range:
        waiting = self.tests.popleft()
        if waiting[count:]:
            self.tests.appendleft(waiting[count:])
        return waiting[:count]

    def take_failures(self, source: int) -> tuple[Failure, ...]:
        """Take them all: shared out, the hits of one new bug would each be reduced."""
        return tuple(self.failures.pop(source))

    def put_back(self, result: BatchResult | TriageResult) -> None:
        """Queue what a worker has left undone, and the failures that it has found."""
        if isinstance(result, TriageResult):
            self.failures[result.source][:0] = result.left
        else:
            self.failures[result.source] += result.failures
            self.tests.extendleft(reversed(result.left))

    def lost_tests(self, indexes: range, problem: str) -> BatchResult:
        """Make the result of a lost batch. Its tests come again one by one, up to the cause."""
        key = "test", indexes.start
        self._losses[key] += len(indexes) == 1
        if self._losses[key] < _MOST_LOSSES:
            return BatchResult(left=[indexes])
        reason = f"it lost its worker {_MOST_LOSSES} times: {problem}"
        return BatchResult([TestResult(indexes.start, Verdict.INVALID, reason=reason)], seconds=1.0)

    def lost_failures(self, failures: Sequence[Failure]) -> TriageResult:
        """Make the result of a lost triage. In the end its first failure is saved unexamined."""
        key = "failure", failures[0].seed
        self._losses[key] += 1
        if self._losses[key] < _MOST_LOSSES:
            return TriageResult([], list(failures), 0.0)
        return TriageResult([Diagnosis.of(failures[0])], list(failures[1:]), 0.0)
