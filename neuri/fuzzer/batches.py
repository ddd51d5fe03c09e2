"""Running a batch in a sandbox, and accounting for the test that killed its worker."""

import time
from dataclasses import dataclass, field

from neuri.backends.sandbox import Death, Sandbox
from neuri.backends.support import Gap
from neuri.fuzzer.events import PHASES, Attempt, Failure, Spent, Tested, kinds
from neuri.fuzzer.trials import Batch, run_cuts, run_trials
from neuri.oracles.verdict import Verdict


@dataclass
class BatchResult:
    tested: list[Tested] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    cpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The tests that the worker did not get to.
    left: list[range] = field(default_factory=list)
    seconds: float = 0.0


def _locate(sandbox: Sandbox, failure: Failure, attempt: Attempt) -> Failure:
    """Name the operator of a crash, since a signal alone would merge unrelated ones."""
    death = sandbox.run(run_cuts, attempt).death
    if death is None or death.outcome.verdict is not Verdict.CRASH:
        return failure
    case = death.held.case
    return failure._replace(outcome=death.outcome, case=case, operator=kinds(case)[-1])


def _account(sandbox: Sandbox, batch: Batch, death: Death, index: int, result: BatchResult) -> None:
    outcome, attempt, cpu_seconds = death
    counted = any(tested.test == index for tested in result.tested)
    phase = "triage" if counted else "generate" if outcome.verdict is Verdict.INVALID else "backend"
    result.cpu_seconds[phase] += max(cpu_seconds - sum(result.cpu_seconds.values()), 0.0)
    if outcome.verdict is Verdict.INVALID:
        if not counted:
            reason = f"in the {outcome.stage} stage: {outcome.message}"
            result.tested.append(Tested(index, Verdict.INVALID, reason=reason))
        return
    if not counted:
        result.tested.append(Tested(index, outcome.verdict, kinds(attempt.case)))
    failure = Failure(batch.plan.seed(index), attempt.spec, outcome, attempt.case)
    if len(attempt.case.graph.nodes) == 1:
        failure = failure._replace(operator=kinds(attempt.case)[0])
    elif outcome.verdict is Verdict.CRASH:
        failure = _locate(sandbox, failure, attempt)
    result.failures.append(failure)


def run_batch(sandbox: Sandbox, batch: Batch) -> BatchResult:
    started = time.monotonic()
    events, death = sandbox.run(run_trials, batch)
    result = BatchResult()
    failures: dict[int, Failure] = {}
    for event in events:
        if isinstance(event, Tested | Spent):
            result.tested += [event] if isinstance(event, Tested) else []
            for phase, seconds in zip(PHASES, event.seconds, strict=True):
                result.cpu_seconds[phase] += seconds
        elif isinstance(event, Failure):
            failures[event.seed] = event
        else:
            result.gaps.append(event)
    result.failures = list(failures.values())
    left = [batch.indexes[len(result.tested) :]]
    if death:
        # While it makes a test, ahead of its turn, the worker holds the number alone.
        index = death.held.test if isinstance(death.held, Attempt) else death.held
        index = left[0].start if index is None else index
        _account(sandbox, batch, death, index, result)
        left = [range(left[0].start, index), range(max(left[0].start, index + 1), left[0].stop)]
    result.left = [part for part in left if part]
    result.seconds = time.monotonic() - started
    return result
