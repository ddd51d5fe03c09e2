"""Writing files so that a reader never sees half of one."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec


def write_atomic(path: Path, data: bytes) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        # It may be there already, as a link.
        scratch.unlink(missing_ok=True)
        scratch.write_bytes(data)
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def json_bytes(document: Any) -> bytes:
    return json.dumps(document, indent=2, default=msgspec.to_builtins).encode() + b"\n"


def write_json(path: Path, document: Any) -> None:
    write_atomic(path, json_bytes(document))


def shipped(folder: str) -> Path:
    """Locate `configs` or `patches`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder
