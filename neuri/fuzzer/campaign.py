"""A fuzzing campaign, from its settings to its report folder."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from neuri.backends.base import BackendSpec
from neuri.backends.monitor import Monitor
from neuri.backends.registry import create
from neuri.backends.support import SupportCache
from neuri.errors import UsageError
from neuri.fuzzer.batches import BatchResult
from neuri.fuzzer.findings import Findings
from neuri.fuzzer.plans import RandomPlan
from neuri.fuzzer.pool import Pool
from neuri.fuzzer.report import holding
from neuri.fuzzer.summary import Summary
from neuri.fuzzer.trials import Batch
from neuri.generators.generate import drop_unsatisfiable
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.oracles.verdict import Verdict

_SAVE_EVERY = 2.0
# So many invalid tests in a row mean that the settings allow no more.
_HOPELESS_AFTER = 40
_REASONS_KEPT = 20
_log = logging.getLogger("neuri")


@dataclass(frozen=True)
class CampaignSettings:
    generator: Settings
    specs: tuple[BackendSpec, ...]
    root: Path
    seed: int
    jobs: int
    test_timeout: float
    seconds: float | None = None
    max_tests: int | None = None
    save_test: Path | None = None
    picture: str | None = None


def _vet(monitor: Monitor, argument: tuple[Settings, str]) -> None:
    """In a worker, because a patch is the user's code and may hang."""
    space = Space(*argument)
    drop_unsatisfiable(space, lambda: monitor.begin("generate"))
    monitor.emit((space.warnings(), tuple(space.unusable)))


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
        self._started = self._saved = 0.0
        self._save_failed = False

    def run(self, watch: Callable[["Campaign"], None] = lambda campaign: None) -> None:
        settings = self.settings
        jobs = min(settings.jobs, settings.max_tests or settings.jobs)
        with Pool(settings.specs, jobs, settings.test_timeout) as pool:
            generator = self._vetted(pool)
            pool.start()
            self.versions = [pool.version(spec) for spec in settings.specs]
            self.support = SupportCache(self.backends[0], self.versions[0])
            with holding(settings.root):
                self._earlier = Summary.load(settings.root)
                self.findings = Findings(settings.root, pool.version, settings.picture)
                self._fuzz(pool, generator, watch)
        if not self.summary.judged and not self.interrupted:
            raise UsageError(f"no test was judged: {self._why_no_test()}")

    def _vetted(self, pool: Pool) -> Settings:
        generator = self.settings.generator
        events, death = pool.sandboxes[0].run(_vet, (generator, self.backends[0].name))
        if death:
            raise UsageError(f"checking the generator's settings failed: {death.outcome.message}")
        warnings, unusable = events[0]
        for warning in warnings:
            _log.warning(warning)
        return replace(generator, exclude=(*generator.exclude, *unusable))

    def _fuzz(self, pool: Pool, generator: Settings, watch: Callable[["Campaign"], None]) -> None:
        settings, first = self.settings, self._earlier.next_test
        template = Batch(
            RandomPlan(generator, settings.seed), settings.specs, save_to=settings.save_test
        )
        self._started = self._saved = time.monotonic()

        def batch_of(indexes: range) -> Batch:
            gaps, familiar = self.support.usages(), frozenset(self.findings.all)
            return replace(template, indexes=indexes, gaps=gaps, familiar=familiar)

        def on_tick(results: list[BatchResult]) -> None:
            self.summary.seconds = time.monotonic() - self._started
            for result in results:
                self._absorb(result)
            if self._invalid_streak >= _HOPELESS_AFTER:
                pool.stop()
            if time.monotonic() - self._saved > _SAVE_EVERY:
                self._guarded(self._save)
            watch(self)

        try:
            watch(self)
            pool.run(
                range(first, first + settings.max_tests if settings.max_tests else sys.maxsize),
                batch_of,
                on_tick,
                settings.seconds,
            )
        finally:
            self.interrupted = pool.interrupted
            self._guarded(self._save)
        if self._invalid_streak >= _HOPELESS_AFTER and self.summary.judged:
            _log.warning("stopped early, since no more valid tests could be made")

    def _absorb(self, result: BatchResult) -> None:
        self.summary.count(result)
        for tested in result.tested:
            if tested.verdict is not Verdict.INVALID:
                self._invalid_streak = 0
                continue
            self._invalid_streak += 1
            if tested.reason in self.invalid_reasons or len(self.invalid_reasons) < _REASONS_KEPT:
                self.invalid_reasons[tested.reason] += 1
        known = len(self.findings.hit)
        for failure in result.failures:
            self._guarded(self.findings.add, failure)
        if len(self.findings.hit) > known:
            self.last_find = self.summary.seconds
        if self.support.add(result.gaps):
            self.support.save()

    def _guarded(self, save: Callable[..., object], *arguments: object) -> None:
        """A full disk may clear, so a failed save does not end the campaign."""
        try:
            save(*arguments)
        except (OSError, UsageError) as error:
            if not self._save_failed:
                _log.warning("cannot save to %s: %s", self.settings.root, error)
            self._save_failed = True

    def _save(self) -> None:
        self._saved = time.monotonic()
        self.findings.flush()
        (self._earlier + self.summary).save(self.settings.root)

    def _why_no_test(self) -> str:
        if self.invalid_reasons:
            return self.invalid_reasons.most_common(1)[0][0].strip().splitlines()[-1]
        if self.summary.tests:
            return f"{self.backends[0].name} supported none of the {self.summary.tests} models"
        return "none ended within fuzz.time"
