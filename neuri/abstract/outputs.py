"""What a run returns. A compiler's own environment imports this, so it needs no package."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from neuri.abstract.program_result import ProgramResult

# How a run returns bfloat16, which NumPy lacks: as float32 in a field of that name.
BFLOAT16 = [("bfloat16", "float32")]


class OutputKind(Enum):
    """What a returned array is to the tensor whose name it has."""

    RESULT = "{}"
    INPUT_AFTER = "{} after the call"
    GRADIENT = "grad_{}"

    def label(self, tensor: str) -> str:
        """Return the array's name in messages, scripts and oracle files."""
        return self.value.format(tensor)


class RunResult(NamedTuple):
    """The arrays of one run, each under its tensor's name."""

    outputs: dict[str, Any]
    # None if the back end does not return its inputs.
    inputs_after: dict[str, Any] | None = None
    gradients: dict[str, Any] = {}  # noqa: RUF012
    # For a program: all that each of its calls did. `outputs` are then those of the last.
    program: ProgramResult | None = None
