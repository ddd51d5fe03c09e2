"""What a worker does with a batch: generate, run, judge, and look into each failure."""

import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from neuri.abstract.graph import Case
from neuri.abstract.intervals import Value
from neuri.abstract.usage import Usage
from neuri.analysis.gaps import GapFinder
from neuri.analysis.locate import locate
from neuri.backends.base import BackendSpec
from neuri.backends.monitor import Monitor
from neuri.backends.registry import create
from neuri.backends.runner import Job, Runner
from neuri.errors import UsageError
from neuri.formats.folder import save_test
from neuri.fuzzer.events import PHASES, Attempt, Failure, Spent, Tested, onnx_types
from neuri.fuzzer.plans import Plan
from neuri.fuzzer.signature import finding_id
from neuri.generators.search import GaveUp
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.ops import CATALOGUE
from neuri.oracles.compare import judge
from neuri.oracles.verdict import Outcome, Verdict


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


def _operator(case: Case, outcome: Outcome) -> str:
    node = case.graph.producer(outcome.output)
    return CATALOGUE[node.op].onnx if node else ""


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

    def _report(self, verdict: Verdict | None, ops: tuple[str, ...] = (), reason: str = "") -> None:
        if self._reported != self._index:
            self._monitor.emit(Tested(self._index, verdict, ops, reason))
        self._reported = self._index

    def run(self, index: int) -> None:
        self._index = index
        self._monitor.begin("generate")
        try:
            self._test()
        except GaveUp as error:
            self._report(Verdict.INVALID, reason=str(error))
        except UsageError:
            raise
        except Exception:
            if self._reported == index:
                raise
            self._report(Verdict.INVALID, reason=traceback.format_exc())
        self._charge("triage" if self._monitor.stage != "generate" else "generate")
        self._monitor.emit(Spent(tuple(self._seconds.values())))
        self._seconds = dict.fromkeys(PHASES, 0.0)

    def _test(self) -> None:
        batch, index = self._batch, self._index
        generated = batch.plan.make(index, self._space)
        if generated is None:
            return self._report(None)
        case, values = generated
        job, seed = Job.of(case), batch.plan.seed(index)
        if batch.save_to:
            save_test(batch.save_to / f"{index:06d}-{seed}", case, values)
        for runner in self._runners:
            self._monitor.hold(Attempt(index, runner.backend.spec, case))
            self._charge("generate")
            result = runner.run(job)
            self._charge("backend")
            outcome = judge(result, case.graph, values)
            self._charge("oracle")
            is_first = runner is self._runners[0]
            if outcome.verdict.is_bug:
                self._report(outcome.verdict, onnx_types(case))
                return self._triage(
                    runner, Failure(seed, runner.backend.spec, outcome, case), values
                )
            if outcome.verdict is Verdict.UNSUPPORTED and is_first:
                self._report(
                    outcome.verdict, onnx_types(case), runner.backend.gist(outcome.message)
                )
                return self._learn(runner, outcome, case, values)
        return self._report(Verdict.PASS, onnx_types(case))

    def _prepare(self, runner: Runner, case: Case) -> Job:
        """Each further run has a timeout of its own, and is the finding if it kills the worker."""
        self._monitor.begin("oracle")
        self._monitor.hold(Attempt(self._index, runner.backend.spec, case))
        return Job.of(case)

    def _examine(self, runner: Runner, values: Mapping[str, Value], case: Case) -> Outcome:
        return judge(runner.run(self._prepare(runner, case)), case.graph, values)

    def _triage(self, runner: Runner, failure: Failure, values: Mapping[str, Value]) -> None:
        case, outcome = failure.case, failure.outcome
        self._monitor.emit(failure._replace(operator=_operator(case, outcome)))
        # An error's message identifies it, but a mismatch is known by the node where it starts.
        is_repeat = outcome.verdict is Verdict.ERROR and finding_id(failure) in self._batch.familiar
        if len(case.graph.nodes) > 1 and not is_repeat:
            case, outcome = locate(case, outcome, partial(self._examine, runner, values))
            located = Failure(failure.seed, failure.spec, outcome, case, _operator(case, outcome))
            self._monitor.emit(located)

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
    for index in batch.indexes:
        trials.run(index)


def run_cuts(monitor: Monitor, attempt: Attempt) -> None:
    """Run the graph up to each node in turn, so that a crash is seen at the first node that has it."""
    runner = Runner(create(attempt.spec), monitor)
    for node in attempt.case.graph.nodes:
        monitor.begin("oracle")
        cut = attempt.case.computing(node.outputs)
        monitor.hold(attempt._replace(case=cut))
        runner.run(Job.of(cut))
