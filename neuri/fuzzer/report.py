"""Bringing a report folder's labels and page up to date, outside a campaign."""

from pathlib import Path

from neuri.errors import UsageError
from neuri.files import write_json
from neuri.fuzzer.finding import FINDING, Finding, read_finding
from neuri.fuzzer.findings import finding_folders
from neuri.fuzzer.known import KnownBugs
from neuri.fuzzer.lock import Busy, holding
from neuri.fuzzer.page import Page
from neuri.fuzzer.summary import SUMMARY, Summary


def is_report(root: Path) -> bool:
    return (root / SUMMARY).is_file() or (root / "findings").is_dir()


def refresh(root: Path, known: KnownBugs) -> tuple[dict[str, Finding], list[str]]:
    """Return the findings, and what is wrong with those that are left out."""
    if not is_report(root):
        raise UsageError(f"{root} is not a report folder; name one with fuzz.root")
    findings, relabelled, problems = {}, [], []
    for folder in finding_folders(root):
        try:
            findings[folder.name] = finding = read_finding(folder / FINDING)
        except UsageError as error:
            problems.append(str(error))
            continue
        relabelled += [folder] * known.label(finding)
    Page(root).write(Summary.load(root), findings)
    try:
        with holding(root):
            for folder in relabelled:
                write_json(folder / FINDING, findings[folder.name])
    except Busy:
        # The findings' files belong to the campaign that is running.
        pass
    return findings, problems
