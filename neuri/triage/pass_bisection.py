"""Finding the level, and then the pass, that brings a failure about."""

from collections.abc import Callable, Sequence

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import at_level
from neuri.oracles.verdict import FRONT_ENDS, Outcome, Verdict
from neuri.triage.culprit import Culprit, CulpritKind
from neuri.triage.signature import same_failure

# Beyond so many, the passes that must all be off say no more than their level does.
_MOST_PASSES = 3


def bisect_passes(
    passes: Sequence[str],
    outcome_without: Callable[[Sequence[str]], Outcome],
    is_same: Callable[[Outcome], bool],
) -> list[str]:
    """Return the passes whose removal cures the failure, or none.

    It looks for the last pass that the failure needs, since an earlier one only prepares it.
    Where two passes make the same mistake, both must be off. Another failure is another pass's.
    """
    found: list[str] = []
    if not passes or outcome_without(passes).verdict is not Verdict.PASS:
        return found
    while len(found) < _MOST_PASSES:
        right, wrong = 0, len(passes)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            if is_same(outcome_without([*found, *passes[middle:]])):
                wrong = middle
            else:
                right = middle
        found.append(passes[right])
        if not is_same(outcome_without(found)):
            return found
    return []


def find_culprit(
    spec: BackendSpec,
    failure: Outcome,
    outcome_on: Callable[[BackendSpec], Outcome],
    passes_at: Callable[[str], list[str]],
) -> Culprit:
    backend = create(spec)
    ladder = backend.levels[: backend.levels.index(backend.level) + 1]

    def is_same(outcome: Outcome) -> bool:
        return same_failure(backend, failure, outcome)

    # A back end may optimise in a stage that has a front end's name.
    if failure.stage in FRONT_ENDS and (
        len(ladder) == 1 or is_same(outcome_on(at_level(spec, ladder[0])))
    ):
        kind = CulpritKind.COMPONENT if backend.culprits else CulpritKind.UNOPTIMISED
        levels = dict.fromkeys(ladder, failure.verdict)
        return Culprit(kind, FRONT_ENDS[failure.stage], levels=levels)

    outcomes = {level: outcome_on(at_level(spec, level)) for level in ladder[:-1]}
    outcomes[ladder[-1]] = failure
    levels = {level: outcome.verdict for level, outcome in outcomes.items()}
    # A level that fails in another way has a bug of its own.
    first = next(level for level, outcome in outcomes.items() if is_same(outcome))
    # The failure needs whichever of the varied settings are left.
    setting = next(filter(None, map(backend.varied.get, spec.options)), "")
    if first == ladder[0] and first not in backend.culprits:
        kind = CulpritKind.COMPONENT if setting else CulpritKind.UNOPTIMISED
        return Culprit(kind, setting, levels=levels)
    passes = bisect_passes(
        passes_at(first), lambda off: outcome_on(at_level(spec, first, off)), is_same
    )
    if passes:
        return Culprit(CulpritKind.PASSES, "", tuple(passes), levels, needs_optimisation=True)
    name = setting or backend.culprits.get(first, f"level {first}")
    return Culprit(CulpritKind.COMPONENT, name, (), levels, needs_optimisation=first != ladder[0])
