"""Running a batch in a sandbox, and accounting for the test that killed its child."""

import contextlib
import time
from collections import deque
from dataclasses import dataclass, field, replace

from neuri.execution.attempt import Attempt
from neuri.execution.executor import Executor, Stopped
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.forkserver import ChildExit
from neuri.execution.sandbox.shared_state import HISTORY_LENGTH
from neuri.fuzzer.case_sources import RandomSource
from neuri.fuzzer.events import Coverage, CpuTime, History, Sampled, SavedTest, TestResult
from neuri.fuzzer.fuzz_loop import Batch, run_tests
from neuri.fuzzer.preflight import with_database
from neuri.ops import op_types
from neuri.oracles.verdict import Verdict
from neuri.report.summary import PHASES, Summary
from neuri.support.cache import UnsupportedUsage
from neuri.triage.failure import Failure


@dataclass
class BatchResult:
    tests: list[TestResult] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    gaps: list[UnsupportedUsage] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    sampled: list[Sampled] = field(default_factory=list)
    saved: list[SavedTest] = field(default_factory=list)
    cpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The tests that the child did not get to.
    left: list[range] = field(default_factory=list)
    seconds: float = 0.0
    # Which of the scheduler's sources made the batch.
    source: int = 0

    def count_into(self, summary: Summary, were_run: bool = True) -> None:
        """Add to a summary. Unless the models `were_run`, a pass only means that one compiled."""
        for test in self.tests:
            if test.verdict is not None:
                summary.verdicts[test.verdict.value] += 1
                summary.ops.update(test.ops)
                summary.compiled_only += test.verdict is Verdict.PASS and not were_run
            summary.next_test = max(summary.next_test, test.test + 1)
        for phase, seconds in self.cpu_seconds.items():
            summary.cpu_seconds[phase] += seconds


def _attributed(executor: Executor, seed: int, attempt: Attempt, death: ChildExit) -> Failure:
    """Make the Failure of a crash or a hang. If the sandbox stops, the next run attributes it."""
    outcome = death.outcome
    failure = Failure(seed, attempt.spec, attempt.case, outcome, {}, history=death.history[:-1])
    with contextlib.suppress(Stopped):
        failure = failure._replace(expected=executor.expected(attempt.spec, attempt.case))
        spec, outcome = executor.attribute(attempt.spec, attempt.case, outcome)
        return failure._replace(spec=spec, outcome=outcome)
    return failure


def _add_fatal_test(
    result: BatchResult, executor: Executor, seed: int, attempt: Attempt | int, death: ChildExit
) -> None:
    """Count the test that killed the child, unless it had its verdict by then."""
    index, ops = attempt if isinstance(attempt, int) else attempt.test, tuple[str, ...]()
    outcome = death.outcome
    if isinstance(attempt, int):
        # The test was still being made.
        outcome = outcome._replace(
            verdict=Verdict.INVALID, message=outcome.message.partition("\n")[0]
        )
    elif outcome.verdict.is_bug:
        failure = _attributed(executor, seed, attempt, death)
        result.cpu_seconds["triage"] += executor.cpu_seconds
        outcome, ops = failure.outcome, op_types(attempt.case)
        if outcome.verdict.is_bug:
            result.failures.append(failure)
    if all(test.test != index for test in result.tests):
        reason = f"in the {outcome.stage} stage: {outcome.message}"
        reason = "" if outcome.verdict.is_bug or outcome.verdict is Verdict.PASS else reason
        result.tests.append(TestResult(index, outcome.verdict, ops, reason))


def _collected(events: list[object]) -> BatchResult:
    result, history = BatchResult(), deque[bytes](maxlen=HISTORY_LENGTH)
    for event in events:
        if isinstance(event, TestResult | CpuTime):
            for phase, seconds in zip(PHASES, event.seconds, strict=True):
                result.cpu_seconds[phase] += seconds
        if isinstance(event, TestResult):
            result.tests.append(event)
        elif isinstance(event, History):
            history.extend(event.attempts)
        elif isinstance(event, Failure):
            result.failures.append(event._replace(history=tuple(history)[:-1]))
        elif isinstance(event, Coverage):
            result.coverage.append(event)
        elif isinstance(event, Sampled):
            result.sampled.append(event)
        elif isinstance(event, SavedTest):
            result.saved.append(event)
        elif isinstance(event, UnsupportedUsage):
            result.gaps.append(event)
    return result


def run_batch(sandbox: Sandbox, batch: Batch) -> BatchResult:
    started = time.monotonic()
    if isinstance(source := batch.source, RandomSource) and source.programs:
        try:
            # Each machine of a cluster has a cache of its own.
            programs = with_database(Executor(sandbox), batch.specs[0], source.programs)
        except Stopped:
            return BatchResult(left=[batch.indexes])
        batch = replace(batch, source=replace(source, programs=programs))
    events, death, cpu_seconds, _ = sandbox.run(run_tests, batch)
    death = death or next((event for event in events if isinstance(event, ChildExit)), None)
    result = _collected(events)
    rest = batch.indexes[len(result.tests) :]
    left = [rest]
    if death:
        # While it makes a test ahead of its turn, the child has set the number alone.
        attempt = rest.start if death.current_case is None else death.current_case
        index = attempt.test if isinstance(attempt, Attempt) else attempt
        phase = "generate" if death.outcome.verdict is Verdict.INVALID else "backend"
        uncounted = max(cpu_seconds - sum(result.cpu_seconds.values()), 0.0)
        result.cpu_seconds["triage" if index < rest.start else phase] += uncounted
        seed = batch.source.seed(index)
        _add_fatal_test(result, Executor(sandbox), seed, attempt, death)
        left = [range(rest.start, index), range(max(rest.start, index + 1), rest.stop)]
    counted = {test.test for test in result.tests}
    result.saved = [saved for saved in result.saved if saved.test in counted]
    result.left = [part for part in left if part]
    result.seconds = time.monotonic() - started
    return result
