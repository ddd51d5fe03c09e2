"""Findings as lines of text."""

from collections.abc import Mapping

from neuri.cli.output.console import plural, say, shorten
from neuri.report.finding import Finding, ranked


def print_findings(findings: Mapping[str, Finding], hits: Mapping[str, int]) -> None:
    """Print the findings in rank order. The known ones come last, under a heading."""
    is_first_known = True
    for name, finding in ranked(findings):
        if finding.known and is_first_known:
            is_first_known = False
            say("Known:")
        notes = [plural(hits[name], "hit"), finding.culprit, "flaky" if finding.flaky else ""]
        notes.append("" if finding.finished else "unfinished")
        say(f"  {name}  ({', '.join(filter(None, notes))})")
        say(f"      {shorten(finding.link or finding.summary, 150)}")
