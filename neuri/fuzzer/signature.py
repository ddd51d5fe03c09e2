"""Telling which failures are the same finding."""

import hashlib
import re

from neuri.backends.jobs import AFTERWARDS, GRADIENT
from neuri.backends.registry import create
from neuri.fuzzer.events import Failure
from neuri.oracles.verdict import Verdict

# What differs from one model to the next, in the order in which it is taken out.
_INCIDENTAL = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(/[\w.+-]+)+/", ""),
        (r"0x[0-9a-fA-F]+", "#"),
        (r"\b(u?int|b?float)\d+(x\d+|_t)?\b|\b(float|double|bool|boolean|half|MLFloat16)\b", "T"),
        (r"'[^'\s]*\d[^'\s]*'|\"[^\"\s]*\d[^\"\s]*\"|\b([xcvn]\d+\w*|lv\d*|gv\d*)\b", "#"),
        (r"-?\d+(\.\d+)?(e[-+]?\d+)?", "#"),
        (r"T\.T\(#\)", "#"),
        (r"#(\s*[,x]\s*#)+,?|#,(?=\))", "#"),
        (r"\[\]", "[#]"),
        (r"\(\)", "(#)"),
        (r"\{\}", "{#}"),
        (r"\s+", " "),
    )
]
_LONGEST = 240


def scrub(text: str) -> str:
    for pattern, replacement in _INCIDENTAL:
        text = pattern.sub(replacement, text)
    return text[:_LONGEST].strip()


def signature(failure: Failure) -> str:
    outcome = failure.outcome
    if outcome.verdict is Verdict.MISMATCH:
        what = " of a gradient" * outcome.output.startswith(GRADIENT)
        what += " of an input afterwards" * outcome.output.endswith(AFTERWARDS)
        return f"wrong {outcome.aspect}{what} from {failure.operator}"
    if outcome.verdict is Verdict.ERROR:
        return f"in {outcome.stage}: {scrub(create(failure.spec).gist(outcome.message))}"
    where = f" at {failure.operator}" if failure.operator else ""
    if outcome.verdict is Verdict.TIMEOUT:
        return f"hang in {outcome.stage}"
    return f"{outcome.message.splitlines()[0]} in {outcome.stage}{where}"


def finding_id(failure: Failure) -> str:
    """Readable, and the same in every run."""
    backend, outcome = create(failure.spec).name, failure.outcome
    located = outcome.verdict in (Verdict.MISMATCH, Verdict.CRASH) and failure.operator
    digest = hashlib.sha256(signature(failure).encode()).hexdigest()[:6]
    parts = (backend, outcome.verdict, failure.operator if located else outcome.stage, digest)
    return re.sub(r"[^\w-]", "_", "-".join(parts))
