"""The step of the triage pipeline that reduces a case, and tells the reducer what still fails."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

from neuri.abstract.graph import Case, Graph
from neuri.abstract.usage import EMPTY
from neuri.backends.base import BackendSpec
from neuri.backends.specs import eager_of, unoptimised
from neuri.execution.executor import Stopped
from neuri.oracles.eager import is_number
from neuri.oracles.verdict import FRONT_ENDS, Outcome, Verdict
from neuri.reduction.program_reducer import ProgramReducer
from neuri.reduction.reducer import Reducer, early_views
from neuri.triage.context import Context, PartlyDone
from neuri.triage.diagnosis import Condition, Diagnosis
from neuri.triage.pattern import Pattern, has_nonfinite
from neuri.triage.signature import same_failure

# With no limit given, a reduction gets half the back end's timeout, and at least so many seconds.
_LEAST_SECONDS = 30.0
# A hang gets so many times as long, since each candidate that still hangs costs a timeout.
_HANG_FACTOR = 3


class _OutOfTime(Exception):
    pass


class _Candidates:
    """Runs the reducer's candidates, and says which of them still fail."""

    def __init__(self, context: Context, found: Diagnosis) -> None:
        self._context, self._found = context, found
        self.choose_backends(found.case, found.outcome)
        seconds = context.reduce_seconds or max(_LEAST_SECONDS, found.backend.timeout / 2)
        self._deadline = time.monotonic() + seconds * (_HANG_FACTOR if found.hangs else 1)

    def _run(self, spec: BackendSpec, case: Case) -> Outcome:
        return self._context.run(self._found, spec, case)

    def choose_backends(self, case: Case, outcome: Outcome) -> None:
        """Choose where candidates must fail, and the controls on which they must pass."""
        found, backend = self._found, self._found.backend
        controls, first = [eager_of(backend).spec], unoptimised(found.spec)
        self.fails_unoptimised = False
        if first != found.spec and not backend.one_level_per_process:
            self.fails_unoptimised = same_failure(backend, outcome, self._run(first, case))
            controls.append(first)
        # The first level is the quickest.
        self._spec = first if self.fails_unoptimised else found.spec
        self._controls = [
            spec
            for spec in controls
            if spec != found.spec and self._run(spec, case).verdict is Verdict.PASS
        ]

    def _failure(
        self, case: Case, is_wanted: Callable[[Outcome], bool], stage: str = ""
    ) -> Outcome | None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        found = self._found
        needs_whole_run = found.is_flaky or found.hangs or found.earlier or found.later
        if stage in FRONT_ENDS and not (needs_whole_run or self._context.isolates):
            # A failure in a front end needs no compile to be seen.
            outcome = self._context.executor.run_until(self._spec, case, stage)
        else:
            outcome = self._run(self._spec, case)
        verdicts = (self._run(spec, case).verdict for spec in self._controls)
        return outcome if is_wanted(outcome) and all(v is Verdict.PASS for v in verdicts) else None

    def like(self, kept: Outcome, case: Case) -> Outcome | None:
        return self._failure(case, partial(same_failure, self._found.backend, kept), kept.stage)

    def with_wrong_type(self, case: Case) -> Outcome | None:
        return self._failure(case, lambda outcome: outcome.has_wrong_type)


def _has_changing_float(graph: Graph) -> bool:
    """Whether the failure needs a Python float to change, as when an earlier value is kept.

    With one reader and two values, the fault may instead be in passing the float as a tensor.
    """
    for name in graph.inputs:
        texts = {given.get(name, name) for given in graph.arguments}
        is_changing = len(texts) > 1 and all(map(is_number, texts))
        readers = sum(name in node.inputs for node in graph.nodes)
        if is_changing and graph.types[name].dtype.is_float and (readers > 1 or len(texts) > 2):
            return True
    return False


def _conditions(case: Case, pattern: Pattern) -> tuple[Condition, ...]:
    has_changing_float = _has_changing_float(case.graph)
    found = {
        Condition.NONFINITE: has_nonfinite(case),
        Condition.DYNAMIC: case.graph.is_dynamic,
        Condition.SEVERAL_CALLS: len(case.graph.arguments) > 1 and not has_changing_float,
        Condition.CHANGING_FLOAT: has_changing_float,
        Condition.EMPTY: any(EMPTY in node.features for node in pattern.nodes),
    }
    return tuple(condition for condition, holds in found.items() if holds)


def _with_pattern(found: Diagnosis, case: Case, before: Graph, wildcards: set[int]) -> Diagnosis:
    """Record what the reduced case needs. `before` is its graph at the original sizes."""
    pattern = Pattern.of(case.graph, wildcards)
    return replace(
        found,
        pattern=pattern,
        through_view=not wildcards.isdisjoint(early_views(case.graph)),
        conditions=_conditions(case, pattern),
        failing_types=tuple(
            pattern.failing_type(nodes, graph)
            for graph in (case.graph, before)
            for nodes in islice(pattern.matches(graph), 1)
        ),
    )


def reduce_case(context: Context, found: Diagnosis) -> Diagnosis:
    """Find the smallest case that fails in the same way, and the pattern of nodes that it needs."""
    if found.case.graph.code:
        return _with_pattern(found, found.case, found.case.graph, set())
    candidates = _Candidates(context, found)
    kind = ProgramReducer if found.case.graph.is_program else Reducer
    reducer: Reducer | ProgramReducer = kind(
        found.case,
        found.outcome,
        lambda case: candidates.like(reducer.outcome, case),
        found.spec.format,
        partial(context.executor.evaluate, found.spec),
    )
    # A smaller size would turn a hang into a compile that is merely slow.
    shrinks = context.reduce and not found.hangs
    before, wildcards, is_stopped = found.case.graph, set[int](), False

    def turns_to_wrong_type() -> bool:
        """An error is often a downstream symptom of a wrong shape or dtype, which says more."""
        is_error = reducer.outcome.verdict is Verdict.ERROR and not (found.earlier or found.later)
        if turns := is_error and reducer.trace_to(candidates.with_wrong_type):
            candidates.choose_backends(reducer.case, reducer.outcome)
            reducer.cut()
        return turns

    try:
        reducer.cut()
        found = replace(found, is_cut=True)
        turns_to_wrong_type()
        before = reducer.case.graph
        if shrinks:
            reducer.simplify()
            # At first, another fault may have hidden the wrong type.
            if turns_to_wrong_type():
                reducer.simplify()
        wildcards = reducer.wildcards()
        if shrinks:
            found = replace(found, unshrunk=reducer.case)
            reducer.shrink()
    except _OutOfTime:
        found = replace(found, out_of_time=True)
    except Stopped:
        is_stopped = True
    found = _with_pattern(found, reducer.case, before, wildcards)
    found = replace(found, fails_unoptimised=candidates.fails_unoptimised)
    if context.reduce or reducer.outcome.verdict is not found.outcome.verdict:
        expected = {name: reducer.values[name] for name in reducer.case.graph.outputs}
        outcome = found.outcome if found.hangs else reducer.outcome
        found = replace(found, case=reducer.case, outcome=outcome, expected=expected)
    if is_stopped:
        raise PartlyDone(found)
    return found
