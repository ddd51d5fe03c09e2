"""A campaign over all back ends: its bugs, memory and gaps, and whether the scheduler pays.

    python benchmarks/several.py campaign --time 1h --root FOLDER
    python benchmarks/several.py shares --time 7m --root FOLDER --seeds 1 2 3

`shares` runs each seed twice side by side, with one worker each: as usual, and with equal shares.
Every campaign starts from a cold cache.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks._running import command
from neuri.cli import fuzz
from neuri.cli.hydra_app import launch
from neuri.fuzzer.time_sharing import Record
from neuri.report.atomic_dir import finding_folders
from neuri.report.finding import FINDING, read_finding
from neuri.report.summary import BackendCounts, Summary
from neuri.triage.grade import Grade

_SAMPLE_EVERY = 2.0
# A back end's CPU seconds after which its table of gaps should be warm.
_WARM_AFTER = 120.0


def bugs_in(root: Path) -> Counter[str]:
    findings = (read_finding(folder / FINDING) for folder in finding_folders(root))
    return Counter(finding.backend for finding in findings if finding.graded is Grade.BUG)


def _memory(supervisor: psutil.Process) -> int:
    """Add up the resident memory of all processes. A page that they share counts once."""
    total = 0
    for process in (supervisor, *supervisor.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def campaign(root: Path, keys: list[str]) -> None:
    environment = os.environ | {"XDG_CACHE_HOME": str(root / "cache")}
    report, peak, when_warm = root / "report", 0, dict[str, BackendCounts]()
    with subprocess.Popen(command("fuzz", *keys, f"fuzz.root={report}"), env=environment) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                peak = max(peak, _memory(psutil.Process(run.pid)))
                for name, counts in Summary.load(report).backends.items():
                    if sum(counts.cpu_seconds.values()) >= _WARM_AFTER:
                        when_warm.setdefault(name, counts)
                run.wait(_SAMPLE_EVERY)
    print(f"\nAt most {peak / 1e9:.1f} GB in all processes")
    print("| Back end | CPU seconds | Tests | Bugs | Unsupported after two minutes |")
    bugs = bugs_in(report)
    for name, counts in Summary.load(report).backends.items():
        later = counts.verdicts - when_warm.get(name, counts).verdicts
        spent, share = (
            sum(counts.cpu_seconds.values()),
            f"{later['unsupported']} of {later.total()}",
        )
        print(f"| {name} | {spent:,.0f} | {counts.tests:,} | {bugs[name]} | {share} |")


def _least_served(records: Mapping[int, Record], promised: Mapping[int, float]) -> int:
    return min(records, key=lambda at: records[at].seconds + promised.get(at, 0.0))


def _fuzz(root: Path, keys: list[str], is_equal: bool) -> None:
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    root.mkdir(parents=True)
    equal = patch("neuri.fuzzer.scheduler.next_back_end", _least_served)
    with (
        (root / "log").open("w") as log,
        contextlib.redirect_stdout(log),
        equal if is_equal else contextlib.nullcontext(),
    ):
        sys.exit(launch(fuzz.COMMAND, [*keys, "fuzz.jobs=1", f"fuzz.root={root / 'report'}"]))


def shares(root: Path, keys: list[str], seeds: list[int]) -> None:
    print("| Seed | Bugs with the scheduler | With equal shares |")
    for seed in seeds:
        roots = {False: root / f"scheduled-{seed}", True: root / f"equal-{seed}"}
        pair = [
            get_context("fork").Process(target=_fuzz, args=(own, [*keys, f"fuzz.seed={seed}"], way))
            for way, own in roots.items()
        ]
        for process in pair:
            process.start()
        for process in pair:
            process.join()
        counts = " | ".join(str(bugs_in(own / "report").total()) for own in roots.values())
        print(f"| {seed} | {counts} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("campaign", "shares"))
    parser.add_argument("keys", nargs="*", help="further keys of fuzz")
    parser.add_argument("--backends", default="all")
    parser.add_argument("--time", default="1h")
    parser.add_argument("--root", type=Path, required=True, help="a new folder")
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    given = parser.parse_args()
    keys = [f"backend.type={given.backends}", f"fuzz.time={given.time}", *given.keys]
    if given.measure == "campaign":
        campaign(given.root.absolute(), keys)
    else:
        shares(given.root.absolute(), keys, given.seeds)


if __name__ == "__main__":
    main()
