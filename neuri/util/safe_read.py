"""Reading files that may come from anyone."""

import json
import stat
import zipfile
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import yaml

from neuri.errors import UsageError
from neuri.util import limits

T = TypeVar("T")
# Numbers in a file, within the range that arithmetic on them stays finite in.
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1 << 62)]

# What a YAML file's aliases may add to it, in items.
_ALIASED = 100_000


def safe_join(folder: Path, name: str) -> Path:
    """Join a folder and a name, and refuse a link that leads out of the folder."""
    path = folder / name
    steps = [folder / parent for parent in Path(name).parents[:-1]]
    if any(step.is_symlink() for step in (path, *steps)):
        try:
            is_inside = path.resolve().is_relative_to(folder.resolve())
        except RuntimeError:
            is_inside = False
        if not is_inside:
            raise UsageError(f"{path} is a link that leads out of its folder, and is not followed")
    return path


def check_file(path: Path, limit: int) -> None:
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"cannot read {path}: it is not a plain file")
    limits.check(path, status.st_size, "bytes", limit)


def read_bytes(path: Path, limit: int = limits.DOCUMENT_BYTES) -> bytes:
    check_file(path, limit)
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    size = archive.getinfo(name).file_size
    limits.check(f"{name} in {archive.filename}", size, "bytes", limits.DOCUMENT_BYTES)
    return archive.read(name)


def read_json(path: Path, newest_format: int, limit: int = limits.DOCUMENT_BYTES) -> dict[str, Any]:
    """Read a JSON object whose `format` is one that this release knows."""
    try:
        document = json.loads(read_bytes(path, limit))
    except RecursionError:
        raise limits.TooLarge(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    return versioned(document, path, newest_format)


def typed(document: Any, kind: type[T], path: Path) -> T:
    """Convert a file's document to a typed value, or say what is wrong with it."""
    try:
        return msgspec.convert(document, kind)
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def _check_yaml(path: Path, content: bytes, loader: Any) -> None:
    """Limit nesting, since loading recurses in C, and aliases, which can multiply items."""
    sizes: dict[str, int] = {}
    starts: list[tuple[str, int]] = []
    items = aliased = 0
    for event in yaml.parse(content, loader):
        items += 1
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor or "", 0)
            items, aliased = items + size, aliased + size
            limits.check(path, aliased, "items behind aliases", _ALIASED)
        elif isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor or "", items))
            limits.check(path, len(starts), "levels of nesting", limits.BRACKET_DEPTH)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = starts.pop()
            sizes[anchor] = items - before


def read_yaml(path: Path, limit: int = limits.DOCUMENT_BYTES, as_text: bool = False) -> Any:
    """Read a YAML file. With `as_text`, every scalar stays a string."""
    content, name = read_bytes(path, limit), "BaseLoader" if as_text else "SafeLoader"
    loader = getattr(yaml, f"C{name}", None) or getattr(yaml, name)
    try:
        _check_yaml(path, content, loader)
        return yaml.load(content, loader)
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise UsageError(f"{path} is not valid YAML: {reason}") from error


class NewerFormat(UsageError):
    pass


def versioned(document: Any, path: Path, newest_format: int) -> dict[str, Any]:
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise UsageError(f"{path} was not written by neuri: it has no format number")
    if document["format"] > newest_format:
        raise NewerFormat(
            f"{path} has format {document['format']}, and this release reads up to "
            f"{newest_format}; upgrade neuri"
        )
    return document
