"""A campaign's target: one back end, with what the campaign has learnt about it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import with_eager
from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.case_sources import RandomSource
from neuri.fuzzer.fuzz_loop import Batch
from neuri.fuzzer.graph_size import GraphSize
from neuri.fuzzer.preflight import prepare, prepare_programs
from neuri.fuzzer.scheduler import BatchSource
from neuri.fuzzer.workers.pool import Call, WorkerPool
from neuri.generators.features import PassCounts
from neuri.generators.programs.settings import ProgramSettings
from neuri.generators.settings import Settings
from neuri.oracles.verdict import Verdict
from neuri.report.summary import Summary
from neuri.support.cache import SupportCache
from neuri.triage.pattern import AvoidedPattern

# Each test is the most novel of several while generating costs under this share of compiling.
_CHOOSING_SHARE = 0.06
# From a cold cache, each of so many tests is followed by a survey for gaps.
_SURVEYING_TESTS = 25


class TargetSettings(NamedTuple):
    # The back end under test, then any second one that runs the same tests.
    specs: tuple[BackendSpec, ...]
    timeout: float
    generator: Settings
    steer: bool = True
    vary: bool = True
    programs: ProgramSettings | None = None
    # Whether graphs may have fewer nodes than the generator's settings say.
    may_shrink: bool = False

    def preparations(self) -> list[Call]:
        """List the calls that fit the settings to the back end. A Target takes their results."""
        calls: list[Call] = [partial(prepare, settings=self.generator, specs=self.specs)]
        if self.programs:
            calls.append(partial(prepare_programs, programs=self.programs, spec=self.specs[0]))
        return calls


class Target:
    """Makes a back end's batches, and learns from their results.

    `avoided` returns the patterns of its findings that the generator is to stay away from.
    """

    def __init__(
        self,
        settings: TargetSettings,
        prepared: Sequence[Any],
        workers: WorkerPool,
        seed: int,
        saves_tests: bool,
        avoided: Callable[["Target"], tuple[AvoidedPattern, ...]],
    ) -> None:
        self._settings, self._seed, self._saves_tests = settings, seed, saves_tests
        self._avoided = avoided
        self.specs, self.timeout = settings.specs, settings.timeout
        self.backends = [create(spec) for spec in self.specs]
        # The back ends that its findings can be against.
        self.names = {create(spec).name for spec in with_eager(self.specs)}
        (self._generator, offered, declared), *for_programs = prepared
        self._programs: ProgramSettings | None = None
        for programs, functions in for_programs:
            self._programs = programs
            offered = functions | (offered if programs.mixes_catalogue else frozenset())
        self.versions = list(map(workers.version, self.specs))
        self.support = SupportCache(self.backends[0], self.versions[0])
        self._size = GraphSize(self._generator.max_nodes, is_cold=not self.support.gaps)
        self._surveys = bool(self.backends[0].quick_stage) and not (
            self.support.gaps or self._programs
        )
        self.support.add(declared)
        self.summary = Summary(offered=offered)
        self.name = self.backends[0].name
        self.batches = BatchSource(self._batch, self.name)
        # How many of its latest tests were invalid, one after another.
        self.invalid_streak = 0
        self._features_seen: Counter[str] = Counter()
        self._passes = PassCounts()

    def _batch(self, indexes: range) -> Batch:
        settings, spent, spec = self._settings, self.summary.cpu_seconds, self.specs[0]
        can_choose = (
            settings.steer
            and not self._programs
            and spent["generate"] < _CHOOSING_SHARE * spent["backend"]
        )
        shrinks = settings.may_shrink and self.backends[0].is_slow and not self._programs
        source = RandomSource(
            replace(self._generator, max_nodes=self._size.nodes) if shrinks else self._generator,
            self._seed,
            self._avoided(self),
            dict(self._features_seen) if can_choose else None,
            self._passes.motif_weights(),
            self.backends[0].is_slow,
            self._programs,
        )
        return Batch(
            source,
            self.specs,
            indexes,
            self.support.usages(),
            saves_tests=self._saves_tests,
            steers=settings.steer,
            varies=settings.vary and spec.optmax and "level" not in spec.options,
            surveys=self._surveys and self.summary.tests < _SURVEYING_TESTS,
        )

    def learn(self, result: BatchResult) -> None:
        result.count_into(self.summary, self.backends[0].runs)
        for test in (test for test in result.tests if test.ops):
            self._size.count(len(test.ops), test.verdict is Verdict.UNSUPPORTED)
        for coverage in result.coverage:
            self._features_seen.update(coverage.features)
            self._passes.count(coverage.motifs, coverage.passes)
        if self.support.add(result.gaps):
            self.support.save()
