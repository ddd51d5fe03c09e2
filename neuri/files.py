"""Writing files so that a reader never sees half of one, and reading versioned JSON."""

import json
import os
from pathlib import Path
from typing import Any

from neuri.errors import UsageError


def write_atomic(path: Path, data: bytes) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        scratch.write_bytes(data)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def json_bytes(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def write_json(path: Path, document: Any) -> None:
    write_atomic(path, json_bytes(document))


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a JSON object whose `format` is one that this release knows."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    return versioned(document, path, newest_format)


def versioned(document: Any, path: Path, newest_format: int) -> dict[str, Any]:
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise UsageError(f"{path} was not written by neuri: it has no format number")
    if document["format"] > newest_format:
        raise UsageError(
            f"{path} has format {document['format']}, and this release reads up to "
            f"{newest_format}; upgrade neuri"
        )
    return document


def shipped(folder: str) -> Path:
    """Locate `configs` or `patches`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
