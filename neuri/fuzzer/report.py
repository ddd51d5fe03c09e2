"""Bringing a report folder's labels and page up to date, outside a campaign."""

from pathlib import Path

from neuri.errors import UsageError
from neuri.files import write_json
from neuri.fuzzer.finding import FINDING, Finding, read_finding
from neuri.fuzzer.folders import finding_folders, tidy
from neuri.fuzzer.known import KnownBugs
from neuri.fuzzer.lock import Busy, holding
from neuri.fuzzer.page import Page
from neuri.fuzzer.summary import SUMMARY, Summary
from neuri.reading import own


def is_report(root: Path) -> bool:
    return (root / SUMMARY).is_file() or (root / "findings").is_dir()


def refresh(root: Path, known: KnownBugs) -> tuple[dict[str, Finding], list[str]]:
    """Return the findings, and what is wrong with those that are left out."""
    if not is_report(root):
        raise UsageError(f"{root} is not a report folder; name one with fuzz.root")
    try:
        with holding(root):
            tidy(own(root, "findings"))
            return _refreshed(root, known, may_relabel=True)
    except Busy:
        # The findings' files belong to the campaign that is running.
        return _refreshed(root, known, may_relabel=False)


def _refreshed(
    root: Path, known: KnownBugs, may_relabel: bool
) -> tuple[dict[str, Finding], list[str]]:
    summary, findings, problems = Summary.load(root), {}, []
    for folder in finding_folders(root):
        try:
            findings[folder.name] = finding = read_finding(folder / FINDING)
        except UsageError as error:
            problems.append(str(error))
            continue
        if known.label(finding) and may_relabel:
            write_json(folder / FINDING, finding)
    Page(root).write(summary, findings)
    return findings, problems
