"""Changing a report's subfolders so that a kill at any moment leaves each one whole."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neuri.errors import UsageError
from neuri.report.finding import FINDING
from neuri.util.safe_read import safe_join

_DRAFT, _REPLACED = ".draft-", ".replaced-"


def folders_in(root: Path, name: str) -> list[Path]:
    """The subfolders of `root / name` that hold a finding."""
    found = []
    for path in sorted(safe_join(root, name).glob(f"[!.]*/{FINDING}")):
        try:
            found.append(safe_join(root / name, path.parent.name))
        except UsageError as error:
            logging.getLogger("neuri").warning("%s", error)
    return found


def finding_folders(root: Path) -> list[Path]:
    """`root` is a report folder, or the folder of one finding."""
    return [root] if (root / FINDING).is_file() else folders_in(root, "findings")


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a copy of the folder, or an empty one, which then takes its place."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder.parent) as scratch:
        draft, aside = Path(scratch, "new"), folder.with_name(_REPLACED + folder.name)
        if replaces := safe_join(folder.parent, folder.name).exists():
            shutil.copytree(folder, draft, symlinks=True)
        yield draft
        if replaces:
            folder.rename(aside)
        draft.rename(folder)
        if replaces:
            aside.rename(Path(scratch, "old"))


def remove(folder: Path) -> None:
    with (
        suppress(OSError),
        tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder.parent) as scratch,
    ):
        folder.rename(Path(scratch, "old"))


def tidy(parent: Path) -> None:
    """After a kill: put back a folder that was being replaced, and clear the drafts away."""
    for aside in parent.glob(f"{_REPLACED}*"):
        if (folder := parent / aside.name.removeprefix(_REPLACED)).exists():
            remove(aside)
        else:
            aside.rename(folder)
    for draft in parent.glob(f"{_DRAFT}*"):
        shutil.rmtree(draft, ignore_errors=True)
