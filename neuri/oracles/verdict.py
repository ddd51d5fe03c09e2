"""How a test can end."""

from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from neuri.abstract.outputs import OutputKind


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


class Stage(StrEnum):
    """The steps of a test, in order. A back end may name further ones."""

    SETUP = "setup"
    GENERATE = "generate"
    WRITE = "write"
    EXPORT = "export"
    CONVERT = "convert"
    IMPORT = "import"
    COMPILE = "compile"
    RUN = "run"
    ORACLE = "oracle"
    COMPARE = "compare"


# The stages that come before any optimisation, and what runs in each.
FRONT_ENDS: dict[str, str] = {
    Stage.EXPORT: "exporter",
    Stage.IMPORT: "importer",
    Stage.CONVERT: "converter",
}


class Aspect(Enum):
    """What is wrong with an output."""

    VALUES = auto()
    SHAPE = auto()
    DTYPE = auto()
    ALIASING = auto()


class Outcome(NamedTuple):
    verdict: Verdict
    # A Stage, or a back end's own word.
    stage: str = ""
    message: str = ""
    # For a mismatch: the tensor of the first wrong array, and what is wrong with the array.
    output: str = ""
    aspect: Aspect | None = None
    output_kind: OutputKind = OutputKind.RESULT
    # For a mismatch against intervals: that array's BoundedValue.
    expected: Any = None
    # For wrong values: how far the furthest is from the reference.
    distance: float = 0.0
    # For an error: `file:function` for each of the compiler's frames, the innermost last.
    stack: tuple[str, ...] = ()

    @property
    def wrong_result(self) -> str:
        """The graph output that is wrong, or nothing for any other failure."""
        return self.output if self.output_kind is OutputKind.RESULT else ""

    @property
    def has_wrong_type(self) -> bool:
        return self.aspect in (Aspect.SHAPE, Aspect.DTYPE)


PASSED = Outcome(Verdict.PASS)
