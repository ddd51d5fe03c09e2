"""What a `repro.py` compares: only the arrays and aspects that its failure needs."""

import re
from typing import NamedTuple

import numpy as np

from neuri.abstract.intervals import BoundedValue
from neuri.abstract.outputs import OutputKind
from neuri.execution.job import Job
from neuri.formats.python.literals import literal
from neuri.oracles.base import Values
from neuri.oracles.compare import allowed
from neuri.oracles.verdict import Aspect, Outcome, Verdict

# A script's messages hold a name only if it means nothing to Python there.
_PLAIN_NAME = re.compile(r"[\w ./:-]{1,30}", re.ASCII)


class Check(NamedTuple):
    """The comparison of one returned array. Arrays and numbers are source text."""

    position: int
    name: str
    expected: str
    of_type: bool
    of_values: bool
    has_nonfinite: bool
    # One number for all elements, or one for each. With neither, the values must be equal.
    tolerance: str = ""
    tolerances: str = ""


def shown_name(label: str, position: int) -> str:
    return label if _PLAIN_NAME.fullmatch(label) else f"output {position}"


def _with_tolerance(check: Check, value: BoundedValue, is_wrong_by: float) -> Check:
    """Add a tolerance: one number where that still shows the bug, else one for each element."""
    if not check.of_values or value.exact or not (value.lo != value.hi).any():
        return check
    stored = value.stored().astype(np.float64)
    with np.errstate(all="ignore"):
        lo, hi = allowed(value)
        reach = np.maximum(stored - lo, hi - stored)
        reach = np.where(np.isfinite(reach) & value.determined(), reach, np.inf)
        reach = reach if value.special is None else np.where(value.special, 0.0, reach)
    if not reach.any():
        return check
    if reach.max() * 1.2 < is_wrong_by:
        return check._replace(tolerance=str(float(f"{reach.max() * 1.1:.1e}")))
    # Rounded up.
    return check._replace(tolerances=literal(np.asarray(reach * 1.000001, np.float32)))


def checks_of(job: Job, outcome: Outcome, outputs: Values) -> list[Check]:
    """List the comparisons: none for an exception, else of the wrong array, or of every output."""
    if outcome.verdict is Verdict.ERROR:
        return []
    known = {(OutputKind.RESULT, name): value for name, value in outputs.items()}
    wrong, returned = (outcome.output_kind, outcome.output), job.returned()
    value = known.get(wrong, outcome.expected)
    aspect, distance = None, np.inf
    if wrong in returned and value is not None:
        known, aspect, distance = {wrong: value}, outcome.aspect, outcome.distance
    checks = []
    for (kind, tensor), value in known.items():
        position = returned.index((kind, tensor))
        check = Check(
            position,
            shown_name(kind.label(tensor), position),
            literal(value.stored()),
            of_type=aspect is not Aspect.VALUES,
            of_values=aspect not in (Aspect.SHAPE, Aspect.DTYPE),
            has_nonfinite=value.special is not None or not np.isfinite(value.stored()).all(),
        )
        checks.append(_with_tolerance(check, value, distance))
    return checks
