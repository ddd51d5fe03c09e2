"""A fuzzing campaign, from its settings to its report folder."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create, with_eager
from neuri.errors import UsageError
from neuri.formats.storage.case_dir import GRAPH, replace_files
from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.bug_avoidance import BugAvoidance
from neuri.fuzzer.case_sources import RandomSource
from neuri.fuzzer.fuzz_loop import Batch
from neuri.fuzzer.preflight import prepare
from neuri.fuzzer.scheduler import Result, Scheduler
from neuri.fuzzer.workers.pool import PoolConfig, WorkerPool
from neuri.generators.features import PassCounts
from neuri.generators.settings import Settings
from neuri.oracles.verdict import Verdict
from neuri.report.known_bugs import KnownBugs
from neuri.report.lock import holding
from neuri.report.report_dir import ReportDir
from neuri.report.summary import PHASES, Summary
from neuri.support.cache import SupportCache
from neuri.triage.dedup import Triage, TriageResult
from neuri.triage.failure import Failure
from neuri.triage.pattern import AvoidedPattern

# So many invalid tests in a row mean that the settings allow no more.
_HOPELESS_AFTER = 40
_REASONS_KEPT = 20
# Each test is the most novel of several while generating costs under this share of compiling.
_CHOOSING_SHARE = 0.06
_log = logging.getLogger("neuri")


@dataclass(frozen=True)
class CampaignSettings:
    generator: Settings
    specs: tuple[BackendSpec, ...]
    root: Path
    seed: int
    pool_config: PoolConfig
    seconds: float | None = None
    max_tests: int | None = None
    save_test: Path | None = None
    picture: str | None = None
    known: KnownBugs = field(default_factory=KnownBugs)
    reduce: bool = True
    reduce_seconds: float | None = None
    steer: bool = True
    vary: bool = True


class Campaign:
    """Its attributes are for the screen that watches it."""

    def __init__(self, settings: CampaignSettings) -> None:
        self.settings = settings
        self.backends = [create(spec) for spec in settings.specs]
        self.versions: list[str] = []
        # This run alone.
        self.summary = Summary()
        self.invalid_reasons: Counter[str] = Counter()
        self.last_find: float | None = None
        self.interrupted = False
        self._invalid_streak = 0
        self._seen: Counter[str] = Counter()
        self._passes = PassCounts()

    def run(self, watch: Callable[["Campaign"], None] = lambda campaign: None) -> None:
        settings, pool_config = self.settings, self.settings.pool_config
        if pool_config.jobs and settings.max_tests:
            pool_config = pool_config._replace(jobs=min(pool_config.jobs, settings.max_tests))
        with WorkerPool(settings.specs, pool_config) as self.workers:
            self.workers.start()
            self._generator, offered = self.workers.call(
                prepare, (settings.generator, settings.specs)
            )
            self.summary.offered = offered
            self.versions = list(map(self.workers.version, settings.specs))
            self.support = SupportCache(self.backends[0], self.versions[0])
            scheduler = Scheduler(self.workers)
            with scheduler.deferring_signals(), holding(settings.root):
                self._report = ReportDir(
                    settings.root,
                    self.summary,
                    self.workers.version,
                    settings.known,
                    settings.picture,
                )
                self.findings = self._report.findings
                self._avoidance = BugAvoidance(self.findings.all, pool_config.timeout)
                try:
                    self._fuzz(scheduler, watch)
                finally:
                    self.interrupted = scheduler.interrupted
                    self._report.save(scheduler.waiting, is_last=True)
        if self._report.last_error:
            raise UsageError(f"{self._report.last_error}; it holds what was saved before that")
        if not self.summary.judged and not self.interrupted:
            raise UsageError(f"no test was judged: {self._why_no_test()}")
        if self._invalid_streak >= _HOPELESS_AFTER:
            _log.warning("stopped early, since no more valid tests could be made")

    def _shunned(self) -> tuple[AvoidedPattern, ...]:
        both = self._report.earlier, self.summary
        tests = sum(summary.tests for summary in both)
        spent = sum(summary.cpu_seconds[phase] for summary in both for phase in PHASES[:3])
        names = {create(spec).name for spec in with_eager(self.settings.specs)}
        leads = {name: lead for name, lead in self.findings.leads.items() if lead.backend in names}
        return self._avoidance.avoided_patterns(
            self.findings.all, leads, tests, spent / max(tests, 1)
        )

    def _batch(self, indexes: range) -> Batch:
        settings, spent, spec = self.settings, self.summary.cpu_seconds, self.settings.specs[0]
        can_choose = spent["generate"] < _CHOOSING_SHARE * spent["backend"]
        seen = dict(self._seen) if settings.steer and can_choose else None
        weights, is_slow = self._passes.motif_weights(), self.backends[0].is_slow
        return Batch(
            RandomSource(self._generator, settings.seed, self._shunned(), seen, weights, is_slow),
            settings.specs,
            indexes,
            self.support.usages(),
            keeps=settings.save_test is not None,
            steers=settings.steer,
            varies=settings.vary and spec.optmax and "level" not in spec.options,
        )

    def _triage(self, failures: tuple[Failure, ...]) -> Triage:
        settings = self.settings
        return Triage(failures, self.findings.leads, settings.reduce, settings.reduce_seconds)

    def _fuzz(self, scheduler: Scheduler, watch: Callable[["Campaign"], None]) -> None:
        settings, report, started = self.settings, self._report, time.monotonic()

        def on_tick(results: list[Result]) -> None:
            self.summary.seconds = time.monotonic() - started
            for result in results:
                if isinstance(result, BatchResult):
                    self._absorb(result)
                else:
                    self._merge(result)
            if self._invalid_streak >= _HOPELESS_AFTER:
                scheduler.stop()
            if report.is_due():
                report.save(scheduler.waiting)
            watch(self)

        watch(self)
        first = report.earlier.next_test
        indexes = range(first, first + settings.max_tests if settings.max_tests else sys.maxsize)
        left_over = report.left_over(settings.specs)
        scheduler.run(indexes, self._batch, self._triage, on_tick, settings.seconds, left_over)

    def _absorb(self, result: BatchResult) -> None:
        for tested in result.tested:
            if tested.verdict is not None:
                self.summary.verdicts[tested.verdict.value] += 1
                self.summary.ops.update(tested.ops)
            self.summary.next_test = max(self.summary.next_test, tested.test + 1)
        for phase, seconds in result.cpu_seconds.items():
            self.summary.cpu_seconds[phase] += seconds
        if not self.backends[0].runs:
            self.summary.compiled_only = self.summary.verdicts[Verdict.PASS]
        for tested in result.tested:
            if tested.verdict is not Verdict.INVALID:
                self._invalid_streak = 0
                continue
            self._invalid_streak += 1
            if tested.reason in self.invalid_reasons or len(self.invalid_reasons) < _REASONS_KEPT:
                self.invalid_reasons[tested.reason] += 1
        for covered in result.covered:
            self._seen.update(covered.features)
            self._passes.count(covered.motifs, covered.passes)
        if self.support.add(result.gaps):
            self.support.save()
        if folder := self.settings.save_test:
            for kept in result.kept:
                replace_files(folder / kept.name, GRAPH, kept.document, kept.files)

    def _merge(self, result: TriageResult) -> None:
        self.summary.cpu_seconds["triage"] += result.cpu_seconds
        before = len(self.findings.hit)
        for settled in result.settled:
            if identifier := self._report.add(settled):
                self._avoidance.count(identifier)
                is_known = self.findings.all.get(identifier, {}).get("known", False)
                self.summary.known_hits += is_known and not settled.failure.is_stored
        if len(self.findings.hit) > before:
            self.last_find = self.summary.seconds

    @property
    def found_unknown(self) -> bool:
        """Whether a test failed by a bug that is not marked as known, saved or not."""
        unknown = any(not self.findings.all[name]["known"] for name in self.findings.hit)
        return unknown or self.summary.failed > self.summary.known_hits

    def _why_no_test(self) -> str:
        if self.invalid_reasons:
            return self.invalid_reasons.most_common(1)[0][0].strip().splitlines()[-1]
        if self.summary.tests:
            return f"{self.backends[0].name} supported none of the {self.summary.tests} models"
        return "none ended within fuzz.time"
