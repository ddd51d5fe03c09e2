"""What a failure is blamed on."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from neuri.oracles.verdict import Verdict


class CulpritKind(Enum):
    PASSES = auto()
    # A level, a setting or a front end, under the name that the back end gives it.
    COMPONENT = auto()
    # The fault is there with no optimisation. The name, if any, is a front end's.
    UNOPTIMISED = auto()


class Culprit(NamedTuple):
    kind: CulpritKind
    name: str = ""
    # The passes whose removal cures the failure.
    passes: tuple[str, ...] = ()
    # The verdict at each level, up to the one that the failure was seen at.
    levels: Mapping[str, Verdict] = {}
    # Whether the first level is free of this failure.
    needs_optimisation: bool = False

    def __str__(self) -> str:
        """Put it in words. Signatures and IDs are made of these, so they must not change."""
        if self.kind is CulpritKind.PASSES:
            return " + ".join(self.passes)
        if self.kind is CulpritKind.UNOPTIMISED:
            return f"no optimisation: {self.name}" if self.name else "no optimisation"
        return self.name
