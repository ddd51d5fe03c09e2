"""Findings as lines of text."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import groupby

from neuri.cli.output.console import plural, say, shorten
from neuri.report.finding import Finding, ranked
from neuri.triage.grade import HEADINGS, Grade


def tally(findings: Iterable[Finding]) -> str:
    """Count the bugs, and apart from them the findings of each other grade."""
    counts = Counter(finding.graded for finding in findings)
    others = ", ".join(f"{counts[grade]:,} {grade}" for grade in HEADINGS if counts[grade])
    return plural(counts[Grade.BUG], "bug") + (f" (not counted: {others})" if others else "")


def _heading(item: tuple[str, Finding]) -> str:
    _, finding = item
    if finding.graded is Grade.BUG:
        return "Known:" if finding.known else ""
    return f"{HEADINGS[finding.graded].title} (not counted):"


def print_findings(
    findings: Mapping[str, Finding], hits: Mapping[str, int], with_versions: bool = False
) -> None:
    """Print the new bugs in rank order, and then the others under headings."""
    builds = {(finding.backend, finding.version) for finding in findings.values()}
    with_versions |= len(builds) > len(dict(builds))
    for heading, group in groupby(ranked(findings), _heading):
        if heading:
            say(heading)
        for name, finding in group:
            is_flaky = finding.flaky and finding.reproduced.failures
            notes = [plural(hits[name], "hit"), finding.culprit, "flaky" if is_flaky else ""]
            notes.append("" if finding.finished else "unfinished")
            notes.append(f"against {finding.backend} {finding.version}" if with_versions else "")
            notes.append(f"passes on {finding.baseline}" if finding.regression else "")
            say(f"  {name}  ({', '.join(filter(None, notes))})")
            for line in filter(None, (finding.title or finding.summary, finding.link)):
                say(f"      {shorten(line, 200)}")
