"""A fuzzing campaign, from its settings to its report folder."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from neuri.backends.base import BackendSpec
from neuri.backends.health import opsets_taken
from neuri.backends.monitor import Monitor
from neuri.backends.registry import create, storable, with_eager
from neuri.backends.support import SupportCache
from neuri.errors import UsageError
from neuri.fuzzer.batches import BatchResult
from neuri.fuzzer.events import PHASES, Failure
from neuri.fuzzer.finding import FINDING, read_finding, stored_backend, stored_case
from neuri.fuzzer.findings import Findings
from neuri.fuzzer.known import KnownBugs
from neuri.fuzzer.lock import holding
from neuri.fuzzer.page import Page
from neuri.fuzzer.plans import RandomPlan
from neuri.fuzzer.pool import Pool
from neuri.fuzzer.steering import Steering
from neuri.fuzzer.summary import Summary
from neuri.fuzzer.triage import Diagnosed, Repeat, Triage, TriageResult
from neuri.fuzzer.trials import Batch
from neuri.generators.generate import drop_unsatisfiable
from neuri.generators.novelty import PassCounts
from neuri.generators.patterns import Shunned
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.oracles.verdict import Outcome, Verdict

_SAVE_EVERY, _PAGE_EVERY = 2.0, 10.0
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
    jobs: int
    test_timeout: float
    seconds: float | None = None
    max_tests: int | None = None
    save_test: Path | None = None
    picture: str | None = None
    known: KnownBugs = field(default_factory=KnownBugs)
    reduce: bool = True
    reduce_seconds: float | None = None
    steer: bool = True
    vary: bool = True


def _vet(monitor: Monitor, argument: tuple[Settings, str]) -> None:
    """In a worker, because a patch is the user's code and may hang."""
    space = Space(*argument)
    drop_unsatisfiable(space, lambda: monitor.begin("generate"))
    monitor.emit((space.warnings(), tuple(space.unusable), {op.kind for op in space.menu.ops}))


def _same_build(found: BackendSpec, ours: BackendSpec) -> bool:
    """Apart from what a campaign varies."""
    varied = create(ours).varied
    options = {k: v for k, v in found.options.items() if k in ours.options or k not in varied}
    return replace(found, other_example=False, options=options) == storable(ours)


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
        self._started = self._saved = self._shown = 0.0
        self._page = Page(settings.root)
        self._save_failed = False
        self._seen: Counter[str] = Counter()
        self._passes = PassCounts()

    def run(self, watch: Callable[["Campaign"], None] = lambda campaign: None) -> None:
        settings = self.settings
        jobs = min(settings.jobs, settings.max_tests or settings.jobs)
        with Pool(settings.specs, jobs, settings.test_timeout) as pool:
            generator = self._vetted(pool)
            pool.start()
            for spec in settings.specs:
                opsets = opsets_taken(pool.sandboxes[0], spec, generator.opsets)
                generator = replace(generator, opsets=opsets)
            self.versions = [pool.version(spec) for spec in settings.specs]
            self.support = SupportCache(self.backends[0], self.versions[0])
            with holding(settings.root):
                self._earlier = Summary.load(settings.root)
                self.findings = Findings(
                    settings.root, pool.version, settings.known, settings.picture
                )
                self._steering = Steering(self.findings.all, settings.test_timeout)
                self._fuzz(pool, generator, watch)
        if not self.summary.judged and not self.interrupted:
            raise UsageError(f"no test was judged: {self._why_no_test()}")

    def _vetted(self, pool: Pool) -> Settings:
        generator = self.settings.generator
        events, death, _ = pool.sandboxes[0].run(_vet, (generator, self.backends[0].name))
        if death:
            raise UsageError(f"checking the generator's settings failed: {death.outcome.message}")
        warnings, unusable, offered = events[0]
        self.summary.offered = frozenset(offered)
        for warning in warnings:
            _log.warning(warning)
        return replace(generator, exclude=(*generator.exclude, *unusable))

    def _unfinished(self) -> list[Failure]:
        """Those that an earlier run left, and that these back ends can examine."""
        specs, failures = with_eager(self.settings.specs), []
        for identifier, folder, hits in self.findings.unfinished():
            finding, spec = read_finding(folder / FINDING), stored_backend(folder)
            if spec and any(_same_build(spec, other) for other in specs):
                outcome = Outcome(Verdict(finding["symptom"]), finding["stage"], finding["message"])
                case = stored_case(folder)
                failures.append(Failure(finding["seed"], spec, case, outcome, identifier, hits))
        self.findings.resume(failures)
        return failures

    def _shunned(self) -> tuple[Shunned, ...]:
        tests = self._earlier.tests + self.summary.tests
        spent = sum(s.cpu_seconds[p] for s in (self._earlier, self.summary) for p in PHASES[:3])
        names = {create(spec).name for spec in with_eager(self.settings.specs)}
        leads = {name: lead for name, lead in self.findings.leads.items() if lead.backend in names}
        return self._steering.shunned(self.findings.all, leads, tests, spent / max(tests, 1))

    def _fuzz(self, pool: Pool, generator: Settings, watch: Callable[["Campaign"], None]) -> None:
        settings, first = self.settings, self._earlier.next_test
        self._started = self._saved = time.monotonic()

        def batch_of(indexes: range) -> Batch:
            spent = self.summary.cpu_seconds
            can_choose = spent["generate"] < _CHOOSING_SHARE * spent["backend"]
            seen = dict(self._seen) if settings.steer and can_choose else None
            weights, spec = self._passes.motif_weights(), settings.specs[0]
            is_slow = self.backends[0].is_slow
            return Batch(
                RandomPlan(generator, settings.seed, self._shunned(), seen, weights, is_slow),
                settings.specs,
                indexes,
                self.support.usages(),
                settings.save_test,
                steers=settings.steer,
                varies=settings.vary and spec.optmax and "level" not in spec.options,
            )

        def triage_of(failures: tuple[Failure, ...]) -> Triage:
            leads = dict(self.findings.leads)
            return Triage(failures, leads, settings.reduce, settings.reduce_seconds)

        def on_tick(results: list[BatchResult | TriageResult]) -> None:
            self.summary.seconds = time.monotonic() - self._started
            for result in results:
                if isinstance(result, BatchResult):
                    self._absorb(result)
                else:
                    self._merge(result)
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
                triage_of,
                on_tick,
                settings.seconds,
                self._unfinished(),
            )
        finally:
            self.interrupted, self._shown = pool.interrupted, 0.0
            self._guarded(self._save)
        if self._invalid_streak >= _HOPELESS_AFTER and self.summary.judged:
            _log.warning("stopped early, since no more valid tests could be made")

    def _absorb(self, result: BatchResult) -> None:
        self.summary.count(result)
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

    def _merge(self, result: TriageResult) -> None:
        self.summary.cpu_seconds["triage"] += result.cpu_seconds
        before = set(self.findings.hit)
        for settled in result.settled:
            self._guarded(self._add, settled)
        if self.findings.hit.keys() - before:
            self.last_find, self._shown = self.summary.seconds, 0.0

    def _add(self, settled: Repeat | Diagnosed) -> None:
        identifier = self.findings.add(settled, self._earlier.seconds + self.summary.seconds)
        self._steering.count(identifier)
        if self.findings.all.get(identifier, {}).get("known") and not settled.failure.resumes:
            self.summary.known_hits += 1

    @property
    def found_unknown(self) -> bool:
        """Whether a test failed by a bug that is not marked as known, saved or not."""
        unknown = any(not self.findings.all[name]["known"] for name in self.findings.hit)
        return unknown or self.summary.failed > self.summary.known_hits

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
        self.summary.sample()
        (whole := self._earlier + self.summary).save(self.settings.root)
        if not self._shown or self._saved - self._shown > _PAGE_EVERY:
            self._shown = self._saved
            self._page.write(whole, self.findings.all)

    def _why_no_test(self) -> str:
        if self.invalid_reasons:
            return self.invalid_reasons.most_common(1)[0][0].strip().splitlines()[-1]
        if self.summary.tests:
            return f"{self.backends[0].name} supported none of the {self.summary.tests} models"
        return "none ended within fuzz.time"
