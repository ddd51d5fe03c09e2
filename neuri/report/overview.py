"""One row for each back end of a report: its tests, its time and its bugs."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from neuri.oracles.verdict import Verdict
from neuri.report.finding import Finding
from neuri.report.summary import BackendCounts, Summary


class BackendRow(NamedTuple):
    name: str
    version: str
    tests: int
    unsupported_share: float
    cpu_seconds: float
    # Those that are graded `bug` and are not known, by symptom.
    bugs: Counter[str]


def overview(summary: Summary, findings: Iterable[Finding]) -> list[BackendRow]:
    """List the back ends, those with the most bugs first. An eager mode has findings alone."""
    versions = {name: counts.version for name, counts in summary.backends.items()}
    bugs = {name: Counter[str]() for name in versions}
    for finding in findings:
        versions.setdefault(finding.backend, finding.version)
        bugs.setdefault(finding.backend, Counter())[finding.symptom] += finding.is_new_bug
    rows = []
    for name, version in versions.items():
        counts = summary.backends.get(name, BackendCounts())
        share = counts.verdicts[Verdict.UNSUPPORTED] / max(counts.tests, 1)
        seconds = sum(counts.cpu_seconds.values())
        rows.append(BackendRow(name, version, counts.tests, share, seconds, +bugs[name]))
    return sorted(rows, key=lambda row: -row.bugs.total())
