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
# So many of a child's last models are kept, each in a slot of a sparse file. A larger one is not.
HISTORY_LENGTH, _SLOT_BYTES = 32, 1 << 22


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
        self._history = _scratch_file()
        # The bytes in each slot, the number of models so far, and whether the child is spoilt.
        self._numbers = memoryview(mmap.mmap(-1, 8 * (HISTORY_LENGTH + 2))).cast("Q")
        # How much the child had printed when its test began.
        self._printed = memoryview(mmap.mmap(-1, 8)).cast("Q")
        # `remembered` at the last failure. Each child has its own.
        self.last_failed = 0

    def begin(self, stage: str) -> None:
        """Enter a stage and restart the timeout."""
        _HEARTBEAT.pack_into(self._shared, 0, self.heartbeat + 1)
        self._printed[0] = os.fstat(2).st_size
        self.enter(stage)

    def enter(self, stage: str) -> None:
        _STAGE.pack_into(self._shared, _HEARTBEAT.size, stage.encode())

    def set_current_case(self, packed: bytes) -> None:
        """Record what is about to run, for `ChildExit` to carry if the child dies."""
        os.pwrite(self._current_case.fileno(), packed, 0)

    def remember(self, packed: bytes) -> None:
        """Add a model to the child's history, since it may make a later one fail."""
        if len(packed) <= _SLOT_BYTES:
            slot = self.remembered % HISTORY_LENGTH
            os.pwrite(self._history.fileno(), packed, slot * _SLOT_BYTES)
            self._numbers[slot] = len(packed)
            self._numbers[-2] += 1

    @property
    def remembered(self) -> int:
        return self._numbers[-2]

    def history(self, start: int = 0) -> tuple[bytes, ...]:
        """Return the models that are kept from number `start` on, the oldest first."""
        numbers = range(max(start, self.remembered - HISTORY_LENGTH), self.remembered)
        slots = [number % HISTORY_LENGTH for number in numbers]
        file = self._history.fileno()
        return tuple(os.pread(file, self._numbers[slot], slot * _SLOT_BYTES) for slot in slots)

    def clear_history(self) -> None:
        self._history.truncate(0)
        self._numbers[-2] = self._numbers[-1] = 0

    def mark_spoilt(self) -> None:
        """Ask for the child to be replaced after this task."""
        self._numbers[-1] = 1

    @property
    def is_spoilt(self) -> bool:
        return bool(self._numbers[-1])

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

    def output(self) -> str:
        """Return what the child has printed in this test: all of it, or else its two ends."""
        start, size = self._printed[0], os.fstat(2).st_size
        middle = max(size - _OUTPUT_TAIL, start)
        head = os.pread(2, min(middle - start, _OUTPUT_TAIL), start)
        return (head + os.pread(2, _OUTPUT_TAIL, middle)).decode(errors="replace")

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
