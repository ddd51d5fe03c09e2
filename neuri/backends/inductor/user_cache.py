"""Where files that outlast a run are kept, and what they are keyed by."""

import contextlib
import hashlib
import os
import platform
import shutil
from functools import cache
from pathlib import Path

from neuri.backends.base import scratch_folder


def lasting_folder() -> Path:
    """Return a folder in the user's cache, or in the scratch folder if that cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "neuri", "inductor")
    with contextlib.suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    folder = Path(scratch_folder(), "inductor-headers")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build_key(compiler: str, *details: str) -> str:
    """Return a name that changes with PyTorch, the compiler, the processor and the details."""
    import torch

    # clang refuses a precompiled header once a file in it has been installed again.
    parts = (torch.__version__, _stamp(torch.__file__), _stamp(shutil.which(compiler) or compiler))
    return hashlib.sha256(repr((parts, _processor(), details)).encode()).hexdigest()[:24]


def _stamp(path: str) -> tuple[str, int]:
    return os.path.realpath(path), os.stat(path).st_mtime_ns if os.path.exists(path) else 0


@cache
def _processor() -> str:
    """The processor's features, since the machines of a cluster may share a home folder."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.machine()
