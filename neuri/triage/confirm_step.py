"""The steps of the triage pipeline that see whether a failure comes back, and what it takes."""

import time
from collections.abc import Sequence
from dataclasses import replace

from neuri.abstract.graph import Case
from neuri.execution.sandbox.shared_state import HISTORY_LENGTH
from neuri.execution.smoke_test import one_node_cases
from neuri.oracles.verdict import Verdict
from neuri.triage.context import Context
from neuri.triage.diagnosis import Diagnosis, Example
from neuri.triage.reduce_step import reduce_case
from neuri.triage.signature import same_failure

# A failure is confirmed in at most so many fresh processes.
MAX_CONFIRM_RUNS = 5
# No further run starts after so many seconds, once the failure has come back.
CONFIRM_BUDGET_SECONDS = 0.5
# An exception is rarely flaky, and gets this share of those seconds.
_ERROR_SHARE = 0.2
# A failure that has not come back is tried so often, however long that takes.
_MIN_RUNS_UNCONFIRMED = 3
# A test that ran out of time gets so many timeouts in which to end, and at least so many seconds
# more than one.
_SLOW_FACTOR, _SLOW_LEAST_SECONDS = 2, 6.0
# Timings vary, so it counts as slow again from this share of the timeout.
_SLOW_SHARE = 0.8
# So many of the last models are replayed, in turn, before a failure that does not come back alone.
_EARLIER_COUNTS = (1, 2, 3, 4, 8, HISTORY_LENGTH)


def _time_again(context: Context, found: Diagnosis) -> Diagnosis:
    """Tell a hang from a test that is slow, and both from a stall that does not come back."""
    executor, timeout = context.executor, context.executor.sandbox.timeout
    patience = max(_SLOW_FACTOR * timeout, timeout + _SLOW_LEAST_SECONDS)
    outcome = executor.run_in_turn(found.spec, found.in_turn(found.case), patience)
    hangs = outcome.verdict is Verdict.TIMEOUT
    is_slow = not hangs and executor.last_seconds >= _SLOW_SHARE * timeout
    slow_seconds = executor.last_seconds if is_slow else 0.0
    return replace(found, runs=1, failures=int(hangs or is_slow), slow_seconds=slow_seconds)


def count_failures(context: Context, found: Diagnosis) -> Diagnosis:
    """Run the case in fresh processes, and count how often it fails in the same way."""
    if found.hangs:
        return _time_again(context, found)
    share = _ERROR_SHARE if found.outcome.verdict is Verdict.ERROR else 1.0
    deadline = time.monotonic() + share * CONFIRM_BUDGET_SECONDS
    runs = failures = 0
    while runs < MAX_CONFIRM_RUNS:
        outcome = context.run_once(found, found.spec, found.case, fresh=True)
        runs, failures = runs + 1, failures + same_failure(found.backend, found.outcome, outcome)
        if time.monotonic() > deadline and (failures or runs >= _MIN_RUNS_UNCONFIRMED):
            break
    return replace(found, runs=runs, failures=failures)


def _fails(context: Context, found: Diagnosis) -> bool:
    outcome = context.run_once(found, found.spec, found.case, fresh=True)
    return same_failure(found.backend, found.outcome, outcome)


def _fewest_earlier(context: Context, found: Diagnosis, cases: Sequence[Case]) -> Diagnosis | None:
    """Find few of the earlier models after which the failure comes back, the latest first."""
    examples = [Example(case, {}) for case in cases]
    counts = sorted({min(count, len(cases)) for count in _EARLIER_COUNTS})
    tails = (examples[-count:] for count in counts)
    kept = next((t for t in tails if _fails(context, replace(found, earlier=tuple(t)))), None)
    if kept is None:
        return None
    size = len(kept) // 2
    while size:
        start = 0
        while start < len(kept) and size < len(kept):
            fewer = [*kept[:start], *kept[start + size :]]
            if _fails(context, replace(found, earlier=tuple(fewer))):
                kept = fewer
            else:
                start += size
        size //= 2
    return replace(found, earlier=tuple(kept))


def confirm(context: Context, found: Diagnosis) -> Diagnosis:
    """See whether the failure comes back: alone, in a second run, or after earlier models."""
    found = count_failures(context, found)
    if found.failures:
        return found
    if _fails(context, other := replace(found, spec=replace(found.spec, other_example=True))):
        return count_failures(context, other)
    cases = found.failure.earlier_cases()
    after = _fewest_earlier(context, found, cases) if cases else None
    return count_failures(context, after) if after else found


def _plainest(context: Context, found: Diagnosis) -> Diagnosis | None:
    """Put a one-node model in the place of the case, if any model will do there."""
    for case in one_node_cases():
        outcome = context.run_once(found, found.spec, case)
        if not same_failure(found.backend, found.outcome, outcome):
            return None
    kept = found.outcome if found.later or found.hangs else outcome
    return replace(found, case=case, outcome=kept, expected=context.expected(found, case))


def turn_to_earlier_model(context: Context, found: Diagnosis) -> Diagnosis:
    """Make the failing model plain, and the last earlier one the case to reduce and to name."""
    found = _plainest(context, found) or reduce_case(context, found)
    *earlier, last = (
        Example.of(context.executor, found.spec, example.case) for example in found.earlier
    )
    later = Example(found.case, found.expected)
    found = replace(found, earlier=tuple(earlier), later=later, pattern=None, conditions=())
    found = replace(found, case=last.case, expected=last.expected, is_cut=False)
    return _plainest(context, found) or reduce_case(context, found)
