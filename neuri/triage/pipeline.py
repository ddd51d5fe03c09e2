"""The triage pipeline: from a failure to all that a bug report needs.

Each step takes a diagnosis and returns one. `_STEPS` is their order.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from neuri.backends.specs import unoptimised
from neuri.execution.executor import Stopped
from neuri.formats.registry import get_format
from neuri.oracles.verdict import FRONT_ENDS, Verdict
from neuri.triage.context import Context, PartlyDone, tries_for
from neuri.triage.culprit import HEAP_CORRUPTION
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.pass_bisection import find_culprit
from neuri.triage.reduce_step import reduce_case
from neuri.triage.reproducer import reproducers
from neuri.triage.signature import same_failure

# A failure is confirmed in at most so many fresh processes.
MAX_CONFIRM_RUNS = 5
# No further run starts after so many seconds, once the failure has come back.
CONFIRM_BUDGET_SECONDS = 0.5
# An exception is rarely flaky, and gets this share of those seconds.
_ERROR_SHARE = 0.2
# A failure that has not come back is tried so often, however long that takes.
_MIN_RUNS_UNCONFIRMED = 3


def count_failures(context: Context, found: Diagnosis) -> Diagnosis:
    """Run the case in fresh processes, and count how often it fails in the same way."""
    share = _ERROR_SHARE if found.outcome.verdict is Verdict.ERROR else 1.0
    deadline = time.monotonic() + share * CONFIRM_BUDGET_SECONDS
    runs = failures = 0
    while runs < MAX_CONFIRM_RUNS:
        outcome = context.run_once(found, found.spec, found.case, fresh=True)
        runs, failures = runs + 1, failures + same_failure(found.backend, found.outcome, outcome)
        if time.monotonic() > deadline and (failures or runs >= _MIN_RUNS_UNCONFIRMED):
            break
    return replace(found, runs=runs, failures=failures)


def confirm(context: Context, found: Diagnosis) -> Diagnosis:
    """See whether the failure comes back in a fresh process."""
    found = count_failures(context, found)
    if not found.failures:
        # It may have come from a later set of inputs than the first.
        other = replace(found.spec, other_example=True)
        if same_failure(found.backend, found.outcome, context.run_once(found, other, found.case)):
            return count_failures(context, replace(found, spec=other))
    return found


def try_shortcut(context: Context, found: Diagnosis) -> Diagnosis:
    """See whether the failure is there with the back end's shortcut, which speeds up the rest."""
    if not (context.allows_shortcut and found.backend.shortcut) or found.hangs:
        return found
    quick = replace(found, takes_shortcut=True)
    outcome = context.run(quick, found.spec, found.case)
    return quick if same_failure(found.backend, found.outcome, outcome) else found


def drop_options(context: Context, found: Diagnosis) -> Diagnosis:
    """Keep only those of the options that a campaign varies which the failure needs."""
    for name in [name for name in found.spec.options if name in found.backend.varied]:
        options = {key: value for key, value in found.spec.options.items() if key != name}
        spec = replace(found.spec, options=options)
        outcome = context.run(found, spec, found.case)
        if same_failure(found.backend, found.outcome, outcome):
            found = replace(found, spec=spec, outcome=outcome)
    return found


def blame(context: Context, found: Diagnosis) -> Diagnosis:
    """Find the level, setting or pass at fault."""
    if found.corrupts_heap:
        return replace(found, culprit=HEAP_CORRUPTION)
    spec = found.spec
    lowest = unoptimised(spec) if found.fails_unoptimised else spec
    if found.fails_unoptimised and found.outcome.stage not in FRONT_ENDS:
        # The optimiser may do away with what is left of the model.
        again = context.run(found, spec, found.case)
        spec = spec if same_failure(found.backend, found.outcome, again) else lowest
    culprit = find_culprit(
        spec,
        found.outcome,
        lambda other: context.run(found, other, found.case).verdict,
        lambda level: context.executor.passes(spec, level),
    )
    # The report switches on no more optimisation than the failure needs.
    return replace(found, spec=lowest, culprit=culprit)


def identify(context: Context, found: Diagnosis) -> Diagnosis:
    """Give the diagnosis its final signature."""
    found = replace(found, identified=True)
    if found.corrupts_heap and not found.culprit:
        # It did not come back. If such damage is known, an earlier test in its process did it.
        blamed = replace(found, culprit=HEAP_CORRUPTION)
        return blamed if context.is_saved(blamed.id) else found
    return found


def _scripts(context: Context, found: Diagnosis) -> list[str]:
    title = f"{found.backend.name} {context.executor.version(found.spec)}: {found.title}"
    timeout = context.executor.sandbox.timeout
    return reproducers(found.backend, found.case, found.outcome, found.expected, title, timeout)


def write_script(context: Context, found: Diagnosis) -> Diagnosis:
    """Write the reproducer, and run it to see that it fails."""
    graph, verdict = found.case.graph, found.outcome.verdict
    # Starting an interpreter takes longer than the rest of triage. An error of a compiler that
    # needs no framework comes in any process, and a program's script sets all that it relies on.
    may_fork = verdict is Verdict.ERROR and not get_format(found.spec.format).eager
    may_fork |= graph.is_program and not graph.code and found.backend.takes_programs
    for script in _scripts(context, found):
        for _ in range(tries_for(found)):
            run = context.executor.run_script(found.spec, script, may_fork)
            if (found := replace(found, script=script, script_run=run)).script_fails:
                return found
    if found.hangs and found.is_reduced:
        # The reduced model is only slow.
        whole = replace(found, case=found.failure.case, expected=found.failure.expected)
        return write_script(context, whole)
    return found


def _comes_back(context: Context, found: Diagnosis) -> bool:
    """Whether the failure was confirmed, or needed no confirming."""
    return found.failures > 0 or not found.runs


def _may_be_new(context: Context, found: Diagnosis) -> bool:
    """False for a message that is saved already. Only its pattern is then wanted."""
    return _comes_back(context, found) and not (found.has_message and context.is_saved(found.id))


def _needs_confirming(context: Context, found: Diagnosis) -> bool:
    """False if it has come back with the shortcut. The reduced case is then confirmed without."""
    return _may_be_new(context, found) and not found.takes_shortcut


def _came_back_in_confirming(context: Context, found: Diagnosis) -> bool:
    return found.failures > 0


def _needs_counting(context: Context, found: Diagnosis) -> bool:
    return (found.is_reduced or found.takes_shortcut) and _is_new(context, found)


def _is_new(context: Context, found: Diagnosis) -> bool:
    return not context.is_saved(found.id)


Step = Callable[[Context, Diagnosis], Diagnosis]
# Each step, and when it applies.
_STEPS: tuple[tuple[Step, Callable[[Context, Diagnosis], bool]], ...] = (
    (try_shortcut, lambda context, found: True),
    (confirm, _needs_confirming),
    # It may be flaky, or need other inputs.
    (try_shortcut, _came_back_in_confirming),
    (drop_options, _may_be_new),
    (reduce_case, _comes_back),
    # In the whole model, another fault may have hidden this one without an option.
    (drop_options, _may_be_new),
    (blame, _may_be_new),
    (identify, lambda context, found: True),
    (count_failures, _needs_counting),
    (write_script, _is_new),
)


def diagnose(context: Context, failure: Failure) -> Diagnosis:
    """Run the steps. If the sandbox is stopped, return what is known by then."""
    found = Diagnosis.of(failure)
    try:
        for step, applies in _STEPS:
            if applies(context, found):
                found = step(context, found)
            if found.takes_shortcut and found.runs and not found.failures:
                # The reduced case fails only with the shortcut.
                return diagnose(replace(context, allows_shortcut=False), failure)
        return replace(found, finished=True)
    except PartlyDone as partly:
        found = partly.diagnosis
    except Stopped:
        pass
    found = replace(found, identified=found.identified or found.has_message)
    return replace(found, script=_scripts(context, found)[-1]) if _is_new(context, found) else found
