"""Probing every operator and dtype on a back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from neuri.abstract.dtypes import DType
from neuri.abstract.onnx_schema import OPSETS
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.case_sources import ProbeSource, all_probes
from neuri.fuzzer.fuzz_loop import Batch
from neuri.fuzzer.preflight import prepare
from neuri.fuzzer.scheduler import BatchSource, Scheduler
from neuri.fuzzer.workers.pool import PoolConfig, WorkerPool
from neuri.fuzzer.workers.protocol import SandboxConfig
from neuri.generators.settings import Settings
from neuri.oracles.verdict import Verdict
from neuri.report.finding_store import FindingStore
from neuri.report.known_bugs import KnownBugs
from neuri.report.lock import holding
from neuri.support.cache import Row, RowStatus, SupportCache, UnsupportedUsage
from neuri.triage.task import Triage, TriageResult


@dataclass(frozen=True)
class Survey:
    version: str
    rows: list[Row]
    gaps: list[UnsupportedUsage]
    cache_path: Path
    from_cache: bool


def _status(row: Row) -> RowStatus:
    verdicts = set(row.ranks.values())
    if row.findings or any(verdict.is_bug for verdict in verdicts):
        return RowStatus.BUG
    if Verdict.PASS not in verdicts:
        return RowStatus.UNSUPPORTED if Verdict.UNSUPPORTED in verdicts else RowStatus.UNTESTED
    return RowStatus.PARTIAL if Verdict.UNSUPPORTED in verdicts else RowStatus.SUPPORTED


def _probe(
    scheduler: Scheduler,
    spec: BackendSpec,
    source: ProbeSource,
    cache: SupportCache,
    findings: FindingStore,
    progress: Callable[[int, int], None],
) -> list[Row]:
    probes, done = all_probes(source.settings), 0
    rows = {(p.op, p.dtype): Row(p.op, p.dtype, RowStatus.UNTESTED, {}, [], []) for p in probes}

    def on_tick(results: list[BatchResult | TriageResult]) -> None:
        nonlocal done
        for result in results:
            if isinstance(result, TriageResult):
                for triaged in result.triaged:
                    probe = probes[triaged.failure.seed]
                    folder = findings.folder / findings.add(triaged)
                    rows[probe.op, probe.dtype].findings.append(str(folder.absolute()))
                continue
            done += len(result.tests)
            for test in result.tests:
                if (probe := probes[test.test]).plain and test.verdict is not None:
                    row = rows[probe.op, probe.dtype]
                    row.ranks[str(probe.rank)] = test.verdict
                    row.reasons += test.reason.strip().splitlines()[:1]
            cache.add(result.gaps)
        progress(done, len(probes))

    scheduler.run(
        range(len(probes)),
        {0: BatchSource(lambda indexes: Batch(source, (spec,), indexes, cache.usages()))},
        # A probe is one small node already.
        lambda failures: Triage(failures, dict(findings.keys), reduce=False),
        on_tick,
    )
    for row in rows.values():
        row.status = _status(row)
        row.reasons, row.findings = sorted(set(row.reasons)), sorted(set(row.findings))
    return [row for row in rows.values() if row.ranks or row.findings]


def survey(
    sandbox: SandboxConfig,
    dtypes: tuple[DType, ...],
    root: Path | None,
    pool_config: PoolConfig,
    progress: Callable[[int, int], None],
) -> Survey:
    """Probe the back end, or read the cached table. Findings go to `root` or beside the cache."""
    (spec,) = sandbox.specs
    with WorkerPool([sandbox], pool_config) as workers:
        workers.start()
        settings = Settings(formats=(spec.format,), dtype_choices=dtypes, opsets=OPSETS)
        [results] = workers.call_all([[partial(prepare, settings=settings, specs=[spec])]])
        if isinstance(results, UsageError):
            raise results
        opsets = results[0].settings.opsets
        source, scheduler = ProbeSource(replace(settings, opsets=opsets)), Scheduler(workers)
        version = workers.version(spec)
        cache = SupportCache(create(spec), version)
        folders = [Path(folder) for row in cache.table or () for folder in row.findings]
        usable = all(
            folder.is_dir() and (root is None or folder.is_relative_to(root.absolute()))
            for folder in folders
        )
        probed = {row.dtype for row in cache.table or ()}
        from_cache = usable and probed == {probe.dtype for probe in all_probes(source.settings)}
        if not from_cache:
            root = root or cache.path.with_suffix("")
            with scheduler.deferring_signals(), holding(root):
                findings = FindingStore(root, workers.version, KnownBugs())
                rows = _probe(scheduler, spec, source, cache, findings, progress)
                findings.flush()
            cache.table = None if scheduler.interrupted else rows
            cache.save()
            if scheduler.interrupted:
                raise KeyboardInterrupt
    return Survey(version, cache.table or [], cache.gaps, cache.path, from_cache)
