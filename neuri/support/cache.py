"""The cache of what a back end is known to lack."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from platformdirs.unix import Unix

from neuri.abstract.dtypes import DType
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.errors import UsageError
from neuri.ops import fingerprint
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import NewerFormat, read_json

FORMAT = 1
STATUSES = ("supported", "partial", "unsupported", "bug", "untested")
_NUMBERS = ("rank", "version")
_log = logging.getLogger("neuri")


class UnsupportedUsage(NamedTuple):
    usage: Usage
    reason: str

    def to_json(self) -> dict[str, Any]:
        return self.usage._asdict() | {"traits": sorted(self.usage.traits), "reason": self.reason}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "UnsupportedUsage":
        dtype = None if entry["dtype"] is None else DType(entry["dtype"])
        rank, version = (None if entry[key] is None else int(entry[key]) for key in _NUMBERS)
        usage = Usage(str(entry["op"]), dtype, rank, frozenset(map(str, entry["traits"])), version)
        return cls(usage, str(entry["reason"]))


def _row(entry: dict[str, Any]) -> dict[str, Any]:
    if entry["status"] not in STATUSES:
        raise ValueError(entry["status"])
    return {
        "op": str(entry["op"]),
        "dtype": DType(entry["dtype"]).value,
        "status": entry["status"],
        "ranks": dict(entry["ranks"]),
        **{key: list(map(str, entry[key])) for key in ("reasons", "findings")},
    }


def _stored(path: Path) -> tuple[list[UnsupportedUsage], Any, dict[str, list[str]]]:
    document = read_json(path, FORMAT)
    table = document["table"] and list(map(_row, document["table"]))
    uses = {key: [str(status), str(reason)] for key, (status, reason) in document["uses"].items()}
    return list(map(UnsupportedUsage.from_json, document["gaps"])), table or None, uses


def cache_folder() -> Path:
    return Unix("neuri").user_cache_path


def _source_digest(backend: Backend) -> str:
    """The back end's own file decides what counts as unsupported."""
    paths = {method.__code__.co_filename for method in (backend.compile, backend.unsupported)}
    if backend.spec.type.endswith(".py"):
        paths.add(backend.spec.type)
    sources = sorted(Path(path).read_bytes() for path in paths if Path(path).is_file())
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


class SupportCache:
    """Campaigns and `dtype_test` add to one file, also at the same time."""

    def __init__(self, backend: Backend, version: str) -> None:
        self._key = {
            "backend": backend.name,
            "version": version,
            "target": backend.spec.target,
            "level": backend.level,
            "model_type": backend.spec.format,
            "gradients": backend.spec.gradients,
            "options": backend.options,
            "catalogue": fingerprint(),
            "source": _source_digest(backend),
        }
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()[:12]
        self.path = cache_folder() / f"{backend.name}-{digest}.json"
        self.gaps: list[UnsupportedUsage] = []
        # The verdicts of a whole `dtype_test`, as it stored them.
        self.table: Any = None
        # For `model_check`: the status of each use that it has tried, and the reason.
        self.uses: dict[str, list[str]] = {}
        self._writable, self._seen_damaged = True, False
        self._merge_stored()
        if self._seen_damaged:
            self.save()

    def usages(self) -> tuple[Usage, ...]:
        return tuple(gap.usage for gap in self.gaps)

    def add(self, gaps: Iterable[UnsupportedUsage]) -> bool:
        """Keep only the widest gaps. Return whether any was new."""
        changed = False
        for gap in gaps:
            if not any(known.usage.covers(gap.usage) for known in self.gaps):
                self.gaps = [*[old for old in self.gaps if not gap.usage.covers(old.usage)], gap]
                changed = True
        return changed

    def _merge_stored(self) -> None:
        if not os.path.exists(self.path):
            return
        try:
            gaps, table, uses = _stored(self.path)
        except NewerFormat as error:
            self._writable = False
            return _log.warning("the support cache is not used: %s", error)
        except (UsageError, AttributeError, KeyError, TypeError, ValueError):
            if not self._seen_damaged:
                _log.warning("the support cache %s is damaged, and is learnt again", self.path)
            self._seen_damaged = True
            return
        self.add(gaps)
        self.table, self.uses = self.table or table, uses | self.uses

    def save(self) -> None:
        if not self._writable:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.parent / ".lock", timeout=10):
                self._merge_stored()
                gaps = [gap.to_json() for gap in self.gaps]
                learnt = {"gaps": gaps, "table": self.table, "uses": self.uses}
                write_json(self.path, {"format": FORMAT, **self._key, **learnt})
        except OSError as error:
            self._writable = False
            _log.warning("cannot write the support cache: %s", error)
