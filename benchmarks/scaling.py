"""Tests per second on one local worker, on two, and on two Dask workers over loopback.

    python benchmarks/scaling.py --warm REPORT_OF_TEN_MINUTES

Two campaigns side by side, which share nothing, show what the machine's second core is worth.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from neuri.cli import fuzz
from neuri.cli.hydra_app import launch
from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.campaign import Campaign

# Seconds for the workers to warm up, which are not counted.
_WARM_UP = 5


class Run(NamedTuple):
    tests_per_second: float
    batches_per_second: float
    # The supervisor's CPU seconds, with triage's messages and the saves.
    cost_per_batch: float


def _measure(keys: list[str]) -> None:
    """In the supervisor's own process."""
    marks, absorb = list[tuple[float, int, float]](), Campaign._add_batch

    def marking(campaign: Campaign, result: BatchResult) -> None:
        absorb(campaign, result)
        if _WARM_UP < campaign.summary.seconds < (campaign.settings.seconds or 0):
            marks.append((campaign.summary.seconds, campaign.summary.tests, time.process_time()))

    with patch.object(Campaign, "_add_batch", marking):
        launch(fuzz.COMMAND, keys)
    seconds, tests, cost = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    print(tests / seconds, (len(marks) - 1) / seconds, cost / (len(marks) - 1))


def _run(arguments: argparse.Namespace, seed: int, key: str, copies: int = 1) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        processes = []
        for number in range(copies):
            shutil.copytree(arguments.warm, root := Path(scratch, str(number)))
            keys = [key, f"fuzz.root={root}", f"fuzz.seed={seed + 1000 * number}", *arguments.keys]
            keys.append(f"fuzz.time={arguments.seconds + _WARM_UP}")
            command = [sys.executable, __file__, "--one", *keys]
            processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        runs = [Run(*map(float, each.communicate()[0].split()[-3:])) for each in processes]
    return runs[0]._replace(tests_per_second=sum(run.tests_per_second for run in runs))


def _ratio(runs: list[Run], others: list[Run]) -> str:
    ratios = [a.tests_per_second / b.tests_per_second for a, b in zip(runs, others, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(arguments: argparse.Namespace) -> None:
    from distributed import LocalCluster

    runs, scheduler = defaultdict[str, list[Run]](list), []
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    for seed in range(arguments.rounds):
        runs["one"].append(_run(arguments, seed, "fuzz.jobs=1"))
        runs["apart"].append(_run(arguments, seed, "fuzz.jobs=1", copies=2))
        runs["two"].append(_run(arguments, seed, "fuzz.jobs=2"))
        with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
            began, before = time.monotonic(), time.process_time()
            runs["dask"].append(_run(arguments, seed, f"fuzz.cluster={cluster.scheduler_address}"))
            scheduler.append((time.process_time() - before) / (time.monotonic() - began))
    for name, each in runs.items():
        speed, batches, cost = (statistics.median(column) for column in zip(*each, strict=True))
        fed = (2 if name in ("two", "dask") else 1) / (batches * cost)
        print(f"{name}: {speed:.0f} tests/s; {cost * 1e3:.1f} ms a batch, or {fed:.0f} workers")
    print(f"Two local workers over one: {_ratio(runs['two'], runs['one'])}")
    print(f"Two separate campaigns over one: {_ratio(runs['apart'], runs['one'])}")
    print(f"Two Dask workers over two local ones: {_ratio(runs['dask'], runs['two'])}")
    print(f"Dask's scheduler took {statistics.median(scheduler):.1%} of a core")


def main() -> None:
    if sys.argv[1:2] == ["--one"]:
        return _measure(sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="further keys of fuzz")
    parser.add_argument("--warm", type=Path, required=True, help="a report folder to continue")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=30)
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
