"""Counts of what a campaign has done, and `summary.json`."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from neuri.errors import UsageError
from neuri.oracles.verdict import Verdict
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import read_json, safe_join

FORMAT = 1
# What CPU time is counted under.
PHASES = ("generate", "oracle", "backend", "triage")
SUMMARY = "summary.json"
_MOST_SAMPLES = 240


def clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def _thinned(samples: list[list[float]], step: float) -> list[list[float]]:
    kept = samples[:1]
    for sample in samples[1:]:
        if sample[0] - kept[-1][0] >= step or sample is samples[-1]:
            kept.append(sample)
    return kept


@dataclass
class Summary:
    seconds: float = 0.0
    verdicts: Counter[str] = field(default_factory=Counter)
    ops: Counter[str] = field(default_factory=Counter)
    cpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The number at which a continued campaign starts, so that one seed still gives new tests.
    next_test: int = 0
    # Samples of [seconds, tests, CPU seconds of triage, all CPU seconds] so far.
    timeline: list[list[float]] = field(default_factory=list)
    # The operators that the generator could draw, seen or not.
    offered: frozenset[str] = frozenset()
    # The failures that were known bugs when they were hit.
    known_hits: int = 0
    # The tests that passed by compiling, for a machine other than this.
    compiled_only: int = 0

    @property
    def tests(self) -> int:
        return self.verdicts.total()

    @property
    def judged(self) -> int:
        return self.tests - self.verdicts[Verdict.INVALID] - self.verdicts[Verdict.UNSUPPORTED]

    @property
    def failed(self) -> int:
        return sum(self.verdicts[verdict] for verdict in Verdict if verdict.is_bug)

    def _now(self) -> list[float]:
        spent = self.cpu_seconds
        return [self.seconds, self.tests, spent["triage"], sum(spent.values())]

    def sample(self) -> None:
        """The samples thin out as the run grows."""
        step = self.seconds / _MOST_SAMPLES
        self.timeline = _thinned([*self.timeline, self._now()], step)

    def __add__(self, other: "Summary") -> "Summary":
        later = [[*map(sum, zip(self._now(), sample, strict=True))] for sample in other.timeline]
        return Summary(
            self.seconds + other.seconds,
            self.verdicts + other.verdicts,
            self.ops + other.ops,
            {phase: self.cpu_seconds[phase] + other.cpu_seconds[phase] for phase in PHASES},
            max(self.next_test, other.next_test),
            _thinned(self.timeline + later, (self.seconds + other.seconds) / _MOST_SAMPLES),
            self.offered | other.offered,
            self.known_hits + other.known_hits,
            self.compiled_only + other.compiled_only,
        )

    def save(self, root: Path) -> None:
        document = {
            "format": FORMAT,
            "tests": self.tests,
            "seconds": round(self.seconds, 3),
            "verdicts": {verdict.value: self.verdicts[verdict] for verdict in Verdict},
            "ops": dict(sorted(self.ops.items())),
            "cpu_seconds": {phase: round(spent, 4) for phase, spent in self.cpu_seconds.items()},
            "next_test": self.next_test,
            "known_hits": self.known_hits,
            "compiled_only": self.compiled_only,
            "unseen_ops": sorted(self.offered - self.ops.keys()),
            "timeline": [[round(number, 2) for number in sample] for sample in self.timeline],
        }
        write_json(root / SUMMARY, document)

    @classmethod
    def load(cls, root: Path) -> "Summary":
        path = safe_join(root, SUMMARY)
        if not path.exists():
            return cls()
        document = read_json(path, FORMAT)
        try:
            summary = cls(
                float(document["seconds"]),
                Counter({name: int(count) for name, count in document["verdicts"].items()}),
                Counter({name: int(count) for name, count in document["ops"].items()}),
                {phase: float(document["cpu_seconds"][phase]) for phase in PHASES},
                int(document["next_test"]),
                [[*map(float, (a, b, c, d))] for a, b, c, d in document.get("timeline", ())],
                frozenset(map(str, [*document["ops"], *document.get("unseen_ops", ())])),
                int(document.get("known_hits", 0)),
                int(document.get("compiled_only", 0)),
            )
            numbers = [*summary._now(), *chain(*summary.timeline), summary.next_test]
            numbers += [*summary.verdicts.values(), *summary.ops.values()]
            if not all(0 <= number < sys.maxsize for number in numbers):
                raise ValueError("a count is out of range")
            return summary
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{path} is damaged ({error!r}); move it away to count afresh and keep the findings"
            ) from error
