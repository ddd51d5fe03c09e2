"""Tests per CPU-second, beside NNSmith 0.1.0 and beside the bare compiler, in one run.

    python benchmarks/speed.py --nnsmith PATH/TO/ITS/ENVIRONMENT/bin/python

Our time is that of every process of `neuri fuzz`, with default settings and one worker: supervisor,
crash isolation and triage included. Both tools have a warm support cache, and neither's start-up
is counted. Our runs start with the findings of an earlier one, as all but a campaign's first
minutes do; a new finding's reduction is counted.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks._running import command
from neuri.formats.onnx.format import MODEL
from neuri.formats.storage import case_dir
from neuri.formats.storage.graph_json import load_graph
from neuri.formats.storage.oracle_file import load_oracle
from neuri.report.summary import Summary

# One part in so many of a campaign's tests is saved, for the bare compiler and the tensor sizes.
_SAMPLED = 5
_CHUNK = 200
_WARM = Path("warm")


class Run(NamedTuple):
    tests: int
    cpu_seconds: float
    # For our own runs: the workers' time by phase.
    phases: dict[str, float]

    @property
    def cost(self) -> float:
        return self.cpu_seconds / self.tests


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def neuri(name: str, **keys: object) -> None:
    arguments = [f"{key.replace('__', '.')}={value}" for key, value in keys.items()]
    subprocess.run(command(name, *arguments), check=True, capture_output=True)


def fuzz(tests: int, seed: int = 1, jobs: int = 1, **keys: object) -> Run:
    """It continues a copy of the folder `warm`, so that the commonest findings are repeats."""
    root = Path(tempfile.mkdtemp(dir="."))
    if _WARM.exists() and "backend__type" not in keys:
        shutil.copytree(_WARM, root, dirs_exist_ok=True)
    earlier, before = Summary.load(root), _children_cpu()
    neuri("fuzz", fuzz__root=root, fuzz__max_tests=tests, fuzz__seed=seed, fuzz__jobs=jobs, **keys)
    spent, now = _children_cpu() - before, Summary.load(root)
    phases = {name: cost - earlier.cpu_seconds[name] for name, cost in now.cpu_seconds.items()}
    return Run(now.tests - earlier.tests, spent, phases)


def _bare(folders: list[Path]) -> float:
    import onnxruntime as ort

    models = [
        ((path / MODEL).read_bytes(), load_oracle(path / case_dir.ORACLE).input) for path in folders
    ]
    began = 0.0
    # The first session of a process pays for the library's own start-up.
    for number, (model, inputs) in enumerate([models[0], *models]):
        began = time.process_time() if number == 1 else began
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        try:
            ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, inputs)
        except Exception:
            continue
    return time.process_time() - began


def bare(folders: list[Path]) -> Run:
    """ONNX Runtime loading and running the models. A chunk that crashes it is left out."""
    tests, seconds = 0, 0.0
    for start in range(0, len(folders), _CHUNK):
        chunk = folders[start : start + _CHUNK]
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            try:
                seconds += pool.submit(_bare, chunk).result()
            except BrokenProcessPool:
                continue
        tests += len(chunk)
    return Run(tests, seconds, {})


def tensor_sizes(folders: list[Path]) -> list[int]:
    """Of every tensor, shape operands and scalar constants included."""
    graphs = (load_graph(path / case_dir.GRAPH) for path in folders)
    return [tensor.size for graph in graphs for tensor in graph.types.values()]


def nnsmith(python: Path, nodes: int, seconds: int, seed: int) -> dict[str, Any]:
    script, result = Path(__file__).resolve().with_name("nnsmith_baseline.py"), Path("nnsmith.json")
    # With no crash isolation, a crash of ONNX Runtime ends its run. Another seed is then tried.
    for attempt in range(5):
        numbers = map(str, (nodes, seconds, seed + 1000 * attempt))
        done = subprocess.run([python, script, *numbers, result], capture_output=True)
        if done.returncode >= 0:
            break
    if done.returncode:
        sys.exit(f"NNSmith ended with code {done.returncode}:\n{done.stderr.decode()[-2000:]}")
    return dict(json.loads(result.read_text()))


def _row(table: Table, name: str, nodes: float, runs: list[Run], sizes: list[int]) -> None:
    speed = np.median([1 / run.cost for run in runs])
    median, p90 = np.percentile(sizes, [50, 90])
    large = np.mean(np.array(sizes) > 1000)
    cells = (
        f"{nodes:.1f}",
        f"{speed:,.1f}",
        f"{median:,.0f}",
        f"{p90:,.0f}",
        f"{large:.0%}",
    )
    table.add_row(name, *cells)


def _total(runs: list[Run]) -> Run:
    phases = {name: sum(run.phases[name] for run in runs) for name in runs[0].phases}
    return Run(sum(run.tests for run in runs), sum(run.cpu_seconds for run in runs), phases)


def _shares(run: Run) -> str:
    return ", ".join(f"{name} {spent / run.cpu_seconds:.1%}" for name, spent in run.phases.items())


def _spread(slower: list[Run], faster: list[Run]) -> str:
    ratios = [one.cost / other.cost for one, other in zip(slower, faster, strict=True)]
    return f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def at_size(nodes: int, arguments: argparse.Namespace, table: Table) -> tuple[list[Run], list[str]]:
    """The tools take turns, because the speed of a shared machine drifts."""
    tests = arguments.tests * 10 // max(nodes, 10)
    ours, alone, theirs, sizes, results, start_ups = [], [], [], [], [], []
    for seed in range(1, arguments.rounds + 1):
        saved = Path(f"saved-{nodes}-{seed}")
        fuzz(tests // _SAMPLED, seed, jobs=2, mgen__max_nodes=nodes, fuzz__save_test=saved)
        folders = sorted(saved.iterdir())
        sizes += tensor_sizes(folders)
        alone.append(bare(folders))
        start_up, whole = fuzz(1, seed).cpu_seconds, fuzz(tests, seed, mgen__max_nodes=nodes)
        ours.append(whole._replace(cpu_seconds=whole.cpu_seconds - start_up))
        start_ups.append(start_up)
        if arguments.nnsmith and nodes <= 10:
            results.append(nnsmith(arguments.nnsmith, nodes, arguments.seconds, seed))
            theirs.append(Run(results[-1]["tests"], results[-1]["cpu_seconds"], {}))
        shutil.rmtree(saved)
    _row(table, "neuri", nodes, ours, sizes)
    _row(table, "bare ONNX Runtime", nodes, alone, sizes)
    lines = [f"{nodes} nodes: {_shares(_total(ours))}", f"  cost over bare: {_spread(ours, alone)}"]
    lines[0] += f"; start-up {np.median(start_ups):.1f} s"
    if theirs:
        mean_nodes = float(np.mean([result["nodes"] for result in results]))
        _row(table, "NNSmith 0.1.0", mean_nodes, theirs, [n for r in results for n in r["sizes"]])
        lines.append(f"  speed over NNSmith: {_spread(theirs, ours)}")
    table.add_section()
    return ours, lines


def compare(arguments: argparse.Namespace) -> None:
    table = Table("", "nodes", "tests per CPU-s", "median size", "90th percentile", "over 1,000")
    neuri("dtype_test")
    if arguments.warm:
        shutil.copytree(arguments.warm, _WARM)
    neuri("fuzz", fuzz__root=_WARM, fuzz__max_tests=arguments.tests, fuzz__seed=0)
    runs = {nodes: at_size(nodes, arguments, table) for nodes in arguments.nodes}
    Console(width=110).print(table)
    print("Ratios are the median of the rounds, with their range.")
    print("\n".join(line for _, lines in runs.values() for line in lines))
    if not runs.keys() >= {10, 100}:
        return
    per_node = [run._replace(tests=run.tests * 10) for run in runs[100][0]]
    print(f"Cost of a node at 100 nodes over that at 10: {_spread(per_node, runs[10][0])}")


def on_tvm(tests: int) -> None:
    neuri("dtype_test", backend__type="tvm")
    run = fuzz(tests, jobs=2, backend__type="tvm")
    print(f"TVM: {1 / run.cost:.2f} tests per CPU-second: {_shares(run)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nnsmith", type=lambda text: Path(text).absolute())
    parser.add_argument("--nodes", type=int, nargs="+", default=[5, 10, 100])
    parser.add_argument("--rounds", type=int, default=5, help="0 leaves out ONNX Runtime")
    parser.add_argument("--seconds", type=int, default=15, help="of NNSmith in a round")
    parser.add_argument("--tests", type=int, default=10_000, help="of ours in a round")
    parser.add_argument("--tvm-tests", type=int, default=1000, help="0 leaves out TVM")
    parser.add_argument("--warm", type=lambda text: Path(text).absolute(), help="a report folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"XDG_CACHE_HOME": scratch, "OMP_NUM_THREADS": "1"}
        if arguments.rounds:
            compare(arguments)
        if arguments.tvm_tests:
            on_tvm(arguments.tvm_tests)


if __name__ == "__main__":
    main()
