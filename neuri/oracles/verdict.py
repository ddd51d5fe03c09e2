"""How a test can end."""

from enum import StrEnum
from typing import Any, NamedTuple


class Verdict(StrEnum):
    PASS = "pass"
    MISMATCH = "mismatch"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"
    # The fault is this project's.
    INVALID = "invalid"

    @property
    def is_bug(self) -> bool:
        return self in (Verdict.MISMATCH, Verdict.ERROR, Verdict.CRASH, Verdict.TIMEOUT)


class Outcome(NamedTuple):
    verdict: Verdict
    stage: str = ""
    message: str = ""
    # For a mismatch: the first wrong output, and whether its values, shape or dtype are wrong.
    output: str = ""
    aspect: str = ""
    # For a mismatch against intervals: that output's BoundedValue.
    expected: Any = None
    # For wrong values: how far the furthest is from the reference.
    distance: float = 0.0
    # For an error: `file:function` for each of the compiler's frames, the innermost last.
    stack: tuple[str, ...] = ()


PASSED = Outcome(Verdict.PASS)
