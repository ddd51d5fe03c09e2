"""Fuzz an old release of a compiler, and count the findings that its current release has fixed.

    python3 -m venv ../old && ../old/bin/pip install onnxruntime==1.20.1
    python benchmarks/fixed_upstream.py onnxruntime --python ../old --time 5m --root FOLDER

A fix is upstream's own word that a finding was a bug, so this measure needs no labels of ours.
"""

import argparse
import subprocess
from collections import Counter
from pathlib import Path

from benchmarks._running import command
from neuri.report.atomic_dir import finding_folders
from neuri.report.finding import FINDING, read_finding
from neuri.report.recheck import stored_statuses
from neuri.triage.grade import Grade


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("keys", nargs="*", help="further keys of fuzz")
    parser.add_argument("--python", required=True, help="the old release's environment")
    parser.add_argument("--time", default="5m")
    parser.add_argument("--root", type=Path, required=True, help="a new folder")
    given = parser.parse_args()
    both = f"backend.type={given.backend}", f"fuzz.root={given.root}"
    old = f"backend.python={given.python}", f"fuzz.time={given.time}", *given.keys
    subprocess.run(command("fuzz", *both, *old), check=True, stdout=subprocess.DEVNULL)
    subprocess.run(command("recheck", *both), check=True, stdout=subprocess.DEVNULL)
    rechecked = stored_statuses(given.root)
    findings = {path.name: read_finding(path / FINDING) for path in finding_folders(given.root)}
    bugs = {name: finding for name, finding in findings.items() if finding.graded is Grade.BUG}
    for name, finding in bugs.items():
        print(f"{rechecked[name].status:<12}{finding.title}")
    counts = Counter(rechecked[name].status for name in bugs)
    print(
        f"Of {len(bugs)} bugs: {', '.join(f'{n} {status}' for status, n in counts.most_common())}"
    )


if __name__ == "__main__":
    main()
