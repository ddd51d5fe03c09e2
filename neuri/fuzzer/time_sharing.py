"""Sharing a campaign's time among its back ends, by how lately each has shown new bugs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from neuri.triage.cause import Cause

# No back end falls below this part of an equal share.
_LEAST_SHARE = 0.25
# Messages that agree in so many characters are alike.
_MESSAGE_START = 50


class _Find(NamedTuple):
    # At which of its back end's seconds it came.
    seconds: float
    cause: Cause
    # The estimated chance that its root cause is new.
    novelty: float


def _are_alike(one: Cause, other: Cause) -> bool:
    same_message = one.message and one.message[:_MESSAGE_START] == other.message[:_MESSAGE_START]
    shares_operator = not set(one.operators).isdisjoint(other.operators)
    return one.passes == other.passes and bool(shares_operator or same_message)


@dataclass
class Record:
    """The worker time that one back end has had, and the bugs that it has found in it."""

    seconds: float = 0.0
    finds: list[_Find] = field(default_factory=list)

    def count_find(self, cause: Cause) -> None:
        """Count a new finding, for less the more earlier ones it is like.

        One root cause may give many findings, which must not draw the time to their back end.
        """
        alike = sum(_are_alike(cause, earlier.cause) for earlier in self.finds)
        self.finds.append(_Find(self.seconds, cause, 1 / (1 + alike)))

    def rate(self, more_seconds: float = 0.0) -> float:
        """Estimate new bugs per second from the later half of its time, since discovery slows.

        One bug is added, so that a back end that has had little time gets more.
        """
        recent = sum(find.novelty for find in self.finds if find.seconds > self.seconds / 2)
        return (recent + 1) / ((self.seconds + more_seconds) / 2)


def next_back_end(records: Mapping[int, Record], promised: Mapping[int, float]) -> int:
    """Choose whose turn it is. `promised` has the seconds of the turns that are under way."""
    seconds = {at: record.seconds + promised.get(at, 0.0) for at, record in records.items()}
    least = min(seconds, key=seconds.__getitem__)
    if seconds[least] <= _LEAST_SHARE * sum(seconds.values()) / len(seconds):
        return least
    return max(records, key=lambda at: records[at].rate(promised.get(at, 0.0)))
