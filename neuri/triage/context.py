"""What the steps of the triage pipeline share: the executor, the settings, and running a case."""

from dataclasses import dataclass, field

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
from neuri.backends.specs import with_shortcut
from neuri.execution.executor import Executor
from neuri.oracles.base import Values
from neuri.oracles.verdict import Outcome, Verdict
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.finding_keys import FindingKeys, finding_of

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
    # The findings that the report has already.
    keys: FindingKeys = field(default_factory=dict)
    allows_shortcut: bool = True
    # Whether each run gets a process of its own, since one model can make the next fail.
    isolates: bool = False

    def finding_of(self, found: Diagnosis) -> str | None:
        return finding_of(found, self.keys)

    def expected(self, found: Diagnosis, case: Case) -> Values:
        return self.executor.expected(found.spec, case)

    def run_once(
        self, found: Diagnosis, spec: BackendSpec, case: Case, fresh: bool = False
    ) -> Outcome:
        """Run and judge a case, with the care that the failure under study calls for."""
        spec = with_shortcut(spec) if found.takes_shortcut and not fresh else spec
        timeout = short_timeout(self.executor) if found.hangs else None
        if found.earlier or found.later:
            return self.executor.run_in_turn(spec, found.in_turn(case), timeout)
        # What crashes one model may leave damage behind in another that seems to pass.
        fresh |= self.isolates or found.outcome.verdict is Verdict.CRASH
        return self.executor.run_and_judge(spec, case, fresh, timeout)

    def run(self, found: Diagnosis, spec: BackendSpec, case: Case) -> Outcome:
        """As `run_once`, and again while it passes if the failure is flaky."""
        for _ in range(tries_for(found)):
            if (outcome := self.run_once(found, spec, case)).verdict.is_bug:
                break
        return outcome
