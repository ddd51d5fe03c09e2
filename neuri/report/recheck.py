"""Replaying findings on today's compiler, and `recheck.json`, which says how that went."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

from msgspec import UNSET, Struct, UnsetType
from packaging.version import InvalidVersion, Version

from neuri.abstract.graph import InvalidGraph
from neuri.abstract.intervals import Undefined
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.judge import check_valid
from neuri.execution.smoke_test import smoke_test
from neuri.oracles.verdict import Verdict
from neuri.report.finding import Finding
from neuri.report.finding_dir import stored_sequence
from neuri.triage.grade import Grade
from neuri.triage.signature import headline
from neuri.util.safe_read import read_json, safe_join, typed

FORMAT = 1
RECHECK = "recheck.json"
_FLAKY_TRIES = 20


class Status(StrEnum):
    LIVE = "live"
    FIXED = "fixed"
    # It passes on a build that is older than the one that it was found in.
    NOT_YET = "not yet"
    UNSUPPORTED = "unsupported"
    UNSURE = "unsure"
    UNCHECKED = "unchecked"


class Rechecked(Struct, frozen=True):
    id: str
    backend: str
    status: Status
    known: bool = False
    version: str = ""
    # How it fails now, or why it could not be checked.
    detail: str = ""
    # Left out for a bug.
    grade: Grade | UnsetType = UNSET

    @property
    def fails_a_job(self) -> bool:
        return self.status is Status.LIVE and not self.known and self.grade is UNSET


class RecheckFile(Struct, kw_only=True):
    format: int = FORMAT
    findings: list[Rechecked]


def _is_older(version: str, other: str) -> bool:
    try:
        return Version(version) < Version(other)
    except InvalidVersion:
        return False


def recheck(executor: Executor, spec: BackendSpec, folder: Path, finding: Finding) -> Rechecked:
    """Replay a finding. Raises UsageError if its folder is damaged or the compiler is broken."""
    backend, cases = create(spec), stored_sequence(folder)
    try:
        for case in cases:
            executor.evaluate(spec, case)
            check_valid(backend, Job.of(case, backend))
    except (InvalidGraph, Undefined, ValueError) as error:
        raise UsageError(f"{folder} does not hold a valid case: {error}") from error
    smoke_test(executor, spec)
    version = executor.version(spec)
    for _ in range(_FLAKY_TRIES if finding.flaky else 1):
        if (outcome := executor.run_in_turn(spec, cases)).verdict is not Verdict.PASS:
            break
    if outcome.verdict is Verdict.INVALID:
        raise UsageError(f"{folder} failed outside the compiler: {outcome.message}")
    if outcome.verdict is Verdict.UNSUPPORTED:
        status, detail = Status.UNSUPPORTED, backend.gist(outcome.message)
    elif outcome.verdict is not Verdict.PASS:
        changed = "" if outcome.verdict is finding.symptom else f"now a {outcome.verdict}: "
        status, detail = Status.LIVE, changed + headline(backend, outcome)
    elif finding.flaky:
        status, detail = Status.UNSURE, f"flaky, and passed {_FLAKY_TRIES} times"
    elif _is_older(version, finding.version):
        status = Status.NOT_YET
        detail = f"a regression: it passes on {version}, and fails on the newer {finding.version}"
    else:
        status, detail = Status.FIXED, ""
    grade = UNSET if finding.graded is Grade.BUG else finding.graded
    return Rechecked(folder.name, backend.name, status, finding.known, version, detail, grade)


def stored_statuses(root: Path) -> Mapping[str, Rechecked]:
    """Return what the last recheck said, by ID. A damaged file counts as none."""
    try:
        path = safe_join(root, RECHECK)
        results = typed(read_json(path, FORMAT), RecheckFile, path).findings
    except UsageError:
        return {}
    return {result.id: result for result in results if result.status is not Status.UNCHECKED}
