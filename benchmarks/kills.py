"""Kill one campaign's supervisor again and again at random moments, and see what is lost.

python benchmarks/kills.py --root FOLDER
"""

import argparse
import random
import re
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks._running import command
from neuri.report.atomic_dir import finding_folders, folders_in
from neuri.report.finding import FINDING, read_finding
from neuri.report.finding_dir import stored_failure
from neuri.report.summary import SUMMARY, Summary


def _lives(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _kill(root: Path, keys: list[str], seconds: float) -> tuple[set[str], float, float]:
    """The findings announced, the age of the counts, and the seconds until no process was left."""
    process = subprocess.Popen(command("fuzz", f"fuzz.root={root}", *keys), stdout=subprocess.PIPE)
    time.sleep(seconds)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    killed, output = time.time(), process.communicate()[0].decode()
    while any(map(_lives, family)) and time.time() - killed < 30:
        time.sleep(0.02)
    is_counting = "Fuzzing" in output
    age = killed - (root / SUMMARY).stat().st_mtime if is_counting else 0.0
    return set(re.findall(r"found (\S+)", output)), age, time.time() - killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="further keys of fuzz")
    parser.add_argument("--root", type=Path, required=True, help="a new folder")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--longest", type=float, default=20, help="seconds before a kill")
    arguments = parser.parse_args()
    root, seen, tests, rows = arguments.root, set[str](), 0, []
    for _ in range(arguments.kills):
        announced, *times = _kill(root, arguments.keys, random.uniform(0, arguments.longest))
        folders, pending = finding_folders(root), folders_in(root, "pending")
        # Each of these raises if a file is missing or cut short.
        list(map(stored_failure, [*folders, *pending]))
        saved = {folder.name for folder in folders}
        lost = (seen | announced) - saved
        seen = {f.name for f in folders if read_finding(f / FINDING).finished}
        summary = Summary.load(root)
        assert summary.tests >= tests
        tests = summary.tests
        rows.append((len(lost), *times))
        print(f"{tests:,} tests, {len(saved)} findings, {len(pending)} pending, lost {[*lost]}")
    lost_counts, ages, lingering = zip(*rows, strict=True)
    print(f"{sum(lost_counts)} findings lost in {arguments.kills} kills")
    print(f"Counts were at most {max(ages):.1f} s old; no process outlived {max(lingering):.1f} s")


if __name__ == "__main__":
    main()
