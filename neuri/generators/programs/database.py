"""The file of entries that were harvested from `op_db`. Reading it needs no PyTorch."""

import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct, msgpack

from neuri.abstract.samples import Entry
from neuri.errors import UsageError

# The file is a `_Stored` in msgpack, and then a CRC-32 of that.
_CHECKSUM_SIZE = 4


class _Stored(Struct):
    functions: dict[str, str]
    # Each is msgpack of its own, so that opening the file decodes none.
    entries: dict[str, memoryview]


class Database:
    """Entries by name. Each is decoded when it is first asked for."""

    def __init__(self, data: bytes) -> None:
        stored = msgpack.decode(memoryview(data)[:-_CHECKSUM_SIZE], type=_Stored)
        self.names = tuple(sorted(stored.entries))
        # What each entry's samples call.
        self.functions = stored.functions
        self._encoded = stored.entries
        self._decoded: dict[str, Entry] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._encoded

    def __getitem__(self, name: str) -> Entry:
        if name not in self._decoded:
            self._decoded[name] = msgpack.decode(self._encoded[name], type=Entry)
        return self._decoded[name]


def _checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_SIZE)


def database_bytes(entries: Iterable[Entry]) -> bytes:
    stored = _Stored({}, {})
    for entry in entries:
        stored.functions[entry.name] = entry.function
        stored.entries[entry.name] = memoryview(msgpack.encode(entry))
    body = msgpack.encode(stored)
    return body + _checksum(body)


def is_intact(path: Path) -> bool:
    """Whether the file can be read, and is as it was written."""
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return False
    body, checksum = data[:-_CHECKSUM_SIZE], data[-_CHECKSUM_SIZE:]
    return len(body) > 0 and _checksum(body) == checksum


@cache
def load_database(path: Path | str) -> Database:
    try:
        return Database(Path(path).read_bytes())
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"cannot read the samples of op_db in {path}: {error}") from error
