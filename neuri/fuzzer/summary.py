"""Counts of what a campaign has done, and `summary.json`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from neuri.errors import UsageError
from neuri.files import read_json, write_json
from neuri.fuzzer.batches import BatchResult
from neuri.fuzzer.events import PHASES
from neuri.oracles.verdict import Verdict

FORMAT = 1
SUMMARY = "summary.json"


@dataclass
class Summary:
    seconds: float = 0.0
    verdicts: Counter[str] = field(default_factory=Counter)
    ops: Counter[str] = field(default_factory=Counter)
    cpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The number at which a continued campaign starts, so that one seed still gives new tests.
    next_test: int = 0

    @property
    def tests(self) -> int:
        return self.verdicts.total()

    @property
    def judged(self) -> int:
        return self.tests - self.verdicts[Verdict.INVALID] - self.verdicts[Verdict.UNSUPPORTED]

    @property
    def failed(self) -> int:
        return sum(self.verdicts[verdict] for verdict in Verdict if verdict.is_bug)

    def count(self, result: BatchResult) -> None:
        for tested in result.tested:
            if tested.verdict is not None:
                self.verdicts[tested.verdict.value] += 1
                self.ops.update(tested.ops)
            self.next_test = max(self.next_test, tested.test + 1)
        for phase, seconds in result.cpu_seconds.items():
            self.cpu_seconds[phase] += seconds

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.seconds + other.seconds,
            self.verdicts + other.verdicts,
            self.ops + other.ops,
            {phase: self.cpu_seconds[phase] + other.cpu_seconds[phase] for phase in PHASES},
            max(self.next_test, other.next_test),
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
        }
        write_json(root / SUMMARY, document)

    @classmethod
    def load(cls, root: Path) -> "Summary":
        path = root / SUMMARY
        if not path.exists():
            return cls()
        document = read_json(path, FORMAT)
        try:
            return cls(
                float(document["seconds"]),
                Counter({name: int(count) for name, count in document["verdicts"].items()}),
                Counter({name: int(count) for name, count in document["ops"].items()}),
                {phase: float(document["cpu_seconds"][phase]) for phase in PHASES},
                int(document["next_test"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{path} is damaged ({error!r}); move it away to count afresh and keep the findings"
            ) from error
