"""Running a batch in a sandbox, and accounting for the test that killed its worker."""

import time
from dataclasses import dataclass, field

from neuri.execution.sandbox.client import ChildExit, Sandbox
from neuri.fuzzer.events import Attempt, Coverage, CpuTime, SavedTest, TestResult
from neuri.fuzzer.fuzz_loop import Batch, run_tests
from neuri.ops import kinds
from neuri.oracles.verdict import Verdict
from neuri.report.summary import PHASES
from neuri.support.cache import UnsupportedUsage
from neuri.triage.failure import Failure


@dataclass
class BatchResult:
    tested: list[TestResult] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    gaps: list[UnsupportedUsage] = field(default_factory=list)
    covered: list[Coverage] = field(default_factory=list)
    kept: list[SavedTest] = field(default_factory=list)
    cpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The tests that the worker did not get to.
    left: list[range] = field(default_factory=list)
    seconds: float = 0.0


def _account(
    batch: Batch, death: ChildExit, index: int, cpu_seconds: float, result: BatchResult
) -> None:
    outcome, attempt = death
    counted = any(tested.test == index for tested in result.tested)
    phase = "triage" if counted else "generate" if outcome.verdict is Verdict.INVALID else "backend"
    result.cpu_seconds[phase] += max(cpu_seconds - sum(result.cpu_seconds.values()), 0.0)
    if outcome.verdict is Verdict.INVALID:
        if not counted:
            reason = f"in the {outcome.stage} stage: {outcome.message}"
            result.tested.append(TestResult(index, Verdict.INVALID, reason=reason))
        return
    if not counted:
        result.tested.append(TestResult(index, outcome.verdict, kinds(attempt.case)))
    result.failures.append(Failure(batch.plan.seed(index), attempt.spec, attempt.case, outcome))


def run_batch(sandbox: Sandbox, batch: Batch) -> BatchResult:
    started = time.monotonic()
    events, death, cpu_seconds = sandbox.run(run_tests, batch)
    result = BatchResult()
    for event in events:
        if isinstance(event, TestResult | CpuTime):
            result.tested += [event] if isinstance(event, TestResult) else []
            for phase, seconds in zip(PHASES, event.seconds, strict=True):
                result.cpu_seconds[phase] += seconds
        elif isinstance(event, Failure):
            result.failures.append(event)
        elif isinstance(event, Coverage):
            result.covered.append(event)
        elif isinstance(event, SavedTest):
            result.kept.append(event)
        else:
            result.gaps.append(event)
    left = [batch.indexes[len(result.tested) :]]
    if death:
        # While it makes a test, ahead of its turn, the worker holds the number alone.
        index = (
            death.current_case.test
            if isinstance(death.current_case, Attempt)
            else death.current_case
        )
        index = left[0].start if index is None else index
        _account(batch, death, index, cpu_seconds, result)
        left = [range(left[0].start, index), range(max(left[0].start, index + 1), left[0].stop)]
    counted = {tested.test for tested in result.tested}
    result.kept = [kept for kept in result.kept if kept.test in counted]
    result.left = [part for part in left if part]
    result.seconds = time.monotonic() - started
    return result
