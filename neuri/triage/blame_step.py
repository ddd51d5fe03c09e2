"""The step of the triage pipeline that finds the level, setting or pass at fault."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
from neuri.backends.specs import at_level, unoptimised
from neuri.oracles.verdict import FRONT_ENDS, Outcome, Verdict
from neuri.reduction.reducer import Reducer
from neuri.triage.context import Context
from neuri.triage.culprit import CulpritKind
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.needs_step import editor
from neuri.triage.pass_bisection import bisect_passes, find_culprit
from neuri.triage.reduce_step import reduce_case
from neuri.triage.signature import same_failure

# Another failure to examine in place of the first: where, on what, and how it fails.
_Lead = tuple[BackendSpec, Case, Outcome]


def _with_culprit(context: Context, found: Diagnosis) -> Diagnosis:
    spec = found.spec
    lowest = unoptimised(spec) if found.fails_unoptimised else spec
    if found.fails_unoptimised and found.outcome.stage not in FRONT_ENDS:
        # The optimiser may do away with what is left of the model.
        again = context.run(found, spec, found.case)
        spec = spec if same_failure(found.backend, found.outcome, again) else lowest
    culprit = find_culprit(
        spec,
        found.outcome,
        lambda other: context.run(found, other, found.case),
        lambda level: context.executor.passes(spec, level),
    )
    # The report switches on no more optimisation than the failure needs.
    if culprit.name in filter(None, found.backend.varied.values()) and not found.backend.culprits:
        first = next(level for level, verdict in culprit.levels.items() if verdict.is_bug)
        again = context.run(found, lower := at_level(spec, first), found.case)
        lowest = lower if same_failure(found.backend, found.outcome, again) else lowest
    return replace(found, spec=lowest, culprit=culprit)


def _exposed(context: Context, found: Diagnosis) -> _Lead | None:
    """Find a model that fails without the pass, once the pass's work is done for it."""
    edits = editor(context.executor, found.spec, found.case, found.outcome)
    without = at_level(found.spec, found.backend.level, found.passes)
    for case in edits.as_optimised() if isinstance(edits, Reducer) else ():
        if same_failure(found.backend, found.outcome, context.run(found, without, case)):
            outcome = context.run(found, found.spec, case)
            if same_failure(found.backend, found.outcome, outcome):
                return found.spec, case, outcome
    return None


def _underlying(context: Context, found: Diagnosis) -> _Lead | None:
    """Return the failure at the first level, if the optimiser only changes how that one shows."""
    culprit, first = found.culprit, unoptimised(found.spec)
    if not culprit or culprit.kind is not CulpritKind.COMPONENT or found.backend.culprits:
        return None
    if not next(iter(culprit.levels.values())).is_bug or not culprit.needs_optimisation:
        return None
    outcome = context.run(found, first, found.case)
    return (first, found.case, outcome) if outcome.verdict.is_bug else None


def _past_a_bystander(context: Context, found: Diagnosis) -> Diagnosis:
    """Blame a pass of the level below, if the failure needs it and it prepares nothing.

    It then runs again after the culprit, and fails there.
    """
    executor, spec, culprit = context.executor, found.spec, found.culprit
    assert culprit
    passing = [level for level, verdict in culprit.levels.items() if verdict is Verdict.PASS]
    can_tell = passing and found.backend.shows_passes and found.backend.reruns_passes
    if not can_tell or executor.fired(spec, found.case) is not None:
        return found

    def without(passes: Sequence[str]) -> BackendSpec:
        return at_level(spec, found.backend.level, passes)

    def fired(passes: Sequence[str]) -> list[str] | None:
        return executor.fired(without(passes), found.case)

    below = executor.passes(spec, passing[-1])
    others = bisect_passes(
        [name for name in below if name not in found.passes],
        lambda off: context.run(found, without(off), found.case),
        partial(same_failure, found.backend, found.outcome),
    )
    if not others or fired(found.passes) != fired([*found.passes, *others]):
        return found
    return replace(found, culprit=culprit._replace(passes=tuple(others)))


def _one_pass(context: Context, found: Diagnosis) -> Diagnosis:
    """Where each of several passes makes the fault alone, report one that has no finding yet."""
    backend, culprit, alone = found.backend, found.culprit, []
    assert culprit
    for name in dict.fromkeys(map(backend.plain_pass, found.passes)):
        own = tuple(each for each in found.passes if backend.plain_pass(each) == name)
        spec = at_level(found.spec, backend.level, [p for p in found.passes if p not in own])
        alone.append(replace(found, spec=spec, culprit=culprit._replace(passes=own)))
    return next((each for each in alone if not context.finding_of(each)), alone[0])


def blame(context: Context, found: Diagnosis) -> Diagnosis:
    """Find the culprit, and turn to the fault behind it if it only exposes one."""
    found = _with_culprit(context, found).keeping_signatures()
    if context.reduce and not (found.hangs or found.later or found.case.graph.code):
        lead = _exposed(context, found) if found.passes else _underlying(context, found)
        if lead:
            spec, case, outcome = lead
            found = replace(found, spec=spec, case=case, outcome=outcome, culprit=None)
            found = _with_culprit(context, reduce_case(context, found))
    if found.passes and not (found.hangs or found.later):
        found = _past_a_bystander(context, found)
    return _one_pass(context, found) if len(found.passes) > 1 else found
