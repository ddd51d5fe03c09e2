"""For each back end and graph size: operators per CPU-second, and the framework's share of them.

    python benchmarks/backends.py pt2 xla --nodes 10 20 40

Each back end first fuzzes for a while, to warm its support table and its compiler's own caches.
Only tests that pass count towards the rate, since a failure hides the rest of its graph. The time
is the worker's, its compiler's child processes included, and leaves out triage.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from neuri.backends.registry import find

_BACK_ENDS = ("onnxruntime", "tvm", "pt2", "torchjit", "xla", "tflite")
_FUZZ = Path(__file__).resolve().parents[1] / "neuri" / "cli" / "fuzz.py"


def fuzz(backend: str, nodes: int, seconds: float, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as root:
        keys = [f"backend.type={backend}", f"mgen.max_nodes={nodes}", f"fuzz.time={seconds}"]
        keys += [f"fuzz.seed={seed}", f"fuzz.root={root}", "fuzz.jobs=1"]
        subprocess.run([sys.executable, _FUZZ, *keys], check=True, capture_output=True)
        return dict(json.loads(Path(root, "summary.json").read_text()))


def row(backend: str, nodes: int, seconds: float) -> str:
    summary = fuzz(backend, nodes, seconds, seed=1)
    tests, verdicts, phases = summary["tests"], summary["verdicts"], summary["cpu_seconds"]
    spent = sum(phases.values()) - phases["triage"]
    cells = (
        backend,
        nodes,
        tests,
        f"{tests / spent:.2f}",
        f"{verdicts['pass'] / tests:.0%}",
        f"{verdicts['pass'] * nodes / spent:.1f}",
        f"{phases['backend'] / spent:.1%}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=_BACK_ENDS)
    parser.add_argument("--nodes", type=int, nargs="+", help="default: the back end's own")
    parser.add_argument("--seconds", type=float, default=60, help="for each row")
    parser.add_argument("--warm-up", type=float, default=120, help="seconds; 0 if all is warm")
    arguments = parser.parse_args()
    print("| Back end | Nodes | Tests | Tests/s | Pass | Operators/s | Framework's share |")
    for backend in arguments.backends:
        if arguments.warm_up:
            fuzz(backend, find(backend).nodes, arguments.warm_up, seed=0)
        for nodes in arguments.nodes or [find(backend).nodes]:
            print(row(backend, nodes, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
