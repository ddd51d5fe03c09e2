"""Recognising a failure as a duplicate of a finding, which is cheaper than diagnosing it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

from neuri.abstract.graph import Case, InvalidGraph, Node
from neuri.abstract.intervals import Undefined
from neuri.abstract.subgraph import part
from neuri.backends.registry import create
from neuri.backends.specs import at_level, with_shortcut
from neuri.execution.executor import Executor, Stopped
from neuri.oracles.verdict import Aspect, Verdict
from neuri.triage.context import short_timeout
from neuri.triage.failure import Failure
from neuri.triage.pattern import Pattern, has_nonfinite
from neuri.triage.signature import KnownBy, message_signature, same_failure, symptom_of

# So many matches of one pattern are looked at.
_MOST_MATCHES = 8
# So many matches in all are checked on the compiler.
_MOST_CHECKS = 4

# Any other wrong output may be the same bug under another symptom.
_APART = (KnownBy.WRONG_GRADIENT, KnownBy.WRONG_ALIASING)


class DedupKey(NamedTuple):
    """What a finding is recognised by."""

    backend: str
    verdict: Verdict
    known_by: KnownBy
    signature: str
    patterns: tuple[Pattern, ...]
    passes: tuple[str, ...]
    # Whether a duplicate that is unlike its patterns is still worth reducing, for a new pattern.
    wants_more_variants: bool
    needs_nonfinite: bool


# By finding ID.
DedupKeys: TypeAlias = Mapping[str, DedupKey]


class Match(NamedTuple):
    """Nodes of a failing graph that look like one of a finding's patterns."""

    id: str
    variant: int
    # The pattern with only the features that the nodes have, and whether those are all.
    shared: Pattern
    is_exact: bool
    nodes: Sequence[Node]


class Duplicate(NamedTuple):
    failure: Failure
    id: str
    match: Match | None


def _matches(case: Case, keys: DedupKeys) -> list[Match]:
    """Find the patterns in the case: the exact matches first, and of those the largest."""
    found = []
    for identifier, key in keys.items():
        for variant, pattern in enumerate(key.patterns):
            for nodes in islice(pattern.matches(case.graph), _MOST_MATCHES):
                shared = pattern.shared_with(nodes, case.graph)
                found.append(Match(identifier, variant, shared, shared == pattern, nodes))

    def weight(match: Match) -> int:
        return sum(1 + len(node.features) for node in match.shared.nodes)

    return sorted(found, key=lambda match: (not match.is_exact, -weight(match)))


def _suspects(failure: Failure, keys: DedupKeys) -> list[Match]:
    """Find the places in a failing graph that look like a finding with no message."""
    case, outcome, name = failure.case, failure.outcome, create(failure.spec).name

    def may_explain(key: DedupKey) -> bool:
        if key.backend != name or key.known_by is KnownBy.MESSAGE:
            return False
        if key.needs_nonfinite and not has_nonfinite(case):
            return False
        if outcome.verdict is Verdict.ERROR:
            return key.verdict is Verdict.MISMATCH
        symptoms = {symptom_of(outcome), key.known_by}
        same_kind = len(symptoms) == 1 or symptoms.isdisjoint(_APART)
        return key.verdict is outcome.verdict and same_kind

    if case.graph.producer(outcome.wrong_result):
        case = case.computing([outcome.wrong_result])
    return _matches(case, {i: key for i, key in keys.items() if may_explain(key)})


def _by_message(failure: Failure, keys: DedupKeys) -> Duplicate | None:
    backend, outcome = create(failure.spec), failure.outcome
    messages = {message_signature(backend, outcome, former) for former in (False, True)}
    if None in messages:
        return None
    same = {
        identifier: key
        for identifier, key in keys.items()
        if key.backend == backend.name
        and messages & {key.signature, key.signature.removesuffix(f" ({' + '.join(key.passes)})")}
    }
    if matches := _matches(failure.case, same):
        return Duplicate(failure, matches[0].id, matches[0])
    return Duplicate(failure, next(iter(same)), None) if same else None


def match_offline(failure: Failure, keys: DedupKeys) -> Duplicate | None:
    """Recognise a duplicate by its message or its graph alone, with no compiler to ask."""
    if message_signature(create(failure.spec), failure.outcome):
        return _by_message(failure, keys)
    found = _suspects(failure, keys)
    return Duplicate(failure, found[0].id, found[0]) if found and found[0].is_exact else None


def _checked(executor: Executor, failure: Failure, keys: DedupKeys) -> Iterator[Match]:
    """Yield the suspects whose pass cures the failure, or whose nodes alone have it."""
    spec, case, outcome = with_shortcut(failure.spec), failure.case, failure.outcome
    backend, values = create(spec), None
    timeout = short_timeout(executor) if outcome.verdict is Verdict.TIMEOUT else None
    # Each place in the graph is tried once, and each pass.
    distinct: dict[object, Match] = {}
    for match in _suspects(failure, keys):
        distinct.setdefault(keys[match.id].passes or tuple(n.outputs for n in match.nodes), match)
    for match in islice(distinct.values(), _MOST_CHECKS):
        key = keys[match.id]
        if key.passes:
            without = at_level(spec, backend.level, key.passes)
            explains = executor.run_and_judge(without, case, False, timeout).verdict is Verdict.PASS
        else:
            values = values or executor.evaluate(spec, case)
            nodes = [node for node in case.graph.nodes if node in match.nodes]
            try:
                alone = executor.run_and_judge(spec, part(case, nodes, values), timeout=timeout)
            except (InvalidGraph, Undefined):
                # A recorded call may need the strides that the others gave it.
                continue
            is_downstream = outcome.verdict is Verdict.ERROR and alone.has_wrong_type
            explains = is_downstream or same_failure(backend, outcome, alone)
            explains &= (alone.aspect is Aspect.DTYPE) == (key.known_by is KnownBy.WRONG_DTYPE)
        if explains:
            yield match


def recognise(executor: Executor, failure: Failure, keys: DedupKeys) -> Duplicate | None:
    """Return the finding that the failure is a duplicate of, unless it is worth a diagnosis."""

    def is_exact(found: Duplicate) -> bool:
        return bool(found.match and found.match.is_exact)

    def suffices(found: Duplicate) -> bool:
        return is_exact(found) or not keys[found.id].wants_more_variants

    def has_its_culprit(found: Duplicate) -> bool:
        if not (passes := keys[found.id].passes) or is_exact(found):
            return True
        without = at_level(failure.spec, create(failure.spec).level, passes)
        outcome = executor.run_and_judge(without, failure.case)
        return not same_failure(create(without), failure.outcome, outcome)

    try:
        if (found := _by_message(failure, keys)) and suffices(found) and has_its_culprit(found):
            return found
        match = next(_checked(executor, failure, keys), None)
    except Stopped:
        return match_offline(failure, keys)
    found = match and Duplicate(failure, match.id, match)
    return found if found and suffices(found) else None
