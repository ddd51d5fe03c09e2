"""Holding a report folder, which one run at a time may write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from neuri.errors import UsageError
from neuri.util.safe_read import safe_join


class Busy(UsageError):
    pass


@contextmanager
def holding(root: Path) -> Iterator[None]:
    lock = FileLock(safe_join(root, ".lock"))
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise Busy(f"another run is writing to {root}; choose another `root=`") from None
    except OSError as error:
        raise UsageError(f"cannot use {root} as a report folder: {error.strerror}") from error
    try:
        yield
    finally:
        (root / ".lock").unlink(missing_ok=True)
        lock.release()
