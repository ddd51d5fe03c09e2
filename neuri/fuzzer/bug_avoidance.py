"""How far to steer the generator away from each finding that keeps coming back."""

from collections import defaultdict
from collections.abc import Mapping

from neuri.oracles.verdict import Verdict
from neuri.report.finding import Finding
from neuri.triage.dedup import DedupKey
from neuri.triage.pattern import AvoidedPattern

# Each finding may take about this share of a campaign's tests.
_ALLOWANCE = 0.002
# The first hits are free, as far as they fit into so many seconds, and one in any case.
_FREE_SECONDS = 0.5
# Some tests always keep the pattern, since other bugs live in the same operators.
_LEAST_SHARE = 0.04


class BugAvoidance:
    """It counts in tests. A hang counts for as many as would have fitted into its timeout."""

    def __init__(self, findings: Mapping[str, Finding], timeout: float) -> None:
        self._timeout = timeout
        # The hits that each finding would have had with no steering.
        self._unsteered: dict[str, float] = defaultdict(float)
        self._unsteered.update({name: finding["hits"] for name, finding in findings.items()})
        self._shares: dict[str, float] = {}

    def count(self, identifier: str) -> None:
        self._unsteered[identifier] += 1 / self._shares.get(identifier, 1.0)

    def avoided_patterns(
        self,
        findings: Mapping[str, Finding],
        leads: Mapping[str, DedupKey],
        tests: int,
        seconds_per_test: float,
    ) -> tuple[AvoidedPattern, ...]:
        avoided_patterns = []
        seconds_per_test = max(seconds_per_test, 1e-4)
        for identifier, lead in leads.items():
            weight = self._timeout / seconds_per_test if lead.verdict is Verdict.TIMEOUT else 1.0
            lost = self._unsteered[identifier] * weight - max(_FREE_SECONDS / seconds_per_test, 1.0)
            share = max(_ALLOWANCE * tests / lost, _LEAST_SHARE) if lost > 0 else 1.0
            self._shares[identifier] = min(share, 1.0)
            if share < 1:
                pairs = zip(lead.patterns, findings[identifier]["variants"], strict=True)
                avoided_patterns += [
                    AvoidedPattern(p, frozenset(variant["dtypes"]), share, lead.needs_nonfinite)
                    for p, variant in pairs
                ]
        return tuple(avoided_patterns)
