"""Counts of what a campaign has done, and `summary.json`."""

import logging
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from neuri.errors import UsageError
from neuri.oracles.verdict import Verdict
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import Amount, Count, read_json, safe_join, typed

FORMAT = 1
# What CPU time is counted under.
PHASES = ("generate", "oracle", "backend", "triage")
SUMMARY = "summary.json"
_MOST_SAMPLES = 240


class Sample(NamedTuple):
    """A campaign's totals at one moment."""

    seconds: Amount
    tests: Amount
    triage_cpu_seconds: Amount
    cpu_seconds: Amount


class _StoredBackend(Struct, kw_only=True):
    version: str = ""
    tests: Count = 0
    verdicts: dict[str, Count]
    cpu_seconds: dict[str, Amount]
    sampled: Count = 0
    passes: dict[str, Count] = {}


class _SummaryFile(Struct, kw_only=True):
    format: int = FORMAT
    tests: Count = 0
    seconds: Amount
    verdicts: dict[str, Count]
    ops: dict[str, Count]
    cpu_seconds: dict[str, Amount]
    next_test: Count
    known_hits: Count = 0
    compiled_only: Count = 0
    unseen_ops: list[str] = []
    timeline: list[Sample] = []
    backends: dict[str, _StoredBackend] = {}


def clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def _thinned(samples: list[Sample], step: float) -> list[Sample]:
    kept = samples[:1]
    for sample in samples[1:]:
        if sample.seconds - kept[-1].seconds >= step or sample is samples[-1]:
            kept.append(sample)
    return kept


def _by_phase(seconds: Mapping[str, float]) -> dict[str, float]:
    return {phase: round(seconds.get(phase, 0.0), 4) for phase in PHASES}


def _by_verdict(counts: Counter[str]) -> dict[str, int]:
    return {verdict.value: counts[verdict] for verdict in Verdict}


@dataclass
class BackendCounts:
    """One back end's part of a campaign."""

    # The one that was fuzzed last.
    version: str = ""
    verdicts: Counter[str] = field(default_factory=Counter)
    cpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The tests whose passes were looked at, and how many of those each pass changed.
    sampled: int = 0
    passes: dict[str, int] = field(default_factory=dict)

    @property
    def tests(self) -> int:
        return self.verdicts.total()

    @property
    def unreached(self) -> list[str]:
        return [name for name, count in self.passes.items() if not count]

    def count_sample(self, passes: Iterable[str]) -> None:
        self.sampled += 1
        for name in passes:
            self.passes[name] = self.passes.get(name, 0) + 1

    def add(self, verdicts: Iterable[Verdict | None], cpu_seconds: Mapping[str, float]) -> None:
        self.verdicts.update(verdict.value for verdict in verdicts if verdict)
        for phase, seconds in cpu_seconds.items():
            self.cpu_seconds[phase] += seconds

    def __add__(self, other: "BackendCounts") -> "BackendCounts":
        spent = {phase: self.cpu_seconds[phase] + other.cpu_seconds[phase] for phase in PHASES}
        names = self.passes | other.passes
        return BackendCounts(
            other.version or self.version,
            self.verdicts + other.verdicts,
            spent,
            self.sampled + other.sampled,
            {name: self.passes.get(name, 0) + other.passes.get(name, 0) for name in names},
        )


@dataclass
class Summary:
    seconds: float = 0.0
    verdicts: Counter[str] = field(default_factory=Counter)
    ops: Counter[str] = field(default_factory=Counter)
    cpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The number at which a continued campaign starts, so that one seed still gives new tests.
    next_test: int = 0
    timeline: list[Sample] = field(default_factory=list)
    # The operators that the generator could draw, seen or not.
    offered: frozenset[str] = frozenset()
    # The failures that were known bugs when they were hit.
    known_hits: int = 0
    # The tests that passed by compiling, for a machine other than this.
    compiled_only: int = 0
    # By name. What an earlier release counted is in the totals alone.
    backends: dict[str, BackendCounts] = field(default_factory=dict)

    @property
    def tests(self) -> int:
        return self.verdicts.total()

    @property
    def judged(self) -> int:
        return self.tests - self.verdicts[Verdict.INVALID] - self.verdicts[Verdict.UNSUPPORTED]

    @property
    def failed(self) -> int:
        return sum(self.verdicts[verdict] for verdict in Verdict if verdict.is_bug)

    def _now(self) -> Sample:
        spent = self.cpu_seconds
        return Sample(self.seconds, self.tests, spent["triage"], sum(spent.values()))

    def sample(self) -> None:
        """Add the present to the timeline, which thins out as the run grows."""
        step = self.seconds / _MOST_SAMPLES
        self.timeline = _thinned([*self.timeline, self._now()], step)

    def __add__(self, other: "Summary") -> "Summary":
        later = [Sample(*map(operator.add, self._now(), sample)) for sample in other.timeline]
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
            {
                name: self.backends.get(name, BackendCounts())
                + other.backends.get(name, BackendCounts())
                for name in self.backends | other.backends
            },
        )

    def save(self, root: Path) -> None:
        stored = _SummaryFile(
            tests=self.tests,
            seconds=round(self.seconds, 3),
            verdicts=_by_verdict(self.verdicts),
            ops=dict(sorted(self.ops.items())),
            cpu_seconds=_by_phase(self.cpu_seconds),
            next_test=self.next_test,
            known_hits=self.known_hits,
            compiled_only=self.compiled_only,
            unseen_ops=sorted(self.offered - self.ops.keys()),
            timeline=[Sample(*[round(number, 2) for number in each]) for each in self.timeline],
            backends={
                name: _StoredBackend(
                    version=counts.version,
                    tests=counts.tests,
                    verdicts=_by_verdict(counts.verdicts),
                    cpu_seconds=_by_phase(counts.cpu_seconds),
                    sampled=counts.sampled,
                    passes=dict(sorted(counts.passes.items(), key=operator.itemgetter(1))),
                )
                for name, counts in self.backends.items()
            },
        )
        write_json(root / SUMMARY, stored, is_synced=True)

    @classmethod
    def load(cls, root: Path) -> "Summary":
        path = safe_join(root, SUMMARY)
        if not path.exists():
            return cls()
        if not path.stat().st_size:
            logging.getLogger("neuri").warning("%s is empty, so the counts start afresh", path)
            return cls()
        try:
            stored = typed(read_json(path, FORMAT), _SummaryFile, path)
        except UsageError as error:
            advice = "move it away to count afresh and keep the findings"
            raise UsageError(f"{error}; {advice}") from error
        return cls(
            stored.seconds,
            Counter(stored.verdicts),
            Counter(stored.ops),
            _by_phase(stored.cpu_seconds),
            stored.next_test,
            stored.timeline,
            frozenset([*stored.ops, *stored.unseen_ops]),
            stored.known_hits,
            stored.compiled_only,
            {
                name: BackendCounts(
                    each.version,
                    Counter(each.verdicts),
                    _by_phase(each.cpu_seconds),
                    each.sampled,
                    each.passes,
                )
                for name, each in stored.backends.items()
            },
        )
