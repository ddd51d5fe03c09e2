"""How far to steer the generator away from each finding that keeps coming back."""

from collections import defaultdict
from collections.abc import Collection

from neuri.oracles.verdict import Verdict
from neuri.report.finding_store import FindingStore
from neuri.triage.diagnosis import Condition
from neuri.triage.pattern import AvoidedPattern

# Each finding may take about this share of a campaign's tests.
_ALLOWANCE = 0.002
# The first hits are free, as far as they fit into so many seconds, and one in any case.
_FREE_SECONDS = 0.5
# Some tests always keep the pattern, since other bugs live in the same operators.
_LEAST_SHARE = 0.04


class BugAvoidance:
    """Counts the tests that each finding costs. A hang costs all that fit into its timeout."""

    def __init__(self, findings: FindingStore) -> None:
        self._findings = findings
        # The hits that each finding would have had if it had not been avoided.
        self._unavoided: dict[str, float] = defaultdict(float)
        self._unavoided.update({name: finding.hits for name, finding in findings.all.items()})
        self._shares: dict[str, float] = {}

    def count(self, identifier: str) -> None:
        self._unavoided[identifier] += 1 / self._shares.get(identifier, 1.0)

    def patterns(
        self, backends: Collection[str], tests: int, seconds_per_test: float, timeout: float
    ) -> tuple[AvoidedPattern, ...]:
        """Return the patterns of these back ends' findings that are over their allowance."""
        avoided = []
        seconds_per_test = max(seconds_per_test, 1e-4)
        for identifier, key in self._findings.keys.items():
            if key.backend not in backends:
                continue
            weight = timeout / seconds_per_test if key.verdict is Verdict.TIMEOUT else 1.0
            lost = self._unavoided[identifier] * weight - max(_FREE_SECONDS / seconds_per_test, 1.0)
            share = max(_ALLOWANCE * tests / lost, _LEAST_SHARE) if lost > 0 else 1.0
            self._shares[identifier] = min(share, 1.0)
            if share < 1:
                pairs = zip(key.variants, self._findings.all[identifier].variants, strict=True)
                avoided += [
                    AvoidedPattern(
                        pattern,
                        frozenset(variant.dtypes),
                        share,
                        Condition.NONFINITE in cause.needs,
                    )
                    for (pattern, cause), variant in pairs
                ]
        return tuple(avoided)
