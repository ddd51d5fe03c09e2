"""Judging all that a run returned, and telling a compiler's fault from its framework's."""

from collections.abc import Callable, Mapping

import numpy as np

from neuri.abstract.graph import Case
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.outputs import AFTERWARDS
from neuri.abstract.tensor import Arrays
from neuri.backends.base import Backend
from neuri.backends.registry import eager_of
from neuri.execution.job import Job
from neuri.oracles.compare import judge, within_intervals
from neuri.oracles.gradients import judge_gradients
from neuri.oracles.verdict import Outcome, Verdict

Run = Callable[[Backend, Case], Arrays | Outcome]


def inputs_afterwards(
    case: Case, values: Mapping[str, BoundedValue], job: Job
) -> dict[str, BoundedValue]:
    after = {name: values[name] for name in case.graph.inputs}
    for name, views, result in job.writes:
        before, written = after[name], values[result]
        places = np.arange(before.ref.size).reshape(before.ref.shape)
        for call, position in views:
            seen = call.apply(places)
            places = seen[position] if isinstance(seen, list) else seen
        parts = [np.array(part, order="C") for part in (before.ref, before.lo, before.hi)]
        for part, new in zip(parts, (written.ref, written.lo, written.hi), strict=True):
            np.put(part, places, new)
        after[name] = BoundedValue(before.dtype, *parts)
    return {name + AFTERWARDS: value for name, value in after.items()}


def examine(
    backend: Backend,
    case: Case,
    values: Mapping[str, BoundedValue],
    job: Job,
    result: Arrays | Outcome,
    run: Run,
) -> Outcome:
    outcome = judge(result, case.graph, values)
    if isinstance(result, Outcome):
        return outcome
    if outcome.verdict is Verdict.PASS and backend.writes_inputs:
        outcome = within_intervals(result, inputs_afterwards(case, values, job))
    if outcome.verdict is Verdict.PASS and backend.spec.gradients:
        eager = eager_of(backend)
        outcome = judge_gradients(result, case, values, lambda probe: run(eager, probe))
    return outcome


def blame(
    backend: Backend, case: Case, values: Mapping[str, BoundedValue], outcome: Outcome, run: Run
) -> tuple[Backend, Outcome]:
    """Where the framework itself fails on a model, its compiler is not at fault."""
    eager = eager_of(backend)
    if eager is backend or not outcome.verdict.is_bug:
        return backend, outcome
    uncompiled = examine(eager, case, values, Job.of(case, eager), run(eager, case), run)
    return (backend, outcome) if uncompiled.verdict is Verdict.PASS else (eager, uncompiled)
