"""The report folder while a campaign writes it. Trouble with the disk does not end the campaign."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import storable, with_eager
from neuri.errors import UsageError
from neuri.report.corpus_file import Kept, save_corpus
from neuri.report.finding_dir import stored_failure
from neuri.report.finding_store import FindingStore
from neuri.report.html import Page
from neuri.report.known_bugs import KnownBugs
from neuri.report.summary import Summary
from neuri.report.untriaged import UntriagedStore
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.task import Triaged

_SAVE_EVERY, _PAGE_EVERY = 2.0, 10.0
# A page of thousands of findings may take this share of the time.
_PAGE_SHARE = 0.02
# After a kill, the next run starts so far ahead, beyond any test that was under way.
_TESTS_AHEAD = 1_000_000
_MOST_WARNINGS = 20
_log = logging.getLogger("neuri")


def _same_build(found: BackendSpec, ours: BackendSpec) -> bool:
    """Whether two back ends are the same, apart from what a campaign varies."""
    varied = create(ours).varied
    options = {k: v for k, v in found.options.items() if k in ours.options or k not in varied}
    return replace(found, other_example=False, options=options) == storable(ours)


class ReportDir:
    """Saves a campaign's results. `summary` is this run's, and `earlier` that of those before."""

    def __init__(
        self,
        root: Path,
        summary: Summary,
        version: Callable[[BackendSpec], str],
        known: KnownBugs,
        picture: str | None,
    ) -> None:
        self._root, self.summary, self.earlier = root, summary, Summary.load(root)
        self.findings = FindingStore(root, version, known, picture)
        self._pending, self._page = UntriagedStore(root, version), Page(root)
        # New findings that could not be written, by ID. Each save tries again.
        self._unsaved: dict[str, Diagnosis] = {}
        self._warned: set[str] = set()
        self._saved = self._page_due = self._page_allowed = 0.0
        # What went wrong in the last save.
        self.last_error = ""
        for scratch in root.glob(".*.tmp"):
            scratch.unlink()
        try:
            self._whole(is_last=False).save(root)
        except OSError as error:
            raise UsageError(f"cannot save to {root}: {error.strerror}") from error

    def _whole(self, is_last: bool) -> Summary:
        whole = self.earlier + self.summary
        whole.next_test += 0 if is_last else _TESTS_AHEAD
        return whole

    def left_over(self, groups: Mapping[int, Sequence[BackendSpec]]) -> dict[int, list[Failure]]:
        """Load the failures that earlier runs left unexamined, each for a group that can go on."""
        failures: dict[int, list[Failure]] = {at: [] for at in groups}
        ours = [(at, spec) for at, specs in groups.items() for spec in with_eager(specs)]
        pending = (("", folder, 1) for folder in self._pending.stored())
        for identifier, folder, hits in (*self.findings.unfinished(), *pending):
            with self._guarded(f"go on with {folder}"):
                failure = stored_failure(folder)
                for at in [at for at, spec in ours if _same_build(failure.spec, spec)][:1]:
                    failures[at].append(failure._replace(resumes=identifier, hits=hits))
        self.findings.resume([failure for group in failures.values() for failure in group])
        return failures

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = getattr(error.__cause__ or error, "strerror", None) or error
            self.last_error = f"cannot {what}: {reason}"
            if self.last_error not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(self.last_error)
                _log.warning("%s", self.last_error)

    def add(self, triaged: Triaged) -> str | None:
        """Save a failure, and return the ID of its finding, or None if it could not be saved."""
        name = triaged.id
        if isinstance(triaged, Diagnosis):
            self._unsaved.setdefault(name, triaged)
        with self._guarded(f"save {name} in {self._root}"):
            is_first = name not in self.findings.hit
            identifier = self.findings.add(triaged, self.earlier.seconds + self.summary.seconds)
            self._unsaved.pop(name, None)
            self._pending.drop(triaged.failure)
            self._page_due = self._page_allowed if is_first else self._page_due
            return identifier
        return None

    def forget(self, failure: Failure) -> None:
        """Let a failure go that is not to be examined."""
        with self._guarded(f"save to {self._root}"):
            self._pending.drop(failure)

    def save_corpus(self, backend: str, graphs: Sequence[Kept]) -> None:
        with self._guarded(f"save to {self._root}"):
            save_corpus(self._root, backend, graphs)

    def is_due(self) -> bool:
        return time.monotonic() - self._saved > _SAVE_EVERY

    def save(self, waiting: Sequence[Failure], is_last: bool = False) -> None:
        """Save the counts, the findings, the failures `waiting` for triage, and the page."""
        self._saved = time.monotonic()
        with self._guarded(f"save to {self._root}"):
            # Someone may have deleted it.
            self._root.mkdir(parents=True, exist_ok=True)
        for triaged in list(self._unsaved.values()):
            self.add(triaged)
        self.last_error = ""
        self.summary.sample()
        whole, saving = self._whole(is_last), f"save to {self._root}"
        with self._guarded(saving):
            self._pending.keep([*[s.failure for s in self._unsaved.values()], *waiting], is_last)
        with self._guarded(saving):
            self.findings.flush()
        with self._guarded(saving):
            whole.save(self._root)
        if is_last or self._saved >= self._page_due:
            with self._guarded(saving):
                self._page.write(whole, self.findings.all)
            self._page_allowed = self._saved + (time.monotonic() - self._saved) / _PAGE_SHARE
            self._page_due = max(self._page_allowed, self._saved + _PAGE_EVERY)
