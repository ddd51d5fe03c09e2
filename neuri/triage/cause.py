"""What a failure needs, as a value, and whether two such are one bug."""

from msgspec import Struct
from msgspec.structs import replace

from neuri.ops.siblings import family
from neuri.oracles.verdict import Verdict
from neuri.reduction.needs import MORE_OPERANDS
from neuri.triage.signature import KnownBy

# These have other causes than a wrong value has.
_APART = (KnownBy.WRONG_GRADIENT, KnownBy.WRONG_ALIASING, KnownBy.WRONG_DTYPE)
# Under a pass, models that share so many operators may each have one more, which reads a result.
_LEAST_SHARED = 3


class Cause(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    symptom: KnownBy
    # The passes whose removal cures it, or else a level, a setting, or "" for no optimisation.
    passes: tuple[str, ...] = ()
    component: str = ""
    # Empty if it does not depend on them.
    operators: tuple[str, ...] = ()
    # The names of its needs and conditions, sorted.
    needs: tuple[str, ...] = ()
    # The lowest rank at which it fails, if it needs nothing else.
    rank: int = 0
    # The normalised message, and the frame that raised it.
    message: str = ""
    origin: str = ""
    # Whether that message alone tells the place of the fault.
    is_message_enough: bool = False
    # The need that the compiler was shown to ignore.
    ignored: str = ""

    @property
    def verdict(self) -> Verdict:
        verdicts = {KnownBy.ERROR: Verdict.ERROR, KnownBy.CRASH: Verdict.CRASH}
        return (verdicts | {KnownBy.HANG: Verdict.TIMEOUT}).get(self.symptom, Verdict.MISMATCH)


def _families(cause: Cause, loosely: bool) -> set[str]:
    return {family(kind, loosely) for kind in cause.operators}


def _same_message(one: Cause, other: Cause) -> bool:
    """Whether they have one message from one place, or from the same mistake in two."""
    if not one.message or one.message != other.message:
        return False
    if one.is_message_enough or other.is_message_enough:
        return one.origin == other.origin
    shares_operator = not _families(one, True).isdisjoint(_families(other, True))
    return shares_operator or not set(one.needs).isdisjoint(other.needs)


def _same_needs(one: Cause, other: Cause) -> bool:
    """Whether one change cures both. A reduction may have left needs that only its model has."""
    fewer, more = sorted((set(one.needs), set(other.needs)), key=len)
    if not {one.ignored, other.ignored} <= fewer | {""}:
        # The other fails without the argument that this one ignores.
        return False
    same_rank = one.rank == other.rank or not (one.rank and other.rank)
    return same_rank and (fewer <= more if fewer else not more)


def _same_operators(one: Cause, other: Cause) -> bool:
    if set(one.operators) == set(other.operators):
        return True
    fewer, more = sorted((_families(each, bool(one.needs)) for each in (one, other)), key=len)
    # Which neighbours a stray write needs before it shows differs from model to model.
    both_crash = one.symptom is other.symptom is KnownBy.CRASH
    if fewer and (one.passes or both_crash):
        shared = fewer & more
        return shared == fewer or len(more) - 1 == len(shared) >= _LEAST_SHARED
    if fewer and fewer < more:
        # The larger model holds the smaller, and the same change cures both.
        return bool(one.needs)
    # Siblings must also fail alike.
    is_alike = one.symptom is other.symptom and (one.needs or one.message == other.message)
    return fewer == more and bool(is_alike)


def _are_other_errors(one: Cause, other: Cause) -> bool:
    """Whether two errors have other messages, and too little else in common."""
    if not (one.message and other.message) or one.message == other.message:
        return False
    if not (one.component or one.needs or other.needs):
        # An operator alone is no sign of one cause.
        return True
    return one.needs != other.needs and {*one.operators} != {*other.operators}


def _telling(cause: Cause) -> Cause:
    """Leave out the need for several operands, which nearly every bug of such an operator has."""
    return replace(cause, needs=tuple(need for need in cause.needs if need != MORE_OPERANDS.name))


def same_bug(one: Cause, other: Cause) -> bool:
    one, other = _telling(one), _telling(other)
    if one.passes != other.passes:
        return False
    if _same_message(one, other):
        return True
    symptoms = {one.symptom, other.symptom}
    if one.passes and symptoms == {KnownBy.CRASH} and not (one.message or other.message):
        return True
    # An error may be the echo of anything.
    is_apart = len(symptoms) > 1 and KnownBy.ERROR not in symptoms and symptoms & {*_APART}
    if is_apart or one.component != other.component or _are_other_errors(one, other):
        return False
    if not (one.operators and other.operators):
        return one == other
    return _same_needs(one, other) and _same_operators(one, other)
