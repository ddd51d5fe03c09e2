"""The triage pipeline: from a failure to all that a bug report needs.

Each step takes a diagnosis and returns one. `_STEPS` is their order.
"""

from collections.abc import Callable
from dataclasses import replace

from neuri.execution.executor import Stopped
from neuri.formats.registry import get_format
from neuri.oracles.verdict import Verdict
from neuri.triage.backtrace import native_backtrace
from neuri.triage.blame_step import blame
from neuri.triage.confirm_step import confirm, count_failures, turn_to_earlier_model
from neuri.triage.context import Context, PartlyDone, tries_for
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.finding_keys import is_better_example
from neuri.triage.needs_step import find_needs
from neuri.triage.reduce_step import reduce_case
from neuri.triage.reproducer import reproducers
from neuri.triage.signature import same_failure
from neuri.triage.title import title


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


def reduce(context: Context, found: Diagnosis) -> Diagnosis:
    """Reduce the model at fault. A hang keeps its whole model if what is left of it ends."""
    reduced = (turn_to_earlier_model if found.earlier else reduce_case)(context, found)
    if not found.hangs:
        return reduced
    # A candidate had only a short timeout, in which a slow compile does not end either.
    if reduced.is_cut and reduced.is_reduced:
        reduced = count_failures(context, reduced)
    is_sound = reduced.is_cut and reduced.failures and not reduced.is_slow
    return reduced if is_sound else replace(found, out_of_time=reduced.out_of_time)


def identify(context: Context, found: Diagnosis) -> Diagnosis:
    """Give the diagnosis its final signature."""
    return replace(found, identified=True)


def _scripts(context: Context, found: Diagnosis) -> list[str]:
    heading = f"{found.backend.name} {context.executor.version(found.spec)}: {title(found)}"
    *earlier, case = found.in_turn(found.case)
    expected = found.later.expected if found.later else found.expected
    timeout = context.executor.sandbox.timeout
    return reproducers(found.backend, case, found.outcome, expected, heading, timeout, earlier)


def write_script(context: Context, found: Diagnosis) -> Diagnosis:
    """Write the reproducer, and run it to see that it fails."""
    graph, verdict = found.case.graph, found.outcome.verdict
    # Starting an interpreter takes longer than the rest of triage. An error of a compiler that
    # needs no framework comes in any process, and a program's script sets all that it relies on.
    may_fork = verdict is Verdict.ERROR and not get_format(found.spec.format).eager
    may_fork |= graph.is_program and not graph.code and found.backend.takes_programs
    for script in _scripts(context, found):
        for _ in range(tries_for(found) if found.failures else 1):
            run = context.executor.run_script(found.spec, script, may_fork)
            if (found := replace(found, script=script, script_run=run)).script_fails:
                return found
    return found


def add_backtrace(context: Context, found: Diagnosis) -> Diagnosis:
    return replace(found, backtrace=native_backtrace(context.executor, found.spec, found.script))


def _script_crashes(context: Context, found: Diagnosis) -> bool:
    return found.outcome.verdict is Verdict.CRASH and found.script_fails


def _always(context: Context, found: Diagnosis) -> bool:
    return True


def _needs_confirming(context: Context, found: Diagnosis) -> bool:
    """False if it has come back with the shortcut. The reduced case is then confirmed without."""
    return not found.takes_shortcut


def _came_back_in_confirming(context: Context, found: Diagnosis) -> bool:
    return found.failures > 0


def _can_be_examined(context: Context, found: Diagnosis) -> bool:
    """Whether it comes back. Each step would cost a slow test its whole time again."""
    return (found.failures > 0 or not found.runs) and not found.is_slow


def _has_needs(context: Context, found: Diagnosis) -> bool:
    return found.is_cut and context.reduce and not found.hangs


def _is_to_be_saved(context: Context, found: Diagnosis) -> bool:
    identifier = context.finding_of(found)
    return not identifier or is_better_example(found, context.keys[identifier])


def _needs_counting(context: Context, found: Diagnosis) -> bool:
    has_changed = (found.is_reduced or found.takes_shortcut) and not found.hangs
    return has_changed and _is_to_be_saved(context, found)


Step = Callable[[Context, Diagnosis], Diagnosis]
# Each step, and when it applies.
_STEPS: tuple[tuple[Step, Callable[[Context, Diagnosis], bool]], ...] = (
    (try_shortcut, _always),
    (confirm, _needs_confirming),
    # It may be flaky, or need other inputs.
    (try_shortcut, _came_back_in_confirming),
    (drop_options, _can_be_examined),
    (reduce, _can_be_examined),
    # In the whole model, another fault may have hidden this one without an option.
    (drop_options, _can_be_examined),
    (blame, _can_be_examined),
    (find_needs, _has_needs),
    (identify, _always),
    (count_failures, _needs_counting),
    (write_script, _is_to_be_saved),
    (add_backtrace, _script_crashes),
)


def diagnose(context: Context, failure: Failure) -> Diagnosis:
    """Run the steps. If the sandbox is stopped, return what is known by then."""
    found = Diagnosis.of(failure)
    try:
        for step, applies in _STEPS:
            if applies(context, found):
                found = step(context, found)
            if found.runs and not found.failures and found.takes_shortcut:
                # The reduced case fails only with the shortcut.
                return diagnose(replace(context, allows_shortcut=False), failure)
            if found.runs and not found.failures and found.is_reduced and not context.isolates:
                # Its failure may have come from another candidate in the same process.
                return diagnose(replace(context, isolates=True), failure)
        return replace(found, finished=True)
    except PartlyDone as partly:
        found = partly.diagnosis
    except Stopped:
        pass
    return (
        found if context.finding_of(found) else replace(found, script=_scripts(context, found)[-1])
    )
