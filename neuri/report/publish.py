"""Bringing a report folder's labels and page up to date, outside a campaign."""

from collections.abc import Iterable
from pathlib import Path

from neuri.errors import UsageError
from neuri.report.atomic_dir import finding_folders, tidy
from neuri.report.finding import FINDING, Finding, read_finding
from neuri.report.html import Page
from neuri.report.known_bugs import KnownBugs
from neuri.report.lock import Busy, holding
from neuri.report.summary import SUMMARY, Summary
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import safe_join


def is_report(root: Path) -> bool:
    return (root / SUMMARY).is_file() or (root / "findings").is_dir()


def refresh(root: Path, known: KnownBugs) -> tuple[dict[str, Finding], list[str]]:
    """Rewrite the page. Return the findings, and what is wrong with any that are left out."""
    if not is_report(root):
        raise UsageError(f"{root} is not a report folder; name one with `root=`")
    try:
        with holding(root):
            tidy(safe_join(root, "findings"))
            return _refreshed(root, known, may_relabel=True)
    except Busy:
        # The findings' files belong to the campaign that is running.
        return _refreshed(root, known, may_relabel=False)


def refresh_around(folders: Iterable[Path], known: KnownBugs) -> None:
    """Rewrite the page of each report that holds one of these findings."""
    for root in {folder.parents[1] for folder in folders if folder.parent.name == "findings"}:
        if is_report(root):
            refresh(root, known)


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
            write_json(folder / FINDING, finding.to_json())
    Page(root).write(summary, findings)
    return findings, problems
