"""State that a child keeps outside its own memory, so that it survives a crash."""

import fcntl
import mmap
import os
import pickle
import struct
import tempfile
from typing import IO, Any

# A counter that each test advances, and the name of the stage that it is in.
_HEARTBEAT, _STAGE = struct.Struct("Q"), struct.Struct("56p")
_OUTPUT_TAIL = 16_384


def _scratch_file() -> IO[bytes]:
    """Open a nameless file, in memory if possible: that is quicker, and safe from a full disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("neuri"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def log_file() -> IO[bytes]:
    """A nameless file that one process may empty while another appends to it."""
    file = _scratch_file()
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def pack(work: Any) -> bytes:
    return pickle.dumps(work, pickle.HIGHEST_PROTOCOL)


class SharedState:
    """Created before the fork. The child writes to it, and the fork server reads it."""

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, _HEARTBEAT.size + _STAGE.size)
        self._event_log = log_file()
        self._current_case = _scratch_file()

    def begin(self, stage: str) -> None:
        """Enter a stage and restart the timeout."""
        _HEARTBEAT.pack_into(self._shared, 0, self.heartbeat + 1)
        self.enter(stage)

    def enter(self, stage: str) -> None:
        _STAGE.pack_into(self._shared, _HEARTBEAT.size, stage.encode())

    def set_current_case(self, packed: bytes) -> None:
        """Record what is about to run, for `ChildExit` to carry if the child dies."""
        os.pwrite(self._current_case.fileno(), packed, 0)

    def emit(self, *events: Any) -> None:
        """Append events to the log in one write, so that a crash cannot separate them."""
        self._event_log.write(b"".join(map(pack, events)))

    @property
    def heartbeat(self) -> int:
        return int(_HEARTBEAT.unpack_from(self._shared)[0])

    @property
    def stage(self) -> str:
        return str(_STAGE.unpack_from(self._shared, _HEARTBEAT.size)[0].decode(errors="replace"))

    def reset(self) -> None:
        self._event_log.truncate(0)
        self._current_case.truncate(0)
        os.ftruncate(2, 0)
        self.begin("setup")

    def event_log(self) -> bytes:
        return _content(self._event_log.fileno())

    def current_case(self) -> bytes:
        return _content(self._current_case.fileno())


def _content(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def output_tail(descriptor: int) -> str:
    """The end of what a sandbox's processes have printed."""
    start = max(os.fstat(descriptor).st_size - _OUTPUT_TAIL, 0)
    return os.pread(descriptor, _OUTPUT_TAIL, start).decode(errors="replace").strip()
