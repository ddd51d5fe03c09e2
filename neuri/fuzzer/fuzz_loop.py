"""What a worker does with a batch: generate, run, judge, and learn from each refusal."""

import random
import resource
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import onnx

from neuri.abstract.graph import Case
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.tensor import Arrays
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.external.client import resolve
from neuri.execution.job import Job
from neuri.execution.judge import blame, examine
from neuri.execution.runner import Runner
from neuri.execution.sandbox.shared_state import SharedState, pack
from neuri.formats.storage.case_dir import Written, files_of_test
from neuri.fuzzer.case_sources import CaseSource
from neuri.fuzzer.events import Attempt, Coverage, CpuTime, SavedTest, TestResult
from neuri.generators.builder import Generated
from neuri.generators.context import GaveUp
from neuri.generators.features import features
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.generators.values.model_inputs import variations
from neuri.ops import kinds
from neuri.oracles.verdict import Outcome, Verdict
from neuri.report.summary import PHASES
from neuri.support.learn import GapFinder
from neuri.triage.failure import Failure

# Taking turns test by test, the generator and the compiler evict each other from the processor's
# caches, and a test takes half as long again.
_MADE_AHEAD = 256
_SAMPLED_EVERY = 40


@dataclass(frozen=True)
class Batch:
    plan: CaseSource
    # The back end under test, then any second one.
    specs: tuple[BackendSpec, ...]
    indexes: range = range(0)
    gaps: tuple[Usage, ...] = ()
    # Whether to return every test's files, to report what the tests cover, and to vary the first
    # back end's settings.
    keeps: bool = False
    steers: bool = False
    varies: bool = False


class PreparedTest(NamedTuple):
    """A test that is ready for its turn: for each back end, its Runner, Job and packed Attempt."""

    generated: Generated
    runners: list[Runner]
    jobs: list[Job]
    attempts: list[bytes]


@lru_cache(maxsize=1)
def _space(settings: Settings, backend: str) -> Space:
    return Space(settings, backend)


class _FuzzLoop:
    def __init__(self, state: SharedState, batch: Batch) -> None:
        self._state = state
        self._batch = batch
        self._runners = [Runner(create(spec), state) for spec in batch.specs]
        self._space = _space(batch.plan.settings, self._runners[0].backend.name)
        self._space.avoid(batch.gaps)
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._mark = _cpu_time()
        self._index = self._reported = -1
        self._random = random.Random(0)

    def _charge(self, phase: str) -> None:
        before, self._mark = self._mark, _cpu_time()
        self._seconds[phase] += self._mark - before

    def _spent(self) -> tuple[float, ...]:
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return tuple(seconds.values())

    def _report(
        self, verdict: Verdict | None, ops: tuple[str, ...] = (), reason: str = "", *also: Failure
    ) -> None:
        self._state.emit(TestResult(self._index, verdict, ops, reason, self._spent()), *also)
        self._reported = self._index

    def _varied(self, index: int) -> Runner:
        usual = self._runners[0]
        self._random.seed(self._batch.plan.seed(index) << 1)
        options = usual.backend.vary(self._random) if self._batch.varies else None
        if not options:
            return usual
        spec = replace(usual.backend.spec, options={**options, **usual.backend.spec.options})
        return Runner(type(usual.backend)(spec), self._state)

    def _cover(self, made: PreparedTest) -> None:
        """After a test that passed. Seeing the passes takes a compile, so only some tests do."""
        backend, generated = self._runners[0].backend, made.generated
        if backend.is_slow:
            self._state.emit(Coverage(features(generated)))
        elif self._index % _SAMPLED_EVERY == 0 and made.runners[0] is self._runners[0]:
            passes = tuple(resolve(backend).fired(made.jobs[0].model))
            self._state.emit(Coverage((), tuple(name for name, _ in generated.motifs), passes))

    def make(self, index: int) -> PreparedTest | str | None:
        """Return the test, or why it cannot be made, or None if the plan has no such test."""
        self._state.begin("generate")
        self._state.set_current_case(pack(index))
        try:
            if generated := self._batch.plan.make(index, self._space):
                runners = [self._varied(index), *self._runners[1:]]
                jobs = [Job.of(generated.case, runner.backend) for runner in runners]
                current_case = [
                    pack(Attempt(index, r.backend.spec, generated.case)) for r in runners
                ]
                return PreparedTest(generated, runners, jobs, current_case)
        except GaveUp as error:
            return str(error)
        except UsageError:
            raise
        except Exception:
            return traceback.format_exc()
        return None

    def run(self, index: int, made: PreparedTest | str | None) -> None:
        self._index = index
        if not isinstance(made, PreparedTest):
            return self._report(None if made is None else Verdict.INVALID, reason=made or "")
        try:
            self._test(made)
        except UsageError:
            raise
        except Exception:
            if self._reported == index:
                raise
            self._report(Verdict.INVALID, reason=traceback.format_exc())

    def _test(self, made: PreparedTest) -> None:
        batch, index = self._batch, self._index
        self._state.begin("oracle")
        for runner, job, attempt in zip(made.runners, made.jobs, made.attempts, strict=True):
            backend, is_first = runner.backend, runner is made.runners[0]
            self._state.set_current_case(attempt)
            if batch.keeps and is_first:
                written = Written(backend.spec.format, job.model)
                files = files_of_test(*made.generated[:2], None, written)
                self._state.emit(SavedTest(index, f"{index:06d}-{batch.plan.seed(index)}", *files))
            self._charge("generate")
            (case, values, *_), outcome = self._on_each_input(runner, job, made.generated)
            if outcome.verdict is Verdict.PASS:
                continue
            backend, outcome = blame(backend, case, values, outcome, self._run)
            if outcome.verdict.is_bug:
                if isinstance(job.model, bytes):
                    # This raises for a model that we got wrong, and the test is then invalid.
                    onnx.checker.check_model(job.model, full_check=True)
                self._charge("triage")
                failure = Failure(batch.plan.seed(index), backend.spec, case, outcome)
                return self._report(outcome.verdict, kinds(case), "", failure)
            if outcome.verdict is Verdict.INVALID:
                return self._report(outcome.verdict, reason=outcome.message)
            if is_first:
                self._report(outcome.verdict, kinds(case), backend.gist(outcome.message))
                usual = self._runners[0].backend if backend is runner.backend else backend
                self._learn(usual, outcome, case, values)
                self._charge("triage")
                return self._state.emit(CpuTime(self._spent()))
        if batch.steers:
            self._cover(made)
        return self._report(Verdict.PASS, kinds(made.generated.case))

    def _on_each_input(
        self, runner: Runner, job: Job, test: Generated
    ) -> tuple[Generated, Outcome]:
        """Stop at the first set of inputs that does not pass."""
        backend, more = runner.backend, iter(test.resized)
        if backend.input_sets > 1:
            seed = self._batch.plan.seed(self._index)
            more = chain(more, variations(test.case, seed, backend.input_sets - 1))
        result = runner.run(job, keep=backend.input_sets > 1 or bool(test.resized))
        while True:
            self._charge("backend")
            outcome = examine(backend, test.case, test.values, job, result, self._run)
            self._charge("oracle")
            if outcome.verdict is not Verdict.PASS or (varied := next(more, None)) is None:
                return test, outcome
            test = varied
            self._hold(backend, test.case)
            self._charge("generate")
            result = runner.rerun(job._replace(inputs=test.case.inputs))

    def _hold(self, backend: Backend, case: Case) -> None:
        """Each further run has a timeout of its own, and is the finding if it kills the worker."""
        self._state.begin("oracle")
        self._state.set_current_case(pack(Attempt(self._index, backend.spec, case)))

    def _run(self, backend: Backend, case: Case) -> Arrays | Outcome:
        self._hold(backend, case)
        return Runner(backend, self._state).run(Job.of(case, backend))

    def _learn(
        self, backend: Backend, outcome: Outcome, case: Case, values: Mapping[str, BoundedValue]
    ) -> None:
        def attempt(probe: Case) -> Outcome | None:
            self._hold(backend, probe)
            found = Runner(backend, self._state).probe(Job.of(probe, backend), outcome.stage)
            return found and found._replace(message=backend.gist(found.message))

        finder = GapFinder(attempt, self._space.lacks, backend, self._space.opsets)
        if gap := finder.find(case, values, outcome.message):
            self._space.avoid([gap.usage])
            self._state.emit(gap)


def _cpu_time() -> float:
    """With that of finished child processes, such as a C++ compiler."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run_tests(state: SharedState, batch: Batch) -> None:
    trials = _FuzzLoop(state, batch)
    for start in range(0, len(batch.indexes), _MADE_AHEAD):
        indexes = batch.indexes[start : start + _MADE_AHEAD]
        for index, made in [(index, trials.make(index)) for index in indexes]:
            trials.run(index, made)
