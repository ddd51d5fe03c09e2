"""Telling which failures have one cause, and naming it."""

import hashlib
import re
from enum import StrEnum
from typing import NamedTuple

from neuri.abstract.outputs import OutputKind
from neuri.backends.base import Backend
from neuri.oracles.verdict import Aspect, Outcome, Verdict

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
PANICKED = "panicked at "
# What a process says when it gives up, as opposed to a bare signal.
_ABORT_MESSAGE = re.compile(
    rf"(Check failed|Assertion [`'\"]|LLVM ERROR|what\(\): |{PANICKED}(.*:\n)?).*"
)
# What glibc's allocator says when it finds its own records overwritten.
_DAMAGED_HEAP = re.compile(
    r"^((\w*alloc\w*|free|munmap_chunk|mremap_chunk|tcache_\w+|_int_\w+)\(\): "
    r"|corrupted (size|double-linked)|double free or corruption|Fatal glibc error: malloc)",
    re.M,
)
_WORDS_IN_ID = 5


class KnownBy(StrEnum):
    """What a finding is recognised by: its message, or else its symptom."""

    MESSAGE = "message"
    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"
    # One bug often gives wrong values at one size and a wrong shape at another.
    WRONG_RESULT = "wrong result"
    WRONG_DTYPE = "wrong dtype"
    WRONG_GRADIENT = "wrong gradient"
    WRONG_ALIASING = "wrong aliasing"
    WRONG_INPUT = "wrong input after the call"


def symptom_of(outcome: Outcome) -> KnownBy:
    if outcome.verdict is not Verdict.MISMATCH:
        return KnownBy.HANG if outcome.verdict is Verdict.TIMEOUT else KnownBy(outcome.verdict)
    if outcome.aspect is Aspect.ALIASING:
        return KnownBy.WRONG_ALIASING
    if outcome.output_kind is OutputKind.GRADIENT:
        return KnownBy.WRONG_GRADIENT
    if outcome.output_kind is OutputKind.INPUT_AFTER:
        return KnownBy.WRONG_INPUT
    return KnownBy.WRONG_DTYPE if outcome.aspect is Aspect.DTYPE else KnownBy.WRONG_RESULT


def normalize(text: str) -> str:
    """Take out of a message what differs from one model to the next."""
    for pattern, replacement in _INCIDENTAL:
        text = pattern.sub(replacement, text)
    return text[:_LONGEST].strip()


def _shows_damaged_heap(outcome: Outcome) -> bool:
    return outcome.verdict is Verdict.CRASH and bool(_DAMAGED_HEAP.search(outcome.message))


def _abort_message(outcome: Outcome) -> str:
    found = _ABORT_MESSAGE.search(outcome.message) if outcome.verdict is Verdict.CRASH else None
    return found[0].replace("\n", " ") if found else ""


def headline(backend: Backend, outcome: Outcome) -> str:
    """Return the line of the failure's message that says what is wrong."""
    if outcome.verdict is Verdict.ERROR:
        return backend.gist(outcome.message)
    first, said = outcome.message.partition("\n")[0], _abort_message(outcome)
    return f"{first}: {said}" if said else first


def message_of(backend: Backend, outcome: Outcome, former: bool = False) -> tuple[str, str] | None:
    """Return the normalised message and its origin, or None if the failure has no message.

    `former` asks for it as the first release made it.
    """
    if outcome.verdict is Verdict.ERROR:
        gist = (backend.former_gist if former else backend.gist)(outcome.message)
        if backend.dtype_names and not former:
            gist = re.sub(backend.dtype_names, "T", gist)
        return normalize(gist), backend.origin(outcome.stack)
    said = _abort_message(outcome)
    return (normalize(said), "") if said else None


def message_signature(backend: Backend, outcome: Outcome, former: bool = False) -> str | None:
    """Return the stage, the message and its origin as one text."""
    if not (message := message_of(backend, outcome, former)):
        return None
    text, origin = message
    where = f"in {outcome.stage}" if outcome.verdict is Verdict.ERROR else "crash"
    return f"{where}: {text} @ {origin}" if origin else f"{where}: {text}"


def same_failure(backend: Backend, failure: Outcome, other: Outcome) -> bool:
    """Whether `other` may be the same fault as `failure`.

    A wrong value is often a downstream symptom of a wrong shape or dtype, so it may turn into one.
    """
    if other.verdict is not failure.verdict:
        return False
    if failure.verdict is not Verdict.MISMATCH:
        return message_signature(backend, other) == message_signature(backend, failure)
    kinds = {
        (each.output_kind is OutputKind.GRADIENT, each.aspect is Aspect.ALIASING)
        for each in (failure, other)
    }
    keeps_dtype = failure.aspect is not Aspect.DTYPE or other.aspect is Aspect.DTYPE
    return len(kinds) == 1 and keeps_dtype


class Identity(NamedTuple):
    """What a finding's signature and ID are made from."""

    backend: Backend
    outcome: Outcome
    operators: tuple[str, ...] = ()
    # A failure with a message has one only where passes are at fault.
    cause: str = ""
    # What sets it apart from other bugs that have all of the above.
    details: tuple[str, ...] = ()

    @property
    def signature(self) -> str:
        details = f" with {', '.join(self.details)}" if self.details else ""
        return self._signature(former=False) + details

    @property
    def former_signatures(self) -> set[str]:
        """The signatures that earlier releases gave it."""
        found = {self._signature(former) for former in (False, True)}
        return found | {"crash (heap corruption)"} if _shows_damaged_heap(self.outcome) else found

    def _signature(self, former: bool) -> str:
        if message := message_signature(self.backend, self.outcome, former):
            return f"{message} ({self.cause})" if self.cause else message
        where = f" from {', '.join(sorted(self.operators))}" if self.operators else ""
        return f"{symptom_of(self.outcome)}{where} ({self.cause})"

    @property
    def id(self) -> str:
        """A readable name, which is the same in every run."""
        if message := message_signature(self.backend, self.outcome):
            gist = re.sub(r"^(in \w+|crash): (\w*(Error|Exception|Fail): )*", "", message)
            words = re.findall(r"[A-Za-z]{2,32}", gist)[:_WORDS_IN_ID]
        else:
            words = [name.rpartition(".")[2] for name in sorted(self.operators)[:4]]
            words = words or re.findall(r"\w+", self.cause)[:2]
        digest = hashlib.sha256(self.signature.encode()).hexdigest()[:6]
        parts = [self.backend.name, self.outcome.verdict, *words, digest]
        return re.sub(r"[^\w-]", "_", "-".join(parts), flags=re.A)
