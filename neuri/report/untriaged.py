"""`pending/`: failures that wait for triage, kept so that the next run can examine them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from neuri.backends.base import BackendSpec
from neuri.report import atomic_dir
from neuri.report.finding import describe
from neuri.report.finding_dir import write_finding
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.util.safe_read import safe_join

PENDING = "pending"
# So many are written at one save. More than that are the repeats of one new bug.
_MOST_AT_ONCE = 32


class UntriagedStore:
    """Saves each waiting failure in a folder like a finding's, named by its test's seed."""

    def __init__(self, root: Path, version: Callable[[BackendSpec], str]) -> None:
        self._root, self._folder, self._version = root, safe_join(root, PENDING), version
        atomic_dir.tidy(self._folder)
        self._written = {folder.name for folder in self.stored()}
        self._seen: set[int] = set()

    def stored(self) -> list[Path]:
        return atomic_dir.folders_in(self._root, PENDING)

    def keep(self, waiting: Sequence[Failure], everything: bool) -> None:
        """Save the failures. Unless `everything`, only those that waited last time too."""
        new = [f for f in waiting if not f.is_stored and str(f.seed) not in self._written]
        due = new if everything else [f for f in new if f.seed in self._seen][:_MOST_AT_ONCE]
        self._seen = {failure.seed for failure in new}
        for failure in due:
            diagnosis = Diagnosis.of(failure)
            with atomic_dir.staging(self._folder / str(failure.seed)) as staged:
                finding = describe(diagnosis, self._version(failure.spec), failure.seed)
                write_finding(staged, diagnosis, finding)
            self._written.add(str(failure.seed))

    def drop(self, failure: Failure) -> None:
        if (name := str(failure.seed)) in self._written:
            self._written.remove(name)
            atomic_dir.remove(self._folder / name)
            if not any(self._folder.iterdir()):
                self._folder.rmdir()
