"""Finding the level, and then the pass, that brings a failure about."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from neuri.backends.base import BackendSpec
from neuri.backends.registry import at_level, create
from neuri.oracles.verdict import Outcome, Verdict

UNOPTIMISED = "no optimisation"
FRONT_ENDS = {"export": "exporter", "import": "importer", "convert": "converter"}
# Beyond so many, the passes that must all be off say no more than their level does.
_MOST_PASSES = 3


class Blame(NamedTuple):
    culprit: str
    # The verdict at each level, up to the one that the failure was seen at.
    levels: dict[str, str]
    # The passes whose removal cures it, where the culprit is such.
    passes: tuple[str, ...] = ()


# When the allocator notices a stray write is chance, so no level or pass is cleared by passing.
HEAP = Blame("heap corruption", {})


def _curing(
    passes: Sequence[str], verdict_without: Callable[[Sequence[str]], Verdict]
) -> list[str]:
    """Bisect for the last pass that the failure needs, since an earlier one only prepares it.

    Where two passes make the same mistake, both must be off.
    """
    found: list[str] = []
    if not passes or verdict_without(passes) is not Verdict.PASS:
        return found
    while len(found) < _MOST_PASSES:
        right, wrong = 0, len(passes)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            if verdict_without([*found, *passes[middle:]]).is_bug:
                wrong = middle
            else:
                right = middle
        found.append(passes[right])
        if verdict_without(found) is Verdict.PASS:
            return found
    return []


def find_culprit(
    spec: BackendSpec,
    failure: Outcome,
    verdict_on: Callable[[BackendSpec], Verdict],
    passes_at: Callable[[str], list[str]],
) -> Blame:
    backend = create(spec)
    ladder = backend.levels[: backend.levels.index(backend.level) + 1]
    if failure.stage in FRONT_ENDS:
        levels = dict.fromkeys(ladder, failure.verdict.value)
        is_first = not backend.culprits
        return Blame(f"{UNOPTIMISED}: " * is_first + FRONT_ENDS[failure.stage], levels)
    verdicts = {level: verdict_on(at_level(spec, level)) for level in ladder[:-1]}
    verdicts[ladder[-1]] = failure.verdict
    levels = {level: verdict.value for level, verdict in verdicts.items()}
    # A level that fails in another way has a bug of its own.
    first = next(level for level, verdict in verdicts.items() if verdict is failure.verdict)
    # What is left of the varied settings, the failure needs.
    setting = next(filter(None, map(backend.varied.get, spec.options)), None)
    if first == ladder[0] and first not in backend.culprits:
        return Blame(setting or UNOPTIMISED, levels)
    passes = _curing(passes_at(first), lambda off: verdict_on(at_level(spec, first, off)))
    culprit = " + ".join(passes) or setting or backend.culprits.get(first, f"level {first}")
    return Blame(culprit, levels, tuple(passes))
