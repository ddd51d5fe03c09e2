"""The findings in a report folder, and merging each failure into them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from neuri.backends.base import BackendSpec
from neuri.errors import UsageError
from neuri.oracles.verdict import Verdict
from neuri.report import atomic_dir
from neuri.report.finding import FINDING, Finding, describe, read_finding, write_finding
from neuri.report.known_bugs import KnownBugs
from neuri.triage.dedup import DedupKey, Diagnosed, Duplicate, match_offline
from neuri.triage.diagnosis import NONFINITE, Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.pattern import Pattern
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import safe_join

_MORE_EXAMPLES = 2
_MOST_SHAPES, _MOST_VARIANTS = 12, 8
# After so many reductions that taught nothing, a finding's repeats are no longer reduced.
_MOST_FRUITLESS = 2


def _patterns(finding: Finding) -> tuple[Pattern, ...]:
    return tuple(Pattern.from_json(variant["pattern"]) for variant in finding["variants"])


class FindingStore:
    """`version` gives a back end's. `picture` is the format to draw in."""

    def __init__(
        self,
        root: Path,
        version: Callable[[BackendSpec], str],
        known: KnownBugs,
        picture: str | None = None,
    ) -> None:
        self.folder = safe_join(root, "findings")
        self._version = version
        self._known = known
        self._picture = picture
        atomic_dir.tidy(self.folder)
        stored = atomic_dir.folders_in(root, "findings")
        self.all = {folder.name: read_finding(folder / FINDING) for folder in stored}
        self._changed = {name for name, finding in self.all.items() if known.label(finding)}
        self._earlier = set(self.all)
        # Hits in this run, by ID.
        self.hit: Counter[str] = Counter()
        self.leads: dict[str, DedupKey] = {}
        self._fruitless: Counter[str] = Counter()
        # For each unfinished finding, how many of its cases are being examined again.
        self._resumed: Counter[str] = Counter()
        self.drawn_as_source = False
        for identifier in self.all:
            self._update_lead(identifier)

    def is_new(self, identifier: str) -> bool:
        return identifier not in self._earlier

    def _update_lead(self, identifier: str) -> None:
        finding = self.all[identifier]
        if finding["finished"] and isinstance(finding.get("known_by"), str):
            wants_more_variants = self._fruitless[identifier] < _MOST_FRUITLESS
            self.leads[identifier] = DedupKey(
                finding["backend"],
                Verdict(finding["symptom"]),
                finding["known_by"] == "message",
                finding["signature" if finding["known_by"] == "message" else "known_by"],
                _patterns(finding),
                tuple(finding["passes"]),
                wants_more_variants and 0 < len(finding["variants"]) < _MOST_VARIANTS,
                NONFINITE in finding["conditions"],
            )

    def unfinished(self) -> Iterator[tuple[str, Path, int]]:
        """Each case that an earlier run left to examine: its finding, its folder and its hits."""
        for identifier, finding in self.all.items():
            if not finding["finished"]:
                folder = self.folder / identifier
                others = atomic_dir.folders_in(folder, "examples")
                yield identifier, folder, max(finding["hits"] - len(others), 1)
                yield from ((identifier, other, 1) for other in others)

    def resume(self, failures: list[Failure]) -> None:
        self._resumed.update(failure.resumes for failure in failures)

    def add(self, settled: Duplicate | Diagnosed, seconds: float = 0.0) -> str:
        """`seconds` is the campaign's clock."""
        failure = settled.failure
        if failure.resumes and isinstance(settled, Diagnosed) and not settled.diagnosis.finished:
            # It stays as it is saved, for the next run.
            return failure.resumes
        if isinstance(settled, Diagnosed) and not settled.diagnosis.identified:
            settled = match_offline(failure, self.leads) or settled
        identifier = settled.id if isinstance(settled, Duplicate) else settled.diagnosis.id
        if identifier in self.all and not (self.folder / identifier).is_dir():
            # The user has deleted it, so the next failure of its kind is a finding afresh.
            self._forget(identifier)
        if isinstance(settled, Diagnosed):
            self._add_diagnosis(failure, settled.diagnosis, seconds)
        elif identifier in self.all:
            self._add_repeat(settled)
        if identifier in self.all:
            self.all[identifier]["hits"] += failure.hits * (failure.resumes != identifier)
            self.hit[identifier] += failure.hits
            self._known.label(self.all[identifier], self._version(failure.spec))
            self._changed.add(identifier)
        if failure.resumes and failure.resumes != identifier:
            self._release(failure)
        return identifier

    def _forget(self, identifier: str) -> None:
        for table in (self.all, self.leads, self.hit):
            table.pop(identifier, None)
        self._changed.discard(identifier)

    def _release(self, failure: Failure) -> None:
        """An unfinished finding goes once each of its cases is saved elsewhere."""
        identifier = failure.resumes
        if identifier not in self.all:
            return
        self.all[identifier]["hits"] -= failure.hits
        self._changed.add(identifier)
        self._resumed[identifier] -= 1
        if not self._resumed[identifier] and not self.all[identifier]["finished"]:
            self.flush()
            atomic_dir.remove(self.folder / identifier)
            self._forget(identifier)

    def _note(self, finding: Finding, variant: int | None, dtype: str, shape: list[int]) -> None:
        for listing in (finding, *([] if variant is None else [finding["variants"][variant]])):
            listing["dtypes"] = sorted({*listing["dtypes"], dtype})
        if shape not in finding["shapes"] and len(finding["shapes"]) < _MOST_SHAPES:
            finding["shapes"].append(shape)

    def _add_repeat(self, repeat: Duplicate) -> None:
        (failure, identifier, match), finding = repeat, self.all[repeat.id]
        if match:
            self._note(
                finding, match.variant, *match.shared.subject(match.nodes, failure.case.graph)
            )
            if not match.is_exact:
                # The marks that this one lacks are not needed after all.
                finding["variants"][match.variant]["pattern"] = match.shared.to_json()
                self._update_lead(identifier)
        if finding["hits"] <= _MORE_EXAMPLES:
            nodes = len(failure.case.graph.nodes)
            self._save_example(identifier, Diagnosis(*failure[1:4], nodes), failure)

    def _add_variant(self, identifier: str, diagnosis: Diagnosis) -> bool:
        finding, pattern = self.all[identifier], diagnosis.pattern
        patterns = _patterns(finding)
        is_new = pattern is not None and pattern not in patterns and len(patterns) < _MOST_VARIANTS
        if pattern and is_new:
            finding["variants"].append({"pattern": pattern.to_json(), "dtypes": []})
        self._fruitless[identifier] += not is_new
        patterns = _patterns(finding)
        for subject in diagnosis.failing_types:
            self._note(finding, patterns.index(pattern) if pattern in patterns else None, *subject)
        return is_new

    def _add_diagnosis(self, failure: Failure, diagnosis: Diagnosis, seconds: float) -> None:
        identifier = diagnosis.id
        earlier = self.all.get(identifier)
        if earlier is None or (diagnosis.finished and diagnosis.script and not earlier["finished"]):
            kept: dict[str, Any] = {"hits": 0, "found_after": round(seconds, 1)}
            kept |= {key: earlier[key] for key in kept if key in earlier} if earlier else {}
            self.all[identifier] = self._save(self.folder / identifier, diagnosis, failure, kept)
        elif failure.resumes != identifier:
            is_new = diagnosis.finished and self._add_variant(identifier, diagnosis)
            if is_new or earlier["hits"] <= _MORE_EXAMPLES:
                self._save_example(identifier, diagnosis, failure)
        self._update_lead(identifier)

    def _save_example(self, identifier: str, diagnosis: Diagnosis, failure: Failure) -> None:
        """The hit counts even if this fails."""
        name, more = f"examples/{self.all[identifier]['hits'] + 1}", {"id": identifier, "hits": 1}
        with contextlib.suppress(OSError, UsageError):
            if not (folder := safe_join(self.folder / identifier, name)).exists():
                self._save(folder, diagnosis, failure, more, is_example=True)

    def _save(
        self,
        folder: Path,
        diagnosis: Diagnosis,
        failure: Failure,
        more: dict[str, Any],
        is_example: bool = False,
    ) -> Finding:
        finding = describe(diagnosis, self._version(diagnosis.spec), failure.seed) | more
        if is_example:
            finding["signature"] = self.all[finding["id"]]["signature"]
        self._known.label(finding)
        # On disk it is never without its hit.
        stored = finding | {"hits": max(finding["hits"], 1)}
        with atomic_dir.drafting(folder) as draft:
            written = write_finding(draft, diagnosis, stored, self._picture)
        self.drawn_as_source |= "graph.dot" in written
        return finding

    def flush(self) -> None:
        for identifier in sorted(self._changed):
            if (self.folder / identifier).is_dir():
                write_json(self.folder / identifier / FINDING, self.all[identifier])
            self._changed.remove(identifier)
