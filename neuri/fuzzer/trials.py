"""What a worker does with a batch: generate, run, judge, and look into each failure."""

import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.abstract.intervals import Value
from neuri.abstract.usage import Usage
from neuri.analysis.gaps import GapFinder
from neuri.analysis.locate import locate
from neuri.backends.base import BackendSpec
from neuri.backends.monitor import Monitor, pack
from neuri.backends.registry import create
from neuri.backends.runner import Job, Runner
from neuri.errors import UsageError
from neuri.formats.folder import save_test
from neuri.fuzzer.events import PHASES, Attempt, Failure, Spent, Tested, onnx_types
from neuri.fuzzer.plans import Plan
from neuri.fuzzer.signature import finding_id
from neuri.generators.builder import Generated
from neuri.generators.search import GaveUp
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.ops import CATALOGUE
from neuri.oracles.compare import judge
from neuri.oracles.verdict import Outcome, Verdict

# Taking turns test by test, the generator and the compiler evict each other from the processor's
# caches, and a test takes half as long again.
_MADE_AHEAD = 256


@dataclass(frozen=True)
class Batch:
    plan: Plan
    # The back end under test, then any second one.
    specs: tuple[BackendSpec, ...]
    indexes: range = range(0)
    gaps: tuple[Usage, ...] = ()
    # IDs of the findings that have all the examples they need.
    familiar: frozenset[str] = frozenset()
    save_to: Path | None = None


class _Made(NamedTuple):
    """A test that is ready for its turn."""

    generated: Generated
    job: Job
    # A packed Attempt for each back end.
    attempts: list[bytes]


def _failure(seed: int, spec: BackendSpec, case: Case, outcome: Outcome) -> Failure:
    node = case.graph.producer(outcome.output)
    return Failure(seed, spec, outcome, case, CATALOGUE[node.op].onnx if node else "")


@lru_cache(maxsize=1)
def _space(settings: Settings, backend: str) -> Space:
    return Space(settings, backend)


class _Trials:
    def __init__(self, monitor: Monitor, batch: Batch) -> None:
        self._monitor = monitor
        self._batch = batch
        self._runners = [Runner(create(spec), monitor) for spec in batch.specs]
        self._space = _space(batch.plan.settings, self._runners[0].backend.name)
        self._space.avoid(batch.gaps)
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._mark = time.process_time()
        self._index = self._reported = -1

    def _charge(self, phase: str) -> None:
        before, self._mark = self._mark, time.process_time()
        self._seconds[phase] += self._mark - before

    def _spent(self) -> tuple[float, ...]:
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return tuple(seconds.values())

    def _report(
        self, verdict: Verdict | None, ops: tuple[str, ...] = (), reason: str = "", *also: Failure
    ) -> None:
        self._monitor.emit(Tested(self._index, verdict, ops, reason, self._spent()), *also)
        self._reported = self._index

    def make(self, index: int) -> _Made | str | None:
        """Return the test, or why it cannot be made, or None if the plan has no such test."""
        self._monitor.begin("generate")
        self._monitor.hold(pack(index))
        try:
            if generated := self._batch.plan.make(index, self._space):
                case = generated.case
                attempts = [pack(Attempt(index, spec, case)) for spec in self._batch.specs]
                return _Made(generated, Job.of(case), attempts)
        except GaveUp as error:
            return str(error)
        except UsageError:
            raise
        except Exception:
            return traceback.format_exc()
        return None

    def run(self, index: int, made: _Made | str | None) -> None:
        self._index = index
        if not isinstance(made, _Made):
            return self._report(None if made is None else Verdict.INVALID, reason=made or "")
        try:
            self._test(made)
        except UsageError:
            raise
        except Exception:
            if self._reported == index:
                raise
            self._report(Verdict.INVALID, reason=traceback.format_exc())

    def _test(self, made: _Made) -> None:
        batch, index, (case, values) = self._batch, self._index, made.generated
        self._monitor.begin("oracle")
        for runner, attempt in zip(self._runners, made.attempts, strict=True):
            is_first = runner is self._runners[0]
            self._monitor.hold(attempt)
            if batch.save_to and is_first:
                save_test(batch.save_to / f"{index:06d}-{batch.plan.seed(index)}", case, values)
            self._charge("generate")
            result = runner.run(made.job)
            self._charge("backend")
            outcome = judge(result, case.graph, values)
            self._charge("oracle")
            if outcome.verdict.is_bug:
                failure = _failure(batch.plan.seed(index), runner.backend.spec, case, outcome)
                self._report(outcome.verdict, onnx_types(case), "", failure)
                self._triage(runner, failure, values)
            elif outcome.verdict is Verdict.UNSUPPORTED and is_first:
                reason = runner.backend.gist(outcome.message)
                self._report(outcome.verdict, onnx_types(case), reason)
                self._learn(runner, outcome, case, values)
            else:
                continue
            self._charge("triage")
            return self._monitor.emit(Spent(self._spent()))
        return self._report(Verdict.PASS, onnx_types(case))

    def _prepare(self, runner: Runner, case: Case) -> Job:
        """Each further run has a timeout of its own, and is the finding if it kills the worker."""
        self._monitor.begin("oracle")
        self._monitor.hold(pack(Attempt(self._index, runner.backend.spec, case)))
        return Job.of(case)

    def _examine(self, runner: Runner, values: Mapping[str, Value], case: Case) -> Outcome:
        return judge(runner.run(self._prepare(runner, case)), case.graph, values)

    def _triage(self, runner: Runner, failure: Failure, values: Mapping[str, Value]) -> None:
        case, outcome = failure.case, failure.outcome
        # An error's message identifies it, but a mismatch is known by the node where it starts.
        is_repeat = outcome.verdict is Verdict.ERROR and finding_id(failure) in self._batch.familiar
        if len(case.graph.nodes) > 1 and not is_repeat:
            located = locate(case, outcome, partial(self._examine, runner, values))
            self._monitor.emit(_failure(failure.seed, failure.spec, *located))

    def _learn(
        self, runner: Runner, outcome: Outcome, case: Case, values: Mapping[str, Value]
    ) -> None:
        def attempt(probe: Case) -> Outcome | None:
            return runner.probe(self._prepare(runner, probe), outcome.stage)

        if gap := GapFinder(attempt, self._space.lacks).find(case, values, outcome.message):
            self._space.avoid([gap.usage])
            self._monitor.emit(gap)


def run_trials(monitor: Monitor, batch: Batch) -> None:
    trials = _Trials(monitor, batch)
    for start in range(0, len(batch.indexes), _MADE_AHEAD):
        indexes = batch.indexes[start : start + _MADE_AHEAD]
        for index, made in [(index, trials.make(index)) for index in indexes]:
            trials.run(index, made)


def run_cuts(monitor: Monitor, attempt: Attempt) -> None:
    """Run the graph up to each node in turn, to meet a crash at the first node that has it."""
    runner = Runner(create(attempt.spec), monitor)
    for node in attempt.case.graph.nodes:
        monitor.begin("oracle")
        cut = attempt.case.computing(node.outputs)
        monitor.hold(pack(attempt._replace(case=cut)))
        runner.run(Job.of(cut))
