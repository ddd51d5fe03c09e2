"""A finding's forms: the causes and the patterns of nodes in which its bug has shown."""

from msgspec import UNSET

from neuri.oracles.verdict import Verdict
from neuri.report.finding import MOST_SHAPES, Finding, Variant
from neuri.triage.cause import Cause
from neuri.triage.finding_keys import FindingKey
from neuri.triage.signature import KnownBy

_MOST_VARIANTS, _MOST_CAUSES, _MOST_SIGNATURES = 12, 32, 128


def _cause_of(finding: Finding, variant: Variant) -> Cause:
    """Return what a variant causes. For an older finding, that is what its other keys say."""
    if finding.causes and variant.cause is not UNSET and variant.cause < len(finding.causes):
        return finding.causes[variant.cause]
    symptoms = {Verdict.ERROR: KnownBy.ERROR, Verdict.CRASH: KnownBy.CRASH}
    symptom = symptoms.get(finding.symptom) or finding.known_by or KnownBy.WRONG_RESULT
    message = finding.signature if finding.known_by is KnownBy.MESSAGE else ""
    return Cause(symptom, tuple(finding.passes), needs=tuple(finding.conditions), message=message)


def key_of(finding: Finding, fruitless: int) -> FindingKey:
    causes = [_cause_of(finding, variant) for variant in finding.variants]
    return FindingKey(
        backend=finding.backend,
        signature=finding.signature,
        causes=tuple(finding.causes or ()),
        variants=tuple(zip(finding.patterns, causes, strict=True)),
        grade=finding.own_grade or finding.graded,
        verdict=finding.symptom,
        nodes=len(finding.ops),
        outlives_test=bool(finding.later_model and finding.causes),
        fruitless=fruitless,
    )


def _add_variant(finding: Finding, variant: Variant) -> bool:
    for listed in finding.variants:
        if (listed.nodes, listed.cause) == (variant.nodes, variant.cause):
            listed.dtypes = sorted({*listed.dtypes, *variant.dtypes})
            return False
    if has_room := len(finding.variants) < _MOST_VARIANTS:
        finding.variants.append(variant)
    return has_room


def add_forms(finding: Finding, other: Finding) -> bool:
    """Give a finding the forms and types of another. Return whether a pattern is new to it."""
    finding.dtypes = sorted({*finding.dtypes, *other.dtypes})
    shapes = [*finding.shapes, *[shape for shape in other.shapes if shape not in finding.shapes]]
    finding.shapes = shapes[:MOST_SHAPES]
    if not finding.causes:
        # A finding of an earlier release has one symptom, and keeps to its own keys.
        alike = other.variants if other.known_by is finding.known_by else []
        return sum(_add_variant(finding, Variant(each.nodes, each.dtypes)) for each in alike) > 0
    causes = list(dict.fromkeys([*finding.causes, *(other.causes or ())]))[:_MOST_CAUSES]
    signatures = {*finding.signatures, *other.signatures} - {finding.signature, ""}
    finding.causes, finding.former_signatures = causes, sorted(signatures)[:_MOST_SIGNATURES]
    variants = [
        Variant(each.nodes, each.dtypes, causes.index(cause))
        for each in other.variants
        if (cause := _cause_of(other, each)) in causes
    ]
    return sum(_add_variant(finding, variant) for variant in variants) > 0
