"""Sharing a campaign's time among its back ends, by how lately each has shown new bugs."""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field

# No back end falls below this part of an equal share.
_LEAST_SHARE = 0.25


@dataclass
class Record:
    """The worker time that one back end has had, and at which of its seconds it found a bug."""

    seconds: float = 0.0
    finds: list[float] = field(default_factory=list)

    def count_find(self) -> None:
        self.finds.append(self.seconds)

    def rate(self, more_seconds: float = 0.0) -> float:
        """Estimate new bugs per second from the later half of its time, since discovery slows.

        One bug is added, so that a back end that has had little time gets more.
        """
        half = (self.seconds + more_seconds) / 2
        return (len(self.finds) - bisect(self.finds, self.seconds / 2) + 1) / half


def next_back_end(records: Mapping[int, Record], promised: Mapping[int, float]) -> int:
    """Choose whose turn it is. `promised` has the seconds of the turns that are under way."""
    seconds = {at: record.seconds + promised.get(at, 0.0) for at, record in records.items()}
    least = min(seconds, key=seconds.__getitem__)
    if seconds[least] <= _LEAST_SHARE * sum(seconds.values()) / len(seconds):
        return least
    return max(records, key=lambda at: records[at].rate(promised.get(at, 0.0)))
