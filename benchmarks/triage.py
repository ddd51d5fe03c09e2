"""Run a default campaign, and measure how good its findings are and what triage cost.

    python benchmarks/triage.py tvm --time 10m --root tvm_report --every-alarm

Each `repro.py` is run again afterwards. `--every-alarm` then reduces, from scratch, each failure
that the campaign had only recognised as a repeat, and shows where that ends.
"""

import argparse
import statistics
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

from neuri.backends.registry import create
from neuri.cli import fuzz
from neuri.cli.hydra_app import launch
from neuri.cli.output.findings import tally
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox
from neuri.report.atomic_dir import finding_folders
from neuri.report.finding import FINDING, SCRIPT, describe, read_finding
from neuri.report.finding_dir import write_finding
from neuri.report.finding_store import FindingStore
from neuri.report.known_bugs import KnownBugs
from neuri.report.summary import Summary
from neuri.triage.context import Context
from neuri.triage.dedup import Duplicate
from neuri.triage.pipeline import diagnose
from neuri.triage.task import Triaged


def campaign(keys: list[str]) -> list[Duplicate]:
    repeats, add = [], FindingStore.add

    def recording(self: FindingStore, triaged: Triaged, seconds: float = 0.0) -> str:
        if isinstance(triaged, Duplicate):
            repeats.append(triaged._replace(failure=triaged.failure._replace(history=())))
        return add(self, triaged, seconds)

    with patch.object(FindingStore, "add", recording):
        if code := launch(fuzz.COMMAND, keys):
            sys.exit(code)
    return repeats


def script_fails(folder: Path) -> bool:
    done = subprocess.run([sys.executable, folder / SCRIPT], capture_output=True, text=True)
    return done.returncode == 1 and "BUG:" in done.stderr


def measure(root: Path) -> None:
    folders, summary = finding_folders(root), Summary.load(root)
    findings = [read_finding(folder / FINDING) for folder in folders]
    half = min(summary.timeline, key=lambda sample: abs(sample[0] - summary.seconds / 2))
    triage, total = (summary.timeline[-1][at] - half[at] for at in (2, 3))
    print(f"\nTriage in the second half: {triage / total:.1%} of the CPU time")
    if not findings:
        return
    print(tally(findings))
    lines = [len((folder / SCRIPT).read_text().splitlines()) for folder in folders]
    print(f"Lines of a script: median {statistics.median(lines)}")
    sizes = [len(finding.ops) for finding in findings]
    print(f"{len(findings)} findings; nodes: median {statistics.median(sizes)}, most {max(sizes)}")
    optimised = [f for f in findings if next(iter(f.levels.values()), "") == "pass"]
    named = sum(bool(finding.passes) for finding in optimised)
    print(f"{len(optimised)} pass at the first level, and {named} of those name a pass")
    with ThreadPoolExecutor(2) as threads:
        failing = list(threads.map(script_fails, folders))
    print(f"{sum(failing)} of {len(folders)} scripts reproduce")
    for folder, fails in zip(folders, failing, strict=True):
        if not fails:
            print(f"  not {folder.name}")


def every_alarm(repeats: list[Duplicate], root: Path) -> None:
    """One that ends at no finding of the campaign's is saved under `strays`."""
    keys, saved = FindingStore(root, lambda spec: "", KnownBugs()).keys, set()

    def reduced(share: list[Duplicate]) -> list[tuple[str, str]]:
        specs = {repr(repeat.failure.spec): repeat.failure.spec for repeat in share}
        timeout, pairs = max(create(spec).timeout for spec in specs.values()), []
        with Sandbox(list(specs.values()), timeout) as sandbox:
            for failure, identifier, _ in share:
                context = Context(Executor(sandbox), keys=keys)
                found = diagnose(context, failure)
                pairs.append((identifier, context.finding_of(found) or found.id))
                if not context.finding_of(found) and found.id not in saved:
                    saved.add(found.id)
                    finding = describe(found, sandbox.version(found.spec), failure.seed)
                    write_finding(root / "strays" / found.id, found, finding)
        return pairs

    with ThreadPoolExecutor(2) as threads:
        shares = threads.map(reduced, filter(None, (repeats[::2], repeats[1::2])))
        table = Counter(pair for share in shares for pair in share)
    agreeing = sum(count for (one, other), count in table.items() if one == other)
    print(f"{agreeing} of {len(repeats)} repeats reduce to the finding that they were counted for")
    for (counted, found), count in sorted(table.items()):
        if counted != found:
            print(f"{count:6}  counted for {counted}, reduced to {found}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("keys", nargs="*", help="further keys of fuzz")
    parser.add_argument("--time", default="10m")
    parser.add_argument("--root", type=Path, required=True, help="a new folder")
    parser.add_argument("--every-alarm", action="store_true")
    arguments = parser.parse_args()
    keys = [f"backend.type={arguments.backend}", f"fuzz.time={arguments.time}", *arguments.keys]
    repeats = campaign([*keys, f"fuzz.root={arguments.root}"])
    measure(arguments.root)
    if arguments.every_alarm:
        every_alarm(repeats, arguments.root)


if __name__ == "__main__":
    main()
