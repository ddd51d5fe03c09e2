"""What a worker knows of the report's findings, and which of them a diagnosis belongs to."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from neuri.oracles.verdict import Verdict
from neuri.triage.cause import Cause, same_bug
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.grade import Grade
from neuri.triage.pattern import Pattern


class FindingKey(NamedTuple):
    backend: str
    signature: str
    # Empty for a finding of an earlier release, which has its signature alone.
    causes: tuple[Cause, ...]
    # The patterns that its repeats are recognised by, each with what it was seen to cause.
    variants: tuple[tuple[Pattern, Cause], ...] = ()
    grade: Grade = Grade.BUG
    # The verdict and the number of nodes of its saved model.
    verdict: Verdict = Verdict.MISMATCH
    nodes: int = 0
    # Whether it shows in a later model than the one at fault.
    outlives_test: bool = False
    # How many diagnoses of its repeats have given no new variant.
    fruitless: int = 0


# By finding ID.
FindingKeys: TypeAlias = Mapping[str, FindingKey]


def finding_of(found: Diagnosis, keys: FindingKeys) -> str | None:
    """Return the ID of the finding that is the same bug, if there is one."""
    if found.id in keys:
        is_better = (
            keys[found.id].grade is Grade.UNCONFIRMED and found.grade is not Grade.UNCONFIRMED
        )
        return None if is_better else found.id
    return next(findings_like(found, keys), None)


def findings_like(found: Diagnosis, keys: FindingKeys) -> Iterator[str]:
    """Yield the ID of each finding that has the same cause, or an earlier release's signature."""
    causes, signatures = found.causes, {found.identity.signature, *found.former_signatures}
    name, is_limit = found.backend.name, found.grade is Grade.MISSING_FEATURE
    for identifier, key in keys.items():
        if key.backend != name or key.grade is Grade.UNCONFIRMED:
            continue
        is_alike = is_limit == (key.grade is Grade.MISSING_FEATURE)
        has_cause = any(same_bug(one, other) for one in causes for other in key.causes)
        if (is_alike and has_cause) if key.causes else key.signature in signatures:
            yield identifier


def is_better_example(found: Diagnosis, key: FindingKey) -> bool:
    """Whether the diagnosis shows its finding's symptom with fewer nodes."""
    is_alike = key.verdict is found.outcome.verdict and not (found.later or key.outlives_test)
    return bool(key.causes) and is_alike and len(found.case.graph.nodes) < key.nodes
