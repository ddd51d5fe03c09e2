"""Finding the level, and then the pass, that brings a failure about."""

from collections.abc import Callable, Sequence

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import at_level
from neuri.oracles.verdict import FRONT_ENDS, Outcome, Verdict
from neuri.triage.culprit import Culprit, CulpritKind

# Beyond so many, the passes that must all be off say no more than their level does.
_MOST_PASSES = 3


def bisect_passes(
    passes: Sequence[str], verdict_without: Callable[[Sequence[str]], Verdict]
) -> list[str]:
    """Return the passes whose removal cures the failure, or none.

    It looks for the last pass that the failure needs, since an earlier one only prepares it.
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
) -> Culprit:
    backend = create(spec)
    ladder = backend.levels[: backend.levels.index(backend.level) + 1]
    if failure.stage in FRONT_ENDS:
        kind = CulpritKind.COMPONENT if backend.culprits else CulpritKind.UNOPTIMISED
        levels = dict.fromkeys(ladder, failure.verdict)
        return Culprit(kind, FRONT_ENDS[failure.stage], levels=levels)
    levels = {level: verdict_on(at_level(spec, level)) for level in ladder[:-1]}
    levels[ladder[-1]] = failure.verdict
    # A level that fails in another way has a bug of its own.
    first = next(level for level, verdict in levels.items() if verdict is failure.verdict)
    # The failure needs whichever of the varied settings are left.
    setting = next(filter(None, map(backend.varied.get, spec.options)), "")
    if first == ladder[0] and first not in backend.culprits:
        kind = CulpritKind.COMPONENT if setting else CulpritKind.UNOPTIMISED
        return Culprit(kind, setting, levels=levels)
    if passes := bisect_passes(
        passes_at(first), lambda off: verdict_on(at_level(spec, first, off))
    ):
        return Culprit(CulpritKind.PASSES, passes=tuple(passes), levels=levels)
    name = setting or backend.culprits.get(first, f"level {first}")
    return Culprit(CulpritKind.COMPONENT, name, levels=levels)
