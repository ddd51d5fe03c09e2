"""A worker's task of triage: recognise duplicates, and diagnose the first failure that is new."""

import contextlib
import logging
import time
import traceback
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from neuri.abstract.graph import InvalidGraph
from neuri.abstract.intervals import Undefined
from neuri.backends.registry import create
from neuri.backends.specs import at_level
from neuri.errors import UsageError
from neuri.execution.executor import Executor, Stopped
from neuri.execution.sandbox.client import Sandbox
from neuri.oracles.verdict import Verdict
from neuri.triage.context import Context
from neuri.triage.dedup import Duplicate, recognise
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.finding_keys import FindingKeys
from neuri.triage.pipeline import diagnose
from neuri.triage.signature import same_failure

Triaged: TypeAlias = Duplicate | Diagnosis
_log = logging.getLogger("neuri")


@dataclass(frozen=True)
class Triage:
    failures: tuple[Failure, ...] = ()
    keys: FindingKeys = field(default_factory=dict)
    reduce: bool = True
    reduce_seconds: float | None = None
    # By back end, the passes that the campaign is aimed at. It examines only what needs them.
    aimed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass
class TriageResult:
    triaged: list[Triaged]
    left: list[Failure]
    cpu_seconds: float
    # Which of the scheduler's sources the failures came from.
    source: int = 0
    # The failures that are there without the aimed passes too.
    beside_the_aim: list[Failure] = field(default_factory=list)


def _replayed(executor: Executor, failure: Failure) -> Failure:
    """Run a stored failure again, since its files hold less than triage needs.

    Raises InvalidGraph or Undefined if they hold no valid test.
    """
    spec, case = failure.spec, failure.case
    try:
        failure = failure._replace(expected=executor.expected(spec, case))
        again = executor.run_and_judge(spec, case)
        spec, outcome = executor.attribute(
            spec, case, again if again.verdict.is_bug else failure.outcome
        )
    except Stopped:
        return failure
    if outcome.verdict is Verdict.INVALID:
        raise InvalidGraph(outcome.message)
    return failure._replace(spec=spec, outcome=outcome) if outcome.verdict.is_bug else failure


def _is_beside_the_aim(executor: Executor, failure: Failure, triage: Triage) -> bool:
    backend = create(failure.spec)
    if failure.is_stored or not (backend.pass_switch and triage.aimed.get(backend.name)):
        return False
    without = at_level(failure.spec, backend.level, triage.aimed[backend.name])
    with contextlib.suppress(Stopped):
        return same_failure(backend, failure.outcome, executor.run_and_judge(without, failure.case))
    return False


def run_triage(sandbox: Sandbox, triage: Triage) -> TriageResult:
    """Triage failures up to the first diagnosis, which may explain those that are left."""
    executor, began = Executor(sandbox), time.thread_time()
    isolates = any(key.outlives_test for key in triage.keys.values())
    context = Context(executor, triage.reduce, triage.reduce_seconds, triage.keys, True, isolates)
    triaged, left, beside = list[Triaged](), deque(triage.failures), list[Failure]()
    while left:
        failure = left.popleft()
        try:
            failure = _replayed(executor, failure) if failure.is_stored else failure
        except (InvalidGraph, Undefined) as error:
            _log.warning("cannot go on with the stored test %s: %s", failure.seed, error)
            continue
        if _is_beside_the_aim(executor, failure, triage):
            beside.append(failure)
            continue
        if duplicate := recognise(executor, failure, triage.keys):
            triaged.append(duplicate)
            continue
        try:
            triaged.append(diagnose(context, failure))
        except UsageError:
            raise
        except Exception:
            _log.warning("neuri failed to examine a failure:\n%s", traceback.format_exc())
            triaged.append(Diagnosis.of(failure))
        break
    seconds = executor.cpu_seconds + time.thread_time() - began
    return TriageResult(triaged, list(left), seconds, beside_the_aim=beside)
