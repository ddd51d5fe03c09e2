"""The cache of what a back end is known to lack."""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from platformdirs.unix import Unix

from neuri.abstract.dtypes import DType
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.errors import UsageError
from neuri.files import read_json, write_json
from neuri.ops import fingerprint

FORMAT = 1


class Gap(NamedTuple):
    usage: Usage
    reason: str

    def to_json(self) -> dict[str, Any]:
        return self.usage._asdict() | {"traits": sorted(self.usage.traits), "reason": self.reason}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Gap":
        dtype = entry["dtype"] and DType(entry["dtype"])
        usage = Usage(
            entry["op"], dtype, entry["rank"], frozenset(entry["traits"]), entry["version"]
        )
        return cls(usage, entry["reason"])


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
        self.path = Unix("neuri").user_cache_path / f"{backend.name}-{digest}.json"
        self.gaps: list[Gap] = []
        # The verdicts of a whole `dtype_test`, as it stored them.
        self.table: Any = None
        # For `model_check`: the status of each use that it has tried, and the reason.
        self.uses: dict[str, list[str]] = {}
        self._writable = True
        self._merge_stored()

    def usages(self) -> tuple[Usage, ...]:
        return tuple(gap.usage for gap in self.gaps)

    def add(self, gaps: Iterable[Gap]) -> bool:
        """Keep only the widest gaps. Return whether any was new."""
        changed = False
        for gap in gaps:
            if not any(known.usage.covers(gap.usage) for known in self.gaps):
                self.gaps = [*[old for old in self.gaps if not gap.usage.covers(old.usage)], gap]
                changed = True
        return changed

    def _merge_stored(self) -> None:
        try:
            document = read_json(self.path, FORMAT)
            self.add([Gap.from_json(entry) for entry in document["gaps"]])
            self.table = self.table or document["table"]
            self.uses = {
                k: [*map(str, (a, b))] for k, (a, b) in document["uses"].items()
            } | self.uses
        except (UsageError, AttributeError, KeyError, TypeError, ValueError):
            # A cache that is missing or damaged is learnt again.
            return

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
            logging.getLogger("neuri").warning("cannot write the support cache: %s", error)
