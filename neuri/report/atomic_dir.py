"""Changing a report's subfolders so that a kill or a power cut leaves each one whole."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neuri.errors import UsageError, unknown
from neuri.report.finding import FINDING
from neuri.util.atomic_write import sync
from neuri.util.safe_read import safe_join

_STAGED, _REPLACED = ".draft-", ".replaced-"


def folders_in(root: Path, name: str) -> list[Path]:
    """List the subfolders of `root / name` that hold a finding."""
    found = []
    for path in sorted(safe_join(root, name).glob(f"[!.]*/{FINDING}")):
        try:
            found.append(safe_join(root / name, path.parent.name))
        except UsageError as error:
            logging.getLogger("neuri").warning("%s", error)
    return found


def finding_folders(root: Path) -> list[Path]:
    """List a report folder's findings, or the folder itself if it is one finding."""
    return [root] if (root / FINDING).is_file() else folders_in(root, "findings")


def finding_named(given: Path, root: Path) -> Path:
    """Find a finding's folder from its path, a file in it, or its ID in the report `root`."""
    for folder in (given, given.parent if given.is_file() else given, root / "findings" / given):
        if (folder / FINDING).is_file():
            return folder.resolve()
    if names := [folder.name for folder in finding_folders(root)]:
        raise unknown("finding", given.name, names)
    raise UsageError(f"there is no finding at {given}")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a copy of the folder, or an empty one, which then takes its place."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGED, dir=folder.parent) as scratch:
        staged, aside = Path(scratch, "new"), folder.with_name(_REPLACED + folder.name)
        if replaces := safe_join(folder.parent, folder.name).exists():
            shutil.copytree(folder, staged, symlinks=True)
        yield staged
        for path in [*staged.rglob("*"), staged]:
            if not path.is_symlink():
                sync(path)
        if replaces:
            folder.rename(aside)
        staged.rename(folder)
        sync(folder.parent)
        if replaces:
            aside.rename(Path(scratch, "old"))


def remove(folder: Path) -> None:
    with (
        suppress(OSError),
        tempfile.TemporaryDirectory(prefix=_STAGED, dir=folder.parent) as scratch,
    ):
        folder.rename(Path(scratch, "old"))


def tidy(parent: Path) -> None:
    """Clean up after a kill: restore a folder that was being replaced, and remove the staged."""
    for aside in parent.glob(f"{_REPLACED}*"):
        if (folder := parent / aside.name.removeprefix(_REPLACED)).exists():
            remove(aside)
        else:
            aside.rename(folder)
    for staged in parent.glob(f"{_STAGED}*"):
        shutil.rmtree(staged, ignore_errors=True)
