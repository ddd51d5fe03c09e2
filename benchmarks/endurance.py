"""Whether a long campaign's memory, disk use and speed stay level.

python benchmarks/endurance.py onnxruntime --time 1h --root FOLDER
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks._running import command
from neuri.report.atomic_dir import finding_folders
from neuri.report.summary import Summary

_EVERY, _SETTLED = 10.0, 300.0


class Sample(NamedTuple):
    seconds: float
    tests: int
    findings: int
    # In MB.
    supervisor: float
    agents: float
    report: float
    temporary: float
    # CPU seconds for a fixed loop, which shows how the machine's own speed drifts.
    yardstick: float


def _megabytes(folder: Path) -> float:
    total = 0
    for place, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(place, name)).st_size
    return total / 1e6


def _sample(supervisor: psutil.Process, root: Path, scratch: Path) -> Sample:
    summary, began = Summary.load(root), time.process_time()
    sum(number * number for number in range(200_000))
    yardstick = time.process_time() - began
    memory = [each.memory_info().rss / 1e6 for each in (supervisor, *supervisor.children())]
    counts = summary.seconds, summary.tests, len(finding_folders(root))
    disk = _megabytes(root), _megabytes(scratch)
    return Sample(*counts, memory[0], sum(memory[1:]), *disk, yardstick)


def _speeds(summary: Summary, samples: list[Sample], tenth: int) -> tuple[float, float, float]:
    """Tests per second, per CPU-second, and per CPU-second on a machine of steady speed."""
    times, tests, _, spent = np.array(summary.timeline).T
    start, end = summary.seconds * (tenth - 1) / 10, summary.seconds * tenth / 10
    done, cpu = (
        float(np.diff(np.interp([start, end], times, column))[0]) for column in (tests, spent)
    )
    drift = statistics.mean(s.yardstick for s in samples if start <= s.seconds <= end)
    return done / (end - start), done / cpu, done / cpu * drift


def _conclude(samples: list[Sample], summary: Summary) -> None:
    print("| Seconds | Tests | Findings | Supervisor | Agents | Report | Temporary, in MB |")
    for sample in [*samples[:: max(len(samples) // 10, 1)], samples[-1]]:
        print("| " + " | ".join(f"{number:,.1f}" for number in sample[:-1]) + " |")
    later = [sample for sample in samples if sample.seconds >= _SETTLED] or samples
    for name in ("supervisor", "agents"):
        sizes = [getattr(sample, name) for sample in later]
        print(f"Memory of the {name} after five minutes: at most {max(sizes) / sizes[0] - 1:+.1%}")
    print(f"Temporary files: at most {max(sample.temporary for sample in samples):,.0f} MB")
    second, last = _speeds(summary, samples, 2), _speeds(summary, samples, 10)
    ratios = ", ".join(f"{b / a:.0%}" for a, b in zip(second, last, strict=True))
    print(f"The last tenth over the second, by the clock, CPU time and the yardstick: {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("keys", nargs="*", help="further keys of fuzz")
    parser.add_argument("--time", default="1h")
    parser.add_argument("--root", type=Path, required=True, help="a new folder")
    arguments, samples = parser.parse_args(), []
    keys = f"backend.type={arguments.backend}", f"fuzz.time={arguments.time}", *arguments.keys
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TMPDIR": scratch, "XDG_CACHE_HOME": scratch}
        fuzz = command("fuzz", *keys, f"fuzz.root={arguments.root}")
        with subprocess.Popen(fuzz, env=environment) as process:
            supervisor = psutil.Process(process.pid)
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    samples.append(_sample(supervisor, arguments.root, Path(scratch)))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EVERY)
    _conclude(samples, Summary.load(arguments.root))


if __name__ == "__main__":
    main()
