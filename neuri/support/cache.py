"""The cache of what a back end is known to lack."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from filelock import FileLock
from msgspec import Struct
from platformdirs.unix import Unix

from neuri.abstract.dtypes import DType
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.errors import UsageError
from neuri.ops import fingerprint
from neuri.oracles.verdict import Verdict
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import NewerFormat, read_json, typed

FORMAT = 1
# The fingerprint of release 0.1.0's catalogue. What was learnt under it still holds.
_COMPATIBLE_CATALOGUE = "f13727c6466fe4fb"
_log = logging.getLogger("neuri")


class UnsupportedUsage(Struct, frozen=True):
    """A gap: the fields of a Usage that the back end refuses, and the reason that it gives."""

    op: str
    dtype: DType | None
    rank: int | None
    traits: tuple[str, ...]
    version: int | None
    reason: str

    @classmethod
    def of(cls, usage: Usage, reason: str) -> "UnsupportedUsage":
        traits = tuple(sorted(usage.traits))
        return cls(usage.op, usage.dtype, usage.rank, traits, usage.version, reason)

    @property
    def usage(self) -> Usage:
        return Usage(self.op, self.dtype, self.rank, frozenset(self.traits), self.version)


class RowStatus(StrEnum):
    SUPPORTED = "supported"
    PARTIAL = "partial"
    UNSUPPORTED = "unsupported"
    BUG = "bug"
    UNTESTED = "untested"


class Row(Struct):
    """What `dtype_test` found for one operator and dtype."""

    op: str
    dtype: DType
    status: RowStatus
    ranks: dict[str, Verdict]
    reasons: list[str]
    # The findings' folders.
    findings: list[str]


class Support(NamedTuple):
    """What `model_check` found for one use."""

    # `supported`, `unsupported`, `fails`, `unknown`, or the role of a node that computes nothing.
    status: str
    reason: str = ""


class _Learnt(Struct):
    gaps: list[UnsupportedUsage]
    table: list[Row] | None
    uses: dict[str, Support]


def cache_folder() -> Path:
    return Unix("neuri").user_cache_path


def _source_digest(backend: Backend) -> str:
    """Hash the back end's own files, which decide what counts as unsupported."""
    paths = {method.__code__.co_filename for method in (backend.compile, backend.unsupported)}
    if backend.spec.type.endswith(".py"):
        paths.add(backend.spec.type)
    sources = sorted(Path(path).read_bytes() for path in paths if Path(path).is_file())
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


class SupportCache:
    """One back end's file in the cache. Several commands may add to it at the same time."""

    def __init__(self, backend: Backend, version: str) -> None:
        build = {
            "backend": backend.name,
            "version": version,
            "target": backend.spec.target,
            "level": backend.level,
            "model_type": backend.spec.format,
            "gradients": backend.spec.gradients,
        }
        code = {"catalogue": fingerprint(), "source": _source_digest(backend)}
        self._key = {**build, "options": backend.options, **code}
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()[:12]
        self.path = cache_folder() / f"{backend.name}-{digest}.json"
        self.gaps: list[UnsupportedUsage] = []
        # The table of a whole `dtype_test`.
        self.table: list[Row] | None = None
        self.uses: dict[str, Support] = {}
        self._writable, self._seen_damaged = True, False
        if not os.path.exists(self.path):
            self._take_over_compatible(backend, build)
        self._merge_stored()
        if self._seen_damaged:
            self.save()

    def _take_over_compatible(self, backend: Backend, build: dict[str, Any]) -> None:
        """Rename the file that an earlier release kept for this build, if there is one."""
        wanted = build | {"catalogue": _COMPATIBLE_CATALOGUE}
        options = json.loads(json.dumps(backend.options))
        defaults = json.loads(json.dumps(dict(backend.defaults)))
        for path in self.path.parent.glob(f"{backend.name}-*.json"):
            with contextlib.suppress(OSError, UsageError):
                stored = read_json(path, FORMAT)
                # An option that it did not have yet was at its default.
                same_options = defaults | dict(stored.get("options") or {}) == options
                if same_options and all(stored.get(key) == wanted[key] for key in wanted):
                    path.rename(self.path)
                    return

    def usages(self) -> tuple[Usage, ...]:
        return tuple(gap.usage for gap in self.gaps)

    def add(self, gaps: Iterable[UnsupportedUsage]) -> bool:
        """Add gaps, keeping only the widest. Return whether any was new."""
        changed = False
        for gap in gaps:
            usage, related = gap.usage, [old for old in self.gaps if old.op == gap.op]
            if not any(old.usage.covers(usage) for old in related):
                narrower = [old for old in related if usage.covers(old.usage)]
                self.gaps = [*[old for old in self.gaps if old not in narrower], gap]
                changed = True
        return changed

    def _merge_stored(self) -> None:
        if not os.path.exists(self.path):
            return
        try:
            stored = typed(read_json(self.path, FORMAT), _Learnt, self.path)
        except NewerFormat as error:
            self._writable = False
            return _log.warning("the support cache is not used: %s", error)
        except UsageError:
            if not self._seen_damaged:
                _log.warning("the support cache %s is damaged, and is learnt again", self.path)
            self._seen_damaged = True
            return
        self.add(stored.gaps)
        self.table, self.uses = self.table or stored.table or None, stored.uses | self.uses

    def save(self) -> None:
        if not self._writable:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.parent / ".lock", timeout=10):
                self._merge_stored()
                learnt = msgspec.to_builtins(_Learnt(self.gaps, self.table, self.uses))
                write_json(self.path, {"format": FORMAT, **self._key, **learnt})
        except OSError as error:
            self._writable = False
            _log.warning("cannot write the support cache: %s", error)
