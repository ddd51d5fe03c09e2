"""Writing files so that a reader never sees half of one."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, data: bytes, is_synced: bool = False) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        # It may be there already, as a link.
        scratch.unlink(missing_ok=True)
        scratch.write_bytes(data)
        if is_synced:
            sync(scratch)
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def json_bytes(document: Any) -> bytes:
    return json.dumps(document, indent=2, default=msgspec.to_builtins).encode() + b"\n"


def write_json(path: Path, document: Any, is_synced: bool = False) -> None:
    write_atomic(path, json_bytes(document), is_synced)


def shipped(folder: str) -> Path:
    """Locate `configs` or `patches`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder
