"""Deciding what each failure is: a repeat of a finding, which is cheap to see, or a new one."""

import contextlib
import logging
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from neuri.abstract.graph import Case, Node
from neuri.abstract.subgraph import part
from neuri.backends.registry import at_level, create
from neuri.errors import UsageError
from neuri.execution.executor import Executor, Stopped
from neuri.execution.sandbox.client import Sandbox
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.pattern import Pattern, has_nonfinite
from neuri.triage.pipeline import diagnose, same_failure, short_timeout
from neuri.triage.signature import message_signature, symptom_words

# So many matches of one pattern are looked at, and so many in all are put to the compiler.
_MATCHES, _CHECKS = 8, 4
_log = logging.getLogger("neuri")


class DedupKey(NamedTuple):
    """What a finding is recognised by."""

    backend: str
    verdict: Verdict
    # It is known by its message, and `words` is its signature. Otherwise they are its start.
    has_message: bool
    words: str
    patterns: tuple[Pattern, ...]
    passes: tuple[str, ...]
    # A repeat that is unlike its patterns is still worth reducing, for the new pattern.
    wants_more_variants: bool
    needs_nonfinite: bool


class Match(NamedTuple):
    id: str
    # Which of the finding's patterns, and the marks of it that the nodes have.
    variant: int
    shared: Pattern
    is_exact: bool
    nodes: Sequence[Node]


class Duplicate(NamedTuple):
    failure: Failure
    id: str
    match: Match | None


class Diagnosed(NamedTuple):
    failure: Failure
    diagnosis: Diagnosis


@dataclass(frozen=True)
class Triage:
    """Like a Batch, a plain value."""

    failures: tuple[Failure, ...] = ()
    leads: Mapping[str, DedupKey] = field(default_factory=dict)
    reduce: bool = True
    reduce_seconds: float | None = None


@dataclass
class TriageResult:
    settled: list[Duplicate | Diagnosed]
    left: list[Failure]
    cpu_seconds: float


def _matches(case: Case, leads: Mapping[str, DedupKey]) -> list[Match]:
    """The exact ones first, and of those the largest."""
    found = []
    for identifier, lead in leads.items():
        for variant, pattern in enumerate(lead.patterns):
            for nodes in islice(pattern.matches(case.graph), _MATCHES):
                shared = pattern.shared_with(nodes, case.graph)
                found.append(Match(identifier, variant, shared, shared == pattern, nodes))

    def weight(match: Match) -> int:
        return sum(1 + len(piece.marks) for piece in match.shared.pieces)

    return sorted(found, key=lambda match: (not match.is_exact, -weight(match)))


def _suspects(failure: Failure, leads: Mapping[str, DedupKey]) -> list[Match]:
    """The places in a failing graph that look like a finding with no message of its own."""
    case, outcome, name = failure.case, failure.outcome, create(failure.spec).name

    def may_explain(lead: DedupKey) -> bool:
        if lead.needs_nonfinite and not has_nonfinite(case):
            return False
        if outcome.verdict is Verdict.ERROR:
            return lead.verdict is Verdict.MISMATCH
        is_gradient = symptom_words(outcome) == "wrong gradient"
        return lead.verdict is outcome.verdict and is_gradient == (lead.words == "wrong gradient")

    if case.graph.producer(outcome.output):
        case = case.computing([outcome.output])
    ours = {i: lead for i, lead in leads.items() if lead.backend == name and not lead.has_message}
    return _matches(case, {i: lead for i, lead in ours.items() if may_explain(lead)})


def _by_message(failure: Failure, leads: Mapping[str, DedupKey]) -> Duplicate | None:
    backend = create(failure.spec)
    if not (message := message_signature(backend, failure.outcome)):
        return None
    same = {
        identifier: lead
        for identifier, lead in leads.items()
        if lead.backend == backend.name
        and lead.words in (message, f"{message} ({' + '.join(lead.passes)})")
    }
    if matches := _matches(failure.case, same):
        return Duplicate(failure, matches[0].id, matches[0])
    return Duplicate(failure, next(iter(same)), None) if same else None


def match_offline(failure: Failure, leads: Mapping[str, DedupKey]) -> Duplicate | None:
    """With no compiler to ask, go by the message or the graph alone."""
    if message_signature(create(failure.spec), failure.outcome):
        return _by_message(failure, leads)
    matches = _suspects(failure, leads)
    return (
        Duplicate(failure, matches[0].id, matches[0]) if matches and matches[0].is_exact else None
    )


def _checked(
    executor: Executor, failure: Failure, leads: Mapping[str, DedupKey]
) -> Iterator[Match]:
    """The suspects whose pass cures the failure, or whose nodes alone have it."""
    spec, case, outcome = failure.spec, failure.case, failure.outcome
    backend, values = create(spec), None
    timeout = short_timeout(executor) if outcome.verdict is Verdict.TIMEOUT else None
    # Each place in the graph is tried once, and each pass.
    distinct: dict[object, Match] = {}
    for match in _suspects(failure, leads):
        distinct.setdefault(leads[match.id].passes or tuple(n.outputs for n in match.nodes), match)
    for match in list(distinct.values())[:_CHECKS]:
        lead = leads[match.id]
        if lead.passes:
            cured = executor.examine(
                at_level(spec, backend.level, lead.passes), case, timeout=timeout
            )
            explains = cured.verdict is Verdict.PASS
        else:
            values = values or evaluate(case)
            nodes = [node for node in case.graph.nodes if node in match.nodes]
            alone = executor.examine(spec, part(case, nodes, values), timeout=timeout)
            is_echo = outcome.verdict is Verdict.ERROR and alone.aspect in ("shape", "dtype")
            explains = is_echo or same_failure(backend, outcome, alone)
            explains &= (alone.aspect == "dtype") == (lead.words == "wrong dtype")
        if explains:
            yield match


def _recognise(
    executor: Executor, failure: Failure, leads: Mapping[str, DedupKey]
) -> Duplicate | None:
    def suffices(repeat: Duplicate) -> bool:
        return (
            bool(repeat.match and repeat.match.is_exact) or not leads[repeat.id].wants_more_variants
        )

    def has_its_culprit(repeat: Duplicate) -> bool:
        if not (passes := leads[repeat.id].passes) or (repeat.match and repeat.match.is_exact):
            return True
        without = at_level(failure.spec, create(failure.spec).level, passes)
        return not same_failure(
            create(without), failure.outcome, executor.examine(without, failure.case)
        )

    try:
        if (repeat := _by_message(failure, leads)) and suffices(repeat) and has_its_culprit(repeat):
            return repeat
        match = next(_checked(executor, failure, leads), None)
    except Stopped:
        return match_offline(failure, leads)
    repeat = match and Duplicate(failure, match.id, match)
    return repeat if repeat and suffices(repeat) else None


def unexamined(failure: Failure) -> Diagnosed:
    spec, case, outcome = failure.spec, failure.case, failure.outcome
    return Diagnosed(failure, Diagnosis(spec, case, outcome, len(case.graph.nodes)))


def _seen_again(executor: Executor, failure: Failure) -> Failure:
    """A saved finding holds less of an outcome than triage needs."""
    with contextlib.suppress(Stopped):
        outcome = executor.examine(failure.spec, failure.case)
        if outcome.verdict.is_bug:
            return failure._replace(outcome=outcome)
    return failure


def run_triage(sandbox: Sandbox, triage: Triage) -> TriageResult:
    """It ends with the first diagnosis, which may explain the failures that are left."""
    executor, began = Executor(sandbox), time.thread_time()
    settled: list[Duplicate | Diagnosed] = []
    for failure in triage.failures:
        if failure.is_stored:
            failure = _seen_again(executor, failure)
        if repeat := _recognise(executor, failure, triage.leads):
            settled.append(repeat)
            continue
        spec, case, outcome = failure.spec, failure.case, failure.outcome
        how = (triage.reduce, triage.reduce_seconds, triage.leads.__contains__)
        try:
            settled.append(Diagnosed(failure, diagnose(executor, spec, case, outcome, *how)))
        except UsageError:
            raise
        except Exception:
            _log.warning("neuri failed to examine a failure:\n%s", traceback.format_exc())
            settled.append(unexamined(failure))
        break
    left = list(triage.failures[len(settled) :])
    return TriageResult(settled, left, executor.cpu_seconds + time.thread_time() - began)
