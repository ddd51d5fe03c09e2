"""What the steps of the triage pipeline share: the executor, the settings, and running a case."""

from collections.abc import Callable
from dataclasses import dataclass

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
from neuri.backends.specs import with_shortcut
from neuri.execution.executor import Executor
from neuri.oracles.verdict import Outcome
from neuri.triage.diagnosis import Diagnosis

# A flaky failure gets so many chances wherever it is tried.
_FLAKY_TRIES = 6
# While a hang is examined, a run gets this share of the timeout, and at least so many seconds.
_HANG_SHARE, _HANG_LEAST = 0.05, 2.0


class PartlyDone(Exception):
    """The sandbox was stopped during a step, which had got as far as `diagnosis`."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis


def short_timeout(executor: Executor) -> float:
    whole = executor.sandbox.timeout
    return min(whole, max(whole * _HANG_SHARE, _HANG_LEAST))


def tries_for(found: Diagnosis) -> int:
    return _FLAKY_TRIES if found.is_flaky else 1


@dataclass(frozen=True)
class Context:
    executor: Executor
    # Without `reduce`, a case is reduced only to name its operators, and is saved whole.
    reduce: bool = True
    reduce_seconds: float | None = None
    # Whether the report has a finding of that ID already.
    is_saved: Callable[[str], bool] = lambda identifier: False
    allows_shortcut: bool = True

    def run_once(
        self, found: Diagnosis, spec: BackendSpec, case: Case, fresh: bool = False
    ) -> Outcome:
        """Run and judge a case, with the care that the failure under study calls for."""
        spec = with_shortcut(spec) if found.takes_shortcut and not fresh else spec
        timeout = short_timeout(self.executor) if found.hangs else None
        # A case that corrupts the heap can bring down a later one, so each gets its own process.
        return self.executor.run_and_judge(spec, case, fresh or found.corrupts_heap, timeout)

    def run(self, found: Diagnosis, spec: BackendSpec, case: Case) -> Outcome:
        """As `run_once`, and again while it passes if the failure is flaky."""
        for _ in range(tries_for(found)):
            if (outcome := self.run_once(found, spec, case)).verdict.is_bug:
                break
        return outcome
