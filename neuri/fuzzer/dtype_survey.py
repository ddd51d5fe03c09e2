"""Probing every operator and dtype on a back end."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from neuri.abstract.dtypes import DType
from neuri.abstract.onnx_schema import OPSETS
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.case_sources import ProbeSource, all_probes
from neuri.fuzzer.fuzz_loop import Batch
from neuri.fuzzer.preflight import prepare
from neuri.fuzzer.scheduler import Scheduler
from neuri.fuzzer.workers.pool import PoolConfig, WorkerPool
from neuri.generators.settings import Settings
from neuri.oracles.verdict import Verdict
from neuri.report.finding_store import FindingStore
from neuri.report.known_bugs import KnownBugs
from neuri.report.lock import holding
from neuri.support.cache import SupportCache, UnsupportedUsage
from neuri.triage.dedup import Triage, TriageResult


@dataclass(frozen=True)
class Survey:
    version: str
    # One for each operator and dtype: op, dtype, status, ranks {rank: verdict}, reasons, findings.
    rows: list[dict[str, Any]]
    gaps: list[UnsupportedUsage]
    cache_path: Path
    from_cache: bool


def _status(verdicts: set[str]) -> str:
    if any(Verdict(verdict).is_bug for verdict in verdicts):
        return "bug"
    if Verdict.PASS not in verdicts:
        return "unsupported" if Verdict.UNSUPPORTED in verdicts else "untested"
    return "partial" if Verdict.UNSUPPORTED in verdicts else "supported"


def _probe(
    scheduler: Scheduler,
    spec: BackendSpec,
    plan: ProbeSource,
    cache: SupportCache,
    findings: FindingStore,
    progress: Callable[[int, int], None],
) -> list[dict[str, Any]]:
    probes, done = all_probes(plan.settings), 0
    cells: dict[tuple[str, str], dict[str, Any]] = defaultdict(
        lambda: {"ranks": {}, "reasons": set(), "findings": set()}
    )

    def on_tick(results: list[BatchResult | TriageResult]) -> None:
        nonlocal done
        for result in results:
            if isinstance(result, TriageResult):
                for settled in result.settled:
                    probe, folder = (
                        probes[settled.failure.seed],
                        findings.folder / findings.add(settled),
                    )
                    cells[probe.op, probe.dtype]["findings"].add(str(folder.absolute()))
                continue
            done += len(result.tested)
            for tested in result.tested:
                probe = probes[tested.test]
                if probe.plain and tested.verdict is not None:
                    cell = cells[probe.op, probe.dtype]
                    cell["ranks"][str(probe.rank)] = tested.verdict.value
                    cell["reasons"].update(tested.reason.strip().splitlines()[:1])
            cache.add(result.gaps)
        progress(done, len(probes))

    template = Batch(plan, (spec,))
    scheduler.run(
        range(len(probes)),
        lambda part: replace(template, indexes=part, gaps=cache.usages()),
        # A probe is one small node already.
        lambda failures: Triage(failures, dict(findings.leads), reduce=False),
        on_tick,
    )
    return [
        {
            "op": op,
            "dtype": dtype.value,
            "status": "bug" if cell["findings"] else _status(set(cell["ranks"].values())),
            "ranks": cell["ranks"],
            "reasons": sorted(cell["reasons"]),
            "findings": sorted(cell["findings"]),
        }
        for op, dtype in dict.fromkeys((probe.op, probe.dtype) for probe in probes)
        if (cell := cells.get((op, dtype)))
    ]


def survey(
    spec: BackendSpec,
    dtypes: tuple[DType, ...],
    root: Path | None,
    pool_config: PoolConfig,
    progress: Callable[[int, int], None],
) -> Survey:
    """Findings go to `root`, or else beside the cache. A cached table spares the probing."""
    with WorkerPool([spec], pool_config) as workers:
        workers.start()
        settings = Settings(formats=(spec.format,), dtype_choices=dtypes, opsets=OPSETS)
        opsets = workers.call(prepare, (settings, [spec]))[0].opsets
        plan, scheduler = ProbeSource(replace(settings, opsets=opsets)), Scheduler(workers)
        version = workers.version(spec)
        cache = SupportCache(create(spec), version)
        folders = [Path(folder) for row in cache.table or () for folder in row["findings"]]
        usable = all(
            folder.is_dir() and (root is None or folder.is_relative_to(root.absolute()))
            for folder in folders
        )
        probed = {row["dtype"] for row in cache.table or ()}
        from_cache = usable and probed == {probe.dtype for probe in all_probes(plan.settings)}
        if not from_cache:
            root = root or cache.path.with_suffix("")
            with scheduler.deferring_signals(), holding(root):
                findings = FindingStore(root, workers.version, KnownBugs())
                rows = _probe(scheduler, spec, plan, cache, findings, progress)
                findings.flush()
            cache.table = None if scheduler.interrupted else rows
            cache.save()
            if scheduler.interrupted:
                raise KeyboardInterrupt
    return Survey(version, cache.table, cache.gaps, cache.path, from_cache)
