"""Recognising a failure as a duplicate of a finding, which is cheaper than diagnosing it."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from neuri.abstract.graph import Case, InvalidGraph, Node
from neuri.abstract.intervals import Undefined
from neuri.abstract.subgraph import part
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import at_level, with_shortcut
from neuri.execution.executor import Executor, Stopped
from neuri.oracles.base import Values
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.reduction.needs import FURTHER_RESULT
from neuri.triage.cause import Cause
from neuri.triage.context import short_timeout
from neuri.triage.diagnosis import Condition
from neuri.triage.failure import Failure
from neuri.triage.finding_keys import FindingKey, FindingKeys
from neuri.triage.grade import Grade
from neuri.triage.needs_step import editor
from neuri.triage.pattern import Pattern, has_nonfinite
from neuri.triage.signature import KnownBy, message_of, message_signature, same_failure, symptom_of

# So many matches of one pattern are looked at.
_MOST_MATCHES = 8
# So many matches in all are checked on the compiler.
_MOST_CHECKS = 4
# After so many diagnoses that gave a finding no new variant, a failure is taken for its repeat if
# it is merely like its patterns; and after so many, even if it has nothing but the message.
_TRUSTED_AFTER, _MESSAGE_TRUSTED_AFTER = 2, 6
# Diagnosing a graph of more nodes takes so long that its message and its culprit must do.
_COSTLY_NODES = 24

# Any other wrong output may be the same bug under another symptom.
_APART = (KnownBy.WRONG_GRADIENT, KnownBy.WRONG_ALIASING)


class Match(NamedTuple):
    """Nodes of a failing graph that look like one of a finding's patterns."""

    id: str
    variant: int
    cause: Cause
    # The pattern with only the features that the nodes have, and whether those are all.
    shared: Pattern
    is_exact: bool
    nodes: Sequence[Node]


class Duplicate(NamedTuple):
    failure: Failure
    id: str
    match: Match | None


def _matches(case: Case, keys: FindingKeys) -> list[Match]:
    """Find the patterns in the case: the exact matches first, and of those the largest."""
    found = []
    for identifier, key in keys.items():
        for variant, (pattern, cause) in enumerate(key.variants):
            for nodes in islice(pattern.matches(case.graph), _MOST_MATCHES):
                shared = pattern.shared_with(nodes, case.graph)
                found.append(Match(identifier, variant, cause, shared, shared == pattern, nodes))

    def weight(match: Match) -> int:
        return sum(1 + len(node.features) for node in match.shared.nodes)

    return sorted(found, key=lambda match: (not match.is_exact, -weight(match)))


def _of_its_backend(failure: Failure, keys: FindingKeys) -> FindingKeys:
    name = create(failure.spec).name
    return {i: k for i, k in keys.items() if k.backend == name and k.grade is not Grade.UNCONFIRMED}


def _suspects(failure: Failure, keys: FindingKeys) -> list[Match]:
    """Find the places in a failing graph that look like a failure with no message."""
    case, outcome = failure.case, failure.outcome

    def may_explain(cause: Cause) -> bool:
        if cause.message or (Condition.NONFINITE in cause.needs and not has_nonfinite(case)):
            return False
        if outcome.verdict is Verdict.ERROR:
            return cause.verdict is Verdict.MISMATCH
        symptoms = {symptom_of(outcome), cause.symptom}
        same_kind = len(symptoms) == 1 or symptoms.isdisjoint(_APART)
        return cause.verdict is outcome.verdict and same_kind

    if case.graph.producer(outcome.wrong_result):
        case = case.computing([outcome.wrong_result])
    likely = {
        identifier: key
        for identifier, key in keys.items()
        if not key.outlives_test and any(may_explain(cause) for _, cause in key.variants)
    }
    return [match for match in _matches(case, likely) if may_explain(match.cause)]


def _with_its_message(failure: Failure, keys: FindingKeys) -> dict[str, Cause]:
    """Find the findings that have had the failure's message, each with the cause that had it."""
    backend, found = create(failure.spec), {}
    if not (message := message_of(backend, failure.outcome)):
        return {}
    signatures = {message_signature(backend, failure.outcome, former) for former in (False, True)}
    for identifier, key in keys.items():
        for cause in key.causes or [cause for _, cause in key.variants] or [Cause(KnownBy.ERROR)]:
            former = key.signature.removesuffix(f" ({' + '.join(cause.passes)})")
            if (cause.message, cause.origin) == message if key.causes else former in signatures:
                found[identifier] = cause
    return found


def match_offline(failure: Failure, keys: FindingKeys) -> Duplicate | None:
    """Recognise a duplicate by its message or its graph alone, with no compiler to ask."""
    keys = _of_its_backend(failure, keys)
    if message_of(create(failure.spec), failure.outcome):
        same = _with_its_message(failure, keys)
        found = _matches(failure.case, {identifier: keys[identifier] for identifier in same})
        if same and not found:
            return Duplicate(failure, next(iter(same)), None)
    else:
        found = [match for match in _suspects(failure, keys) if match.is_exact]
    return Duplicate(failure, found[0].id, found[0]) if found else None


class _Recogniser:
    """Asks the compiler whether a failure is cured by what cures a finding."""

    def __init__(self, executor: Executor, failure: Failure, keys: FindingKeys) -> None:
        self._executor, self._failure, self._keys = executor, failure, keys
        self._spec = with_shortcut(failure.spec)
        self._backend = create(self._spec)
        self._fresh = any(key.outlives_test for key in keys.values())
        hangs = failure.outcome.verdict is Verdict.TIMEOUT
        self._timeout = short_timeout(executor) if hangs else None

    def _run(self, spec: BackendSpec, case: Case) -> Outcome:
        return self._executor.run_and_judge(spec, case, self._fresh, self._timeout)

    def _is_same(self, outcome: Outcome) -> bool:
        return same_failure(self._backend, self._failure.outcome, outcome)

    def _without(self, passes: Sequence[str]) -> Outcome:
        return self._run(at_level(self._spec, self._backend.level, passes), self._failure.case)

    def _after_an_earlier_model(self) -> Duplicate | None:
        """Find a finding whose nodes the process had run, if the failure is not there without."""
        failure = self._failure
        same = _with_its_message(failure, self._keys)
        keys = {
            identifier: key
            for identifier, key in self._keys.items()
            if key.outlives_test and key.verdict is failure.outcome.verdict
            if identifier in same or not key.causes[0].message
        }
        earlier = reversed(failure.earlier_cases()) if keys else ()
        blamed = (match.id for case in earlier for match in _matches(case, keys))
        anywhere = (i for i, key in keys.items() if i in same or not key.variants)
        identifier = next(blamed, None) or next(anywhere, None)
        if identifier and not self._is_same(self._run(self._spec, failure.case)):
            return Duplicate(failure, identifier, None)
        return None

    def _by_message(self) -> Duplicate | None:
        failure, same = self._failure, _with_its_message(self._failure, self._keys)
        keys = {i: self._keys[i] for i in same if not self._keys[i].outlives_test}
        matches = {match.id: match for match in reversed(_matches(failure.case, keys))}
        uncured: list[Duplicate] = []
        for identifier in [*reversed(matches), *(each for each in keys if each not in matches)]:
            key, cause, match = keys[identifier], same[identifier], matches.get(identifier)
            found = Duplicate(failure, identifier, match)
            is_general = cause.is_message_enough or not key.causes
            enough = _TRUSTED_AFTER if match or is_general else _MESSAGE_TRUSTED_AFTER
            enough = 0 if len(failure.case.graph.nodes) > _COSTLY_NODES and cause.passes else enough
            if (match and match.is_exact) or key.fruitless >= enough or not key.variants:
                if not cause.passes or not self._is_same(self._without(cause.passes)):
                    return found
                uncured.append(found)
        # Each of several passes may raise it alone.
        passes = [name for found in uncured for name in same[found.id].passes]
        return uncured[0] if uncured[1:] and not self._is_same(self._without(passes)) else None

    def _fails_without(self, match: Match, values: Values) -> bool:
        """Whether the failure stays when the matching nodes give way to their right results."""
        case = self._failure.case
        if not (others := [node for node in case.graph.nodes if node not in match.nodes]):
            return False
        return self._is_same(self._run(self._spec, part(case, others, values)))

    def _alone(self, match: Match) -> tuple[Case, Outcome] | None:
        """Return the matching nodes as a case, if that has the failure."""
        case, outcome = self._failure.case, self._failure.outcome
        nodes = [node for node in case.graph.nodes if node in match.nodes]
        # A recorded call may need the strides that the others gave it.
        with contextlib.suppress(InvalidGraph, Undefined):
            values = self._executor.evaluate(self._spec, case)
            case = part(case, nodes, values)
            alone = self._run(self._spec, case)
            if (alone.aspect is Aspect.DTYPE) != (match.cause.symptom is KnownBy.WRONG_DTYPE):
                return None
            may_echo = outcome.verdict is Verdict.ERROR and alone.has_wrong_type
            if self._is_same(alone) or (may_echo and not self._fails_without(match, values)):
                return case, alone
        return None

    def _has_the_cure(self, match: Match, case: Case, outcome: Outcome) -> bool | None:
        """Whether the nodes pass without one of the finding's needs. None if it has no such."""
        needs = set(match.cause.needs) - {*Condition, FURTHER_RESULT.name}
        if not needs or case.graph.is_program:
            return None
        edits = editor(self._executor, self._spec, case, outcome)
        proposed = list(edits.without_needs(lambda need: need.name in needs))
        if needs - {need.name for need, _ in proposed} and not match.is_exact:
            return False
        cases = [without for _, without in proposed if without]
        # Taking a need away is not possible in every model.
        return (
            any(self._run(self._spec, c).verdict is Verdict.PASS for c in cases) if cases else None
        )

    def _explains(self, match: Match, key: FindingKey) -> bool:
        passes, is_trusted = match.cause.passes, key.fruitless >= _TRUSTED_AFTER
        if passes and self._without(passes).verdict is not Verdict.PASS:
            return False
        if passes and (self._failure.case.graph.is_program or not key.causes):
            return match.is_exact or is_trusted
        if not (alone := self._alone(match)):
            # A pass may need more of the graph around the nodes.
            return bool(passes) and key.fruitless >= _MESSAGE_TRUSTED_AFTER
        if (is_cured := self._has_the_cure(match, *alone)) is not None:
            return is_cured and (match.is_exact or is_trusted)
        return match.is_exact or is_trusted

    def _by_nodes(self) -> Iterator[Duplicate]:
        # Each place in the graph is tried once for each cause.
        distinct: dict[object, Match] = {}
        for match in _suspects(self._failure, self._keys):
            place = frozenset(node.outputs for node in match.nodes)
            distinct.setdefault((match.id, match.cause.needs, place), match)
        for match in islice(distinct.values(), _MOST_CHECKS):
            if self._explains(match, self._keys[match.id]):
                yield Duplicate(self._failure, match.id, match)

    def duplicate(self) -> Duplicate | None:
        return self._after_an_earlier_model() or self._by_message() or next(self._by_nodes(), None)


def recognise(executor: Executor, failure: Failure, keys: FindingKeys) -> Duplicate | None:
    """Return the finding that the failure is a duplicate of, unless it is worth a diagnosis."""
    try:
        return _Recogniser(executor, failure, _of_its_backend(failure, keys)).duplicate()
    except Stopped:
        return match_offline(failure, keys)
