"""The step of the triage pipeline that finds what a reduced failure needs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from neuri.abstract.graph import Case
from neuri.abstract.outputs import RunResult
from neuri.backends.base import BackendSpec
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.judge import judge
from neuri.ops import get_op
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.reduction.needs import FURTHER_RESULT, Need, NeedKind
from neuri.reduction.program_reducer import ProgramReducer
from neuri.reduction.reducer import Reducer, arguments
from neuri.triage.context import Context
from neuri.triage.diagnosis import Diagnosis, Example
from neuri.triage.signature import same_failure

# A need, with a case that passes for want of it if there is one.
_Cure = tuple[Need, Case | None]


def editor(
    executor: Executor, spec: BackendSpec, case: Case, outcome: Outcome
) -> Reducer | ProgramReducer:
    """Return a reducer that only proposes valid edits of the case."""
    kind = ProgramReducer if case.graph.is_program else Reducer
    return kind(case, outcome, lambda case: None, spec.format, partial(executor.evaluate, spec))


def _tried(
    context: Context, found: Diagnosis
) -> Iterator[tuple[Need, Case | None, Outcome | None]]:
    """Yield each possible need with the case that lacks it and how that ends, if there is one."""
    edits = editor(context.executor, found.spec, found.case, found.outcome)
    # Only a back end that shows which passes act can tell that an edit did not just stop one.
    has_details = bool(found.passes) and found.backend.shows_passes
    for need, case in edits.without_needs(lambda n: has_details or n.kind is not NeedKind.DETAIL):
        yield need, case, case and context.run(found, found.spec, case)


def _cures(context: Context, found: Diagnosis) -> tuple[list[_Cure], list[Need]]:
    """Return the needs, and apart from them what only the message needs."""
    cures, of_message = list[_Cure](), list[Need]()
    for need, case, outcome in _tried(context, found):
        if outcome is None or outcome.verdict is Verdict.PASS:
            cures.append((need, case))
        elif found.has_message and not same_failure(found.backend, found.outcome, outcome):
            # A plainer node may meet another bug, but another dtype may only change the symptom.
            if outcome.verdict.is_bug and need.kind in (NeedKind.ARGUMENT, NeedKind.RUN_TIME):
                cures.append((need, None))
            elif outcome.verdict.is_bug and need.kind in (NeedKind.FORM, NeedKind.WIRING):
                of_message.append(need)
    return cures, of_message


def _while_the_pass_acts(context: Context, found: Diagnosis, cures: list[_Cure]) -> list[_Cure]:
    """Leave out the edits that cure only because the pass no longer applies, if that is seen."""

    def acts(case: Case) -> bool:
        return not {*found.passes}.isdisjoint(context.executor.fired(found.spec, case) or ())

    if not (found.passes and found.backend.shows_passes):
        return cures
    acting = [case is not None and acts(case) for _, case in cures]
    if any(acting) or acts(found.case):
        return [
            (need, case)
            for (need, case), still_acts in zip(cures, acting, strict=True)
            if still_acts or not case or need.kind is NeedKind.WIRING
        ]
    return [(need, case) for need, case in cures if need.kind is not NeedKind.DETAIL]


def _cures_before_shrinking(context: Context, found: Diagnosis, unshrunk: Case) -> list[_Cure]:
    """Find needed arguments at the first sizes: at the smallest, an edit may not be judged.

    Shrinking may have led to another bug, so only what the reduced case still has counts.
    """
    large, kept = replace(found, case=unshrunk), arguments(found.case)
    cures = _while_the_pass_acts(context, large, _cures(context, large)[0])
    return [(need, case) for need, case in cures if need in kept]


def _gives(context: Context, found: Diagnosis, case: Case, outputs: dict[str, np.ndarray]) -> bool:
    """Whether the compiler gives the case these outputs. The oracle may allow others too."""
    result = context.executor.run_case(found.spec, case)
    return isinstance(result, RunResult) and all(
        np.array_equal(result.outputs.get(name, ()), data, equal_nan=True)
        for name, data in outputs.items()
    )


def _is_ignored(context: Context, found: Diagnosis, case: Case, need: Need) -> bool:
    """Whether the compiler gives the case the same result as without the need, and right there."""
    executor, spec = context.executor, found.spec
    if not isinstance(result := executor.run_case(spec, case), RunResult):
        return False
    for _, without in editor(executor, spec, case, found.outcome).without_needs(need.__eq__):
        if without and len(without.graph.outputs) == len(result.outputs):
            outputs = dict(zip(without.graph.outputs, result.outputs.values(), strict=True))
            values, job = executor.evaluate(spec, without), Job.of(without, found.backend)
            outcome = judge(without, values, job, RunResult(outputs), executor.eager(spec))
            return outcome.verdict is Verdict.PASS and _gives(context, found, without, outputs)
    return False


def _ignored(context: Context, found: Diagnosis, needs: tuple[Need, ...]) -> Need | None:
    """Find an argument that has no effect. At the smallest sizes alone, that may be chance."""
    cases = found.case, found.unshrunk or found.case
    needed = (need for need in needs if need.kind is NeedKind.ARGUMENT)
    ignored = (n for n in needed if all(_is_ignored(context, found, c, n) for c in cases))
    return next(ignored, None)


def _returns_its_input(context: Context, found: Diagnosis) -> bool:
    """Whether a lone node's wrong values are its operand's, as when a shortcut is taken wrongly."""
    for graph, inputs in (found.case, found.unshrunk or found.case):
        node, *others = graph.nodes
        operand = (graph.constants | inputs).get(next(iter(node.inputs), None) or "")
        # An elementwise operator that ignores a limit returns its operand too.
        if others or operand is None or get_op(node.op).elementwise or len(np.unique(operand)) < 2:
            return False
        result = context.executor.run_case(found.spec, Case(graph, inputs))
        got = result.outputs.get(node.outputs[0]) if isinstance(result, RunResult) else None
        if got is None or not np.array_equal(got, operand):
            return False
    return found.outcome.aspect is Aspect.VALUES


def _passing_at_lower_rank(context: Context, found: Diagnosis) -> Case | None:
    edits = editor(context.executor, found.spec, found.case, found.outcome)
    cases = edits.at_lower_rank() if isinstance(edits, Reducer) else ()
    passing = (c for c in cases if context.run(found, found.spec, c).verdict is Verdict.PASS)
    return next(passing, None)


def _nearest_passing(context: Context, found: Diagnosis) -> Diagnosis:
    """For a failure that no plainer node cures: try a lower rank, and then a node less."""
    graph = found.case.graph
    rank = max((graph.types[name].rank for name in graph.inputs), default=0)
    if len(graph.nodes) == 1 and rank > 1 and (case := _passing_at_lower_rank(context, found)):
        example = Example.of(context.executor, found.spec, case)
        least_rank = 0 if found.needs or found.conditions else rank
        return replace(found, least_rank=least_rank, passing=example, cures=("at a lower rank",))
    edits = editor(context.executor, found.spec, found.case, found.outcome)
    for words, case in edits.without_an_end():
        if context.run(found, found.spec, case).verdict is Verdict.PASS:
            example = Example.of(context.executor, found.spec, case)
            return replace(found, passing=example, cures=(words,))
    return found


def find_needs(context: Context, found: Diagnosis) -> Diagnosis:
    """Find the attributes, operands, dtypes and shapes without which the reduced case passes."""
    graph, outcome = found.case.graph, found.outcome
    cures, of_message = _cures(context, found)
    cures = _while_the_pass_acts(context, found, cures)
    if not cures and found.unshrunk and not (graph.is_program or found.has_message):
        cures = _cures_before_shrinking(context, found, found.unshrunk)
    found = replace(found, message_needs=tuple(of_message))
    needs = {need.name: need for need, _ in reversed(cures)}
    producer = None if graph.is_program or found.later else graph.producer(outcome.wrong_result)
    if producer and producer.outputs[0] != outcome.wrong_result:
        needs[FURTHER_RESULT.name] = FURTHER_RESULT
    found = replace(found, needs=tuple(needs[name] for name in sorted(needs)))
    if outcome.wrong_result and not (graph.is_program or found.later):
        ignored = _ignored(context, found, found.needs)
        found = replace(found, ignored=ignored, returns_input=_returns_its_input(context, found))
    passing = [(need, case) for need, case in cures if case]
    if not passing:
        return _nearest_passing(context, found)
    example = Example.of(context.executor, found.spec, passing[0][1])
    words = tuple(dict.fromkeys(need.cure for need, _ in passing))
    return replace(found, passing=example, cures=words)
