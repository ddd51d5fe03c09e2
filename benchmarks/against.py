"""This checkout's speed on ONNX Runtime beside another checkout's, in CPU time.

    git worktree add ../older COMMIT
    python benchmarks/against.py ../older

Each has its own warm support cache and report folder. They take turns on the same seeds, with one
worker, and start-up is counted apart.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).resolve().parents[1]


def _cpu_seconds(checkout: Path, scratch: Path, command: str, *keys: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, checkout / "neuri" / "cli" / f"{command}.py", *keys],
        cwd=scratch,
        env=os.environ | {"XDG_CACHE_HOME": str(scratch)},
        check=True,
        capture_output=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _campaign(checkout: Path, scratch: Path, tests: int, seed: int) -> float:
    shutil.rmtree(scratch / "fuzz_report", ignore_errors=True)
    shutil.copytree(scratch / "warm", scratch / "fuzz_report")
    keys = f"fuzz.max_tests={tests}", f"fuzz.seed={seed}", "fuzz.jobs=1"
    return _cpu_seconds(checkout, scratch, "fuzz", *keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=lambda text: Path(text).resolve())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tests", type=int, default=5000)
    arguments = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        sides = [(_HERE, Path(ours)), (arguments.other, Path(theirs))]
        for side in sides:
            _cpu_seconds(*side, "dtype_test")
            _cpu_seconds(*side, "fuzz", "fuzz.root=warm", "fuzz.max_tests=15000", "fuzz.seed=0")
        for seed in range(1, arguments.rounds + 1):
            costs = {}
            for side in sides if seed % 2 else sides[::-1]:
                start_up = _campaign(*side, 1, seed)
                costs[side] = _campaign(*side, arguments.tests, seed) - start_up
                speed = arguments.tests / costs[side]
                print(f"{side[0]}: {speed:.0f} tests per CPU-second, start-up {start_up:.1f} s")
            ratios.append(costs[sides[1]] / costs[sides[0]])
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"Speed over the other's: {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
