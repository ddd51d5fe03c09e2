"""Telling which failures have one cause, and naming it."""

import hashlib
import re
from collections.abc import Sequence

from neuri.abstract.outputs import AFTERWARDS, GRADIENT
from neuri.backends.base import Backend
from neuri.oracles.verdict import Outcome, Verdict

# What differs from one model to the next, in the order in which it is taken out.
_INCIDENTAL = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(/[\w.+-]+)+/", ""),
        (r"tensor<[^<>]*>", "#"),
        (r"0x[0-9a-fA-F]+", "#"),
        (r"\b(u?int|b?float|[fi])\d+(x\d+|_t)?\b", "T"),
        (
            r"\b(float|double|bool|boolean|half|MLFloat16|((un)?signed )?(char|short|int|long))\b",
            "T",
        ),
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
# What a process says when it gives up, as opposed to a bare signal.
_LAST_WORDS = re.compile(r"(Check failed|Assertion [`'\"]|LLVM ERROR|what\(\): ).*")
# What glibc's allocator says when it finds its own records overwritten.
_DAMAGED_HEAP = re.compile(
    r"^((\w*alloc\w*|free|munmap_chunk|mremap_chunk|tcache_\w+|_int_\w+)\(\): "
    r"|corrupted (size|double-linked)|double free or corruption|Fatal glibc error: malloc)",
    re.M,
)
_WORDS_IN_ID = 5


def normalize(text: str) -> str:
    for pattern, replacement in _INCIDENTAL:
        text = pattern.sub(replacement, text)
    return text[:_LONGEST].strip()


def shows_damaged_heap(outcome: Outcome) -> bool:
    return outcome.verdict is Verdict.CRASH and bool(_DAMAGED_HEAP.search(outcome.message))


def summary_of(backend: Backend, outcome: Outcome) -> str:
    """The line of its message that matters."""
    if outcome.verdict is Verdict.ERROR:
        return backend.gist(outcome.message)
    said = _LAST_WORDS.search(outcome.message) if outcome.verdict is Verdict.CRASH else None
    return outcome.message.partition("\n")[0] + (f": {said[0]}" if said else "")


def message_signature(backend: Backend, outcome: Outcome) -> str | None:
    """The signature of a failure that says what went wrong: its message, and its origin."""
    if outcome.verdict is Verdict.ERROR:
        gist, origin = normalize(backend.gist(outcome.message)), backend.origin(outcome.stack)
        return f"in {outcome.stage}: {gist}" + f" @ {origin}" * bool(origin)
    said = _LAST_WORDS.search(outcome.message) if outcome.verdict is Verdict.CRASH else None
    return said and f"crash: {normalize(said[0])}"


def symptom_words(outcome: Outcome) -> str:
    """One bug often gives wrong values at one size and a wrong shape at another."""
    if outcome.verdict is not Verdict.MISMATCH:
        return "hang" if outcome.verdict is Verdict.TIMEOUT else outcome.verdict.value
    if outcome.output.startswith(GRADIENT):
        return "wrong gradient"
    if outcome.output.endswith(AFTERWARDS):
        return "wrong input after the call"
    return "wrong dtype" if outcome.aspect == "dtype" else "wrong result"


def signature(backend: Backend, outcome: Outcome, operators: Sequence[str], culprit: str) -> str:
    """A failure with a message needs a `culprit` only where passes are at fault."""
    if message := message_signature(backend, outcome):
        return message + f" ({culprit})" * bool(culprit)
    where = f" from {', '.join(sorted(operators))}" * bool(operators)
    return f"{symptom_words(outcome)}{where} ({culprit})"


def finding_id(backend: Backend, outcome: Outcome, operators: Sequence[str], culprit: str) -> str:
    """Readable, and the same in every run, since it is made from the signature alone."""
    text = signature(backend, outcome, operators, culprit)
    if message := message_signature(backend, outcome):
        gist = re.sub(r"^(in \w+|crash): (\w*(Error|Exception|Fail): )*", "", message)
        words = re.findall(r"[A-Za-z]{2,32}", gist)[:_WORDS_IN_ID]
    else:
        words = [name.removeprefix("core.") for name in sorted(operators)[:4]]
        words = words or re.findall(r"\w+", culprit)[:2]
    digest = hashlib.sha256(text.encode()).hexdigest()[:6]
    return re.sub(
        r"[^\w-]", "_", "-".join([backend.name, outcome.verdict, *words, digest]), flags=re.A
    )
