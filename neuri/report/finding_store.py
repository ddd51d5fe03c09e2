"""The findings in a report folder, and merging each failure into them."""

import contextlib
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from neuri.backends.base import BackendSpec
from neuri.errors import UsageError
from neuri.report import atomic_dir
from neuri.report.finding import FINDING, Finding, describe, read_finding
from neuri.report.finding_dir import write_finding
from neuri.report.forms import add_forms, key_of
from neuri.report.known_bugs import KnownBugs
from neuri.triage.dedup import Duplicate, match_offline
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.finding_keys import FindingKey, finding_of, findings_like, is_better_example
from neuri.triage.grade import Grade
from neuri.triage.task import Triaged
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import safe_join

_MORE_EXAMPLES = 2
# The fields of a finding that are not about its saved model.
_OF_ALL_HITS = (
    *("id", "signature", "former_signatures", "causes", "variants"),
    *("hits", "found_after", "dtypes", "shapes", "other_keys"),
)


def _stored(folder: Path) -> Finding | None:
    """Read a finding. An empty file, as a power cut leaves, only loses that one."""
    if not (folder / FINDING).stat().st_size:
        logging.getLogger("neuri").warning("%s is empty, and is left out", folder / FINDING)
        return None
    try:
        return read_finding(folder / FINDING)
    except UsageError as error:
        raise UsageError(str(error), f"move {folder} away to go on without it") from error


class FindingStore:
    """Holds the findings by ID. `version` gives a back end's, and `picture` is a file type."""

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
        self.all = {folder.name: found for folder in stored if (found := _stored(folder))}
        self._changed = {name for name, finding in self.all.items() if known.label(finding)}
        self._earlier = set(self.all)
        # Hits in this run, by ID.
        self.hit: Counter[str] = Counter()
        self.keys: dict[str, FindingKey] = {}
        self._fruitless: Counter[str] = Counter()
        # For each unfinished finding, how many of its cases are being examined again.
        self._resumed: Counter[str] = Counter()
        # For each finding that was moved under another's examples, that one's ID.
        self._absorbed: dict[str, str] = {}
        self.drawn_as_source = False
        for identifier in self.all:
            self._update_key(identifier)

    def is_new(self, identifier: str) -> bool:
        return identifier not in self._earlier

    def _update_key(self, identifier: str) -> None:
        finding = self.all[identifier]
        if finding.finished and finding.known_by is not UNSET:
            self.keys[identifier] = key_of(finding, self._fruitless[identifier])

    def unfinished(self) -> Iterator[tuple[str, Path, int]]:
        """Yield each case that an earlier run left to examine: its finding, folder and hits."""
        for identifier, finding in self.all.items():
            if not finding.finished:
                folder = self.folder / identifier
                others = atomic_dir.folders_in(folder, "examples")
                yield identifier, folder, max(finding.hits - len(others), 1)
                yield from ((identifier, other, 1) for other in others)

    def resume(self, failures: list[Failure]) -> None:
        self._resumed.update(failure.resumes for failure in failures)

    def add(self, triaged: Triaged, seconds: float = 0.0) -> str:
        """Count a failure for its finding, and return the ID. `seconds` is the campaign's clock."""
        failure = triaged.failure
        if failure.resumes and isinstance(triaged, Diagnosis) and not triaged.finished:
            # It stays as it is saved, for the next run.
            return failure.resumes
        if isinstance(triaged, Diagnosis) and not triaged.identified:
            triaged = match_offline(failure, self.keys) or triaged
        while isinstance(triaged, Duplicate) and triaged.id in self._absorbed.keys() - self.all:
            triaged = Duplicate(failure, self._absorbed[triaged.id], None)
        identifier = triaged.id
        if isinstance(triaged, Diagnosis) and triaged.identified:
            identifier = finding_of(triaged, self.keys) or identifier
        if identifier in self.all and not (self.folder / identifier).is_dir():
            # The user has deleted it, so the next failure of its kind is a finding afresh.
            self._forget(identifier)
            identifier = triaged.id
        if isinstance(triaged, Diagnosis):
            self._add_diagnosis(identifier, triaged, seconds)
            if triaged.finished:
                self._join(identifier, triaged)
        elif identifier in self.all:
            self._add_duplicate(triaged)
        if identifier in self.all:
            if failure.resumes != identifier:
                self.all[identifier].hits += failure.hits
            self.hit[identifier] += failure.hits
            self._known.label(self.all[identifier], self._version(failure.spec))
            self._changed.add(identifier)
        if failure.resumes and failure.resumes != identifier:
            self._release(failure)
        return identifier

    def _forget(self, identifier: str) -> None:
        for table in (self.all, self.keys, self.hit):
            table.pop(identifier, None)
        self._changed.discard(identifier)

    def _release(self, failure: Failure) -> None:
        """Take a case from its unfinished finding, which goes once all are saved elsewhere."""
        identifier = failure.resumes
        if identifier not in self.all:
            return
        self.all[identifier].hits = max(self.all[identifier].hits - failure.hits, 0)
        self._changed.add(identifier)
        self._resumed[identifier] -= 1
        if not self._resumed[identifier] and not self.all[identifier].finished:
            self.flush()
            atomic_dir.remove(self.folder / identifier)
            self._forget(identifier)

    def _add_duplicate(self, duplicate: Duplicate) -> None:
        (failure, identifier, match), finding = duplicate, self.all[duplicate.id]
        if match:
            tensor = match.shared.failing_type(match.nodes, failure.case.graph)
            finding.note_type(tensor, match.variant)
            if not match.is_exact:
                # The features that this one lacks are not needed after all.
                finding.variants[match.variant].nodes = match.shared.nodes
                self._update_key(identifier)
        if finding.hits <= _MORE_EXAMPLES:
            self._save_example(identifier, Diagnosis.of(failure))

    def _describe(self, diagnosis: Diagnosis) -> Finding:
        return describe(diagnosis, self._version(diagnosis.spec), diagnosis.failure.seed)

    def _add_diagnosis(self, identifier: str, diagnosis: Diagnosis, seconds: float) -> None:
        earlier, is_whole = self.all.get(identifier), diagnosis.finished and diagnosis.script
        is_confirmed = diagnosis.grade is not Grade.UNCONFIRMED
        was_less = earlier and (
            not earlier.finished or (is_confirmed and earlier.graded is Grade.UNCONFIRMED)
        )
        if earlier is None or (is_whole and was_less):
            finding = replace(self._describe(diagnosis), hits=0, found_after=round(seconds, 1))
            if earlier:
                kept = {"found_after": earlier.found_after, "other_keys": earlier.other_keys}
                finding = replace(finding, hits=earlier.hits, **kept)
            self._save(self.folder / identifier, diagnosis, finding)
            self.all[identifier] = finding
        elif diagnosis.failure.resumes != identifier:
            is_new = diagnosis.finished and add_forms(earlier, self._describe(diagnosis))
            self._fruitless[identifier] += diagnosis.finished and not is_new
            key = self.keys.get(identifier)
            if key and diagnosis.script_fails and is_better_example(diagnosis, key):
                self._show_instead(identifier, diagnosis)
            elif is_new or earlier.hits <= _MORE_EXAMPLES:
                self._save_example(identifier, diagnosis)
        self._update_key(identifier)

    def _absorb(self, identifier: str, other: str) -> None:
        """Move a finding under the examples of another, which is the same bug."""
        finding, absorbed = self.all[identifier], self.all[other]
        self.flush()
        with atomic_dir.staging(self.folder / identifier) as staged:
            example = safe_join(staged, f"examples/{other}")
            shutil.copytree(self.folder / other, example, True, dirs_exist_ok=True)
        add_forms(finding, absorbed)
        finding.hits += absorbed.hits
        self.hit[identifier] += self.hit[other]
        self._changed.add(identifier)
        self.flush()
        atomic_dir.remove(self.folder / other)
        self._forget(other)
        self._update_key(identifier)
        self._absorbed[other] = identifier

    def _join(self, identifier: str, diagnosis: Diagnosis) -> None:
        """Absorb each further finding of this run that the diagnosis shows to be the same bug."""
        for other in list(findings_like(diagnosis, self.keys)):
            is_movable = self.is_new(other) and (self.folder / other).is_dir()
            if other != identifier and is_movable and self.all[identifier].causes:
                self._absorb(identifier, other)

    def _show_instead(self, identifier: str, diagnosis: Diagnosis) -> None:
        """Make a smaller model the finding's own, and keep the one before under `examples/`."""
        before, folder = self.all[identifier], self.folder / identifier
        kept = {name: getattr(before, name) for name in _OF_ALL_HITS}
        finding = replace(self._describe(diagnosis), **kept)
        self._known.label(finding)
        with atomic_dir.staging(folder) as staged:
            example = safe_join(staged, f"examples/{before.hits + 1}")
            if not example.exists():
                shutil.copytree(folder, example, True, shutil.ignore_patterns("examples"))
            write_finding(staged, diagnosis, finding, self._picture)
        self.all[identifier] = finding

    def _save_example(self, identifier: str, diagnosis: Diagnosis) -> None:
        """Save a further hit under `examples/`, if that can be done. It counts in any case."""
        finding = self.all[identifier]
        with contextlib.suppress(OSError, UsageError):
            folder = safe_join(self.folder / identifier, f"examples/{finding.hits + 1}")
            if not folder.exists():
                example = self._describe(diagnosis)
                example.id, example.signature = identifier, finding.signature
                example.grade = finding.own_grade or finding.graded
                self._save(folder, diagnosis, example)

    def _save(self, folder: Path, diagnosis: Diagnosis, finding: Finding) -> None:
        self._known.label(finding)
        # On disk it is never without its hit.
        stored = replace(finding, hits=max(finding.hits, 1))
        with atomic_dir.staging(folder) as staged:
            written = write_finding(staged, diagnosis, stored, self._picture)
        self.drawn_as_source |= "graph.dot" in written

    def mark_changed(self, identifiers: Iterable[str]) -> None:
        self._changed.update(identifiers)

    def flush(self) -> None:
        for identifier in sorted(self._changed):
            if (self.folder / identifier).is_dir():
                write_json(
                    self.folder / identifier / FINDING,
                    self.all[identifier].to_json(),
                    is_synced=True,
                )
            self._changed.remove(identifier)
