"""A fuzzing campaign, from its settings to its report folder."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from neuri.errors import UsageError
from neuri.formats.storage.case_dir import GRAPH, replace_files
from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.bug_avoidance import BugAvoidance
from neuri.fuzzer.scheduler import Result, Scheduler
from neuri.fuzzer.target import Target, TargetSettings
from neuri.fuzzer.workers.pool import PoolConfig, WorkerPool
from neuri.oracles.verdict import Verdict
from neuri.report.known_bugs import KnownBugs
from neuri.report.lock import holding
from neuri.report.report_dir import ReportDir
from neuri.report.summary import Summary
from neuri.triage.failure import Failure
from neuri.triage.pattern import AvoidedPattern
from neuri.triage.task import Triage, TriageResult

# So many invalid tests in a row mean that the settings allow no more.
_HOPELESS_AFTER = 40
_REASONS_KEPT = 20
_log = logging.getLogger("neuri")


@dataclass(frozen=True)
class CampaignSettings:
    targets: tuple[TargetSettings, ...]
    root: Path
    seed: int
    pool: PoolConfig
    seconds: float | None = None
    max_tests: int | None = None
    save_test: Path | None = None
    picture: str | None = None
    known: KnownBugs = field(default_factory=KnownBugs)
    reduce: bool = True
    reduce_seconds: float | None = None


class Campaign:
    """Runs the tests of its targets, and saves the results. The screen reads its attributes."""

    def __init__(self, settings: CampaignSettings) -> None:
        self.settings = settings
        self.targets: list[Target] = []
        # Of this run alone, over all targets.
        self.summary = Summary()
        self.invalid_reasons: Counter[str] = Counter()
        self.last_find: float | None = None
        self.interrupted = False
        self._specs = [spec for target in settings.targets for spec in target.specs]
        self._invalid_streak = 0

    def run(self, watch: Callable[["Campaign"], None] = lambda campaign: None) -> None:
        settings, pool = self.settings, self.settings.pool
        if pool.jobs and settings.max_tests:
            pool = pool._replace(jobs=min(pool.jobs, settings.max_tests))
        with WorkerPool(self._specs, pool) as self.workers:
            self.workers.start()
            for each in settings.targets:
                saves = settings.save_test is not None
                self.targets.append(Target(each, self.workers, settings.seed, saves, self._avoided))
                self.summary.offered |= self.targets[-1].summary.offered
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
                self._avoidance = BugAvoidance(self.findings, pool.timeout)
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

    def _avoided(self, target: Target) -> tuple[AvoidedPattern, ...]:
        both = self._report.earlier, target.summary
        tests = sum(summary.tests for summary in both)
        spent = sum(sum(each.cpu_seconds.values()) - each.cpu_seconds["triage"] for each in both)
        return self._avoidance.patterns(target.names, tests, spent / max(tests, 1))

    def _triage(self, failures: tuple[Failure, ...]) -> Triage:
        settings = self.settings
        return Triage(failures, self.findings.keys, settings.reduce, settings.reduce_seconds)

    def _fuzz(self, scheduler: Scheduler, watch: Callable[["Campaign"], None]) -> None:
        settings, report, started = self.settings, self._report, time.monotonic()

        def on_tick(results: list[Result]) -> None:
            self.summary.seconds = time.monotonic() - started
            for result in results:
                if isinstance(result, BatchResult):
                    self._add_batch(result)
                else:
                    self._add_triage(result)
            if self._invalid_streak >= _HOPELESS_AFTER:
                scheduler.stop()
            if report.is_due():
                report.save(scheduler.waiting)
            watch(self)

        watch(self)
        first = report.earlier.next_test
        indexes = range(first, first + settings.max_tests if settings.max_tests else sys.maxsize)
        sources = [target.batches for target in self.targets]
        left_over = report.left_over(self._specs)
        scheduler.run(indexes, sources, self._triage, on_tick, settings.seconds, left_over)

    def _add_batch(self, result: BatchResult) -> None:
        target = self.targets[result.source]
        target.learn(result)
        result.count_into(self.summary, target.backends[0].runs)
        for test in result.tests:
            if test.verdict is not Verdict.INVALID:
                self._invalid_streak = 0
                continue
            self._invalid_streak += 1
            if test.reason in self.invalid_reasons or len(self.invalid_reasons) < _REASONS_KEPT:
                self.invalid_reasons[test.reason] += 1
        if folder := self.settings.save_test:
            for saved in result.saved:
                replace_files(folder / saved.name, GRAPH, saved.document, saved.files)

    def _add_triage(self, result: TriageResult) -> None:
        self.summary.cpu_seconds["triage"] += result.cpu_seconds
        before = len(self.findings.hit)
        for triaged in result.triaged:
            if identifier := self._report.add(triaged):
                self._avoidance.count(identifier)
                finding = self.findings.all.get(identifier)
                if finding and finding.known and not triaged.failure.is_stored:
                    self.summary.known_hits += 1
        if len(self.findings.hit) > before:
            self.last_find = self.summary.seconds

    @property
    def found_new_bug(self) -> bool:
        """Whether a test failed by a finding that is graded `bug`, and is not a known one.

        An unfinished finding has no final signature, so it may be any of its back end's known bugs.
        """
        return any(
            finding.is_new_bug
            and (finding.finished or not self.settings.known.has_bugs_of(finding.backend))
            for finding in map(self.findings.all.__getitem__, self.findings.hit)
        )

    def _why_no_test(self) -> str:
        if self.invalid_reasons:
            return self.invalid_reasons.most_common(1)[0][0].strip().splitlines()[-1]
        if self.summary.tests:
            names = " and ".join(target.backends[0].name for target in self.targets)
            return f"{names} supported none of the {self.summary.tests} models"
        return "none ended within fuzz.time"
