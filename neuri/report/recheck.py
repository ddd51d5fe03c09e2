"""Replaying findings on today's compiler, and `recheck.json`, which says how that went."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neuri.abstract.graph import InvalidGraph
from neuri.abstract.intervals import Undefined
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.health import check_health
from neuri.execution.job import Job
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from neuri.report.finding import Finding, stored_case
from neuri.triage.signature import summary_of
from neuri.util.safe_read import read_json, safe_join

FORMAT = 1
RECHECK = "recheck.json"
LIVE, FIXED, UNSUPPORTED, UNSURE, UNCHECKED = "live", "fixed", "unsupported", "unsure", "unchecked"
_FLAKY_TRIES = 20


class Rechecked(NamedTuple):
    id: str
    backend: str
    status: str
    known: bool = False
    version: str = ""
    # How it fails now, or why it could not be checked.
    detail: str = ""


def recheck(executor: Executor, spec: BackendSpec, folder: Path, finding: Finding) -> Rechecked:
    """Raises UsageError if the folder is damaged or the compiler is broken."""
    backend, case = create(spec), stored_case(folder)
    try:
        evaluate(case), Job.of(case, backend)
    except (InvalidGraph, Undefined, ValueError) as error:
        raise UsageError(f"{folder} does not hold a valid case: {error}") from error
    check_health(executor.sandbox, spec)
    for _ in range(_FLAKY_TRIES if finding["flaky"] else 1):
        # An earlier finding may have corrupted the worker's memory.
        if (outcome := executor.examine(spec, case, fresh=True)).verdict is not Verdict.PASS:
            break
    result = Rechecked(
        folder.name, backend.name, LIVE, finding["known"], executor.sandbox.version(spec)
    )
    if outcome.verdict is Verdict.INVALID:
        raise UsageError(f"{folder} failed outside the compiler: {outcome.message}")
    if outcome.verdict is Verdict.UNSUPPORTED:
        return result._replace(status=UNSUPPORTED, detail=backend.gist(outcome.message))
    if outcome.verdict is not Verdict.PASS:
        changed = f"now a {outcome.verdict}: " * (outcome.verdict != finding["symptom"])
        return result._replace(detail=changed + summary_of(backend, outcome))
    if finding["flaky"]:
        return result._replace(status=UNSURE, detail=f"flaky, and passed {_FLAKY_TRIES} times")
    return result._replace(status=FIXED)


def to_json(results: Sequence[Rechecked]) -> dict[str, Any]:
    return {"format": FORMAT, "findings": [result._asdict() for result in results]}


def stored_statuses(root: Path) -> Mapping[str, Rechecked]:
    """What the last recheck said. A damaged file is as good as none."""
    try:
        entries = read_json(safe_join(root, RECHECK), FORMAT)["findings"]
        results = [Rechecked(**entry) for entry in entries]
        return {result.id: result for result in results if result.status != UNCHECKED}
    except (UsageError, KeyError, TypeError):
        return {}
