"""What a campaign finds: distinct findings over time, known bugs rediscovered, and passes fired.

    python benchmarks/discovery.py campaigns onnxruntime tvm --time 10m --root reports
    python benchmarks/discovery.py passes --nnsmith PATH/TO/ITS/ENVIRONMENT/bin/python

Both also run with motifs off and with steering off. A campaign whose folder exists is only read.
"""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx

from benchmarks._running import command
from neuri.analysis.onnx_import import imported
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox
from neuri.reduction.editable_graph import EditableGraph
from neuri.report.atomic_dir import finding_folders
from neuri.report.finding import FINDING, Finding, read_finding
from neuri.report.summary import Summary
from neuri.triage.cause import same_bug
from neuri.triage.context import Context
from neuri.triage.diagnosis import Diagnosis
from neuri.triage.failure import Failure
from neuri.triage.grade import Grade
from neuri.triage.pipeline import diagnose

_HERE = Path(__file__).resolve().parent
_VARIANTS = {"default": [], "no motifs": ["mgen.motifs=false"], "no steering": ["fuzz.steer=false"]}


def fuzz(*keys: str) -> None:
    subprocess.run(command("fuzz", *keys), check=True, capture_output=True)


@cache
def known_bugs(backend: str, cases: Path) -> dict[str, Diagnosis]:
    """Each as the fuzzer would reduce and name it."""
    spec, found = BackendSpec(backend), {}
    with Sandbox([spec], create(spec).timeout, ["neuri.execution.executor"]) as sandbox:
        for folder in sorted(cases.glob(f"{backend}-*")):
            entries = json.loads((folder / "inputs.json").read_text()).items()
            inputs = {n: np.array(x["data"], x["dtype"]).reshape(x["shape"]) for n, x in entries}
            case, _ = imported(
                onnx.parser.parse_model((folder / "model.onnxtxt").read_text()), inputs
            )
            # Under the generator's names, which a signature leaves out of a message.
            case = EditableGraph.of(case).built()
            executor = Executor(sandbox)
            if (outcome := executor.run_and_judge(spec, case)).verdict.is_bug:
                failure = Failure(0, spec, case, outcome, executor.expected(spec, case))
                found[folder.name] = diagnose(Context(executor), failure)
    return found


def rediscovers(finding: Finding, bug: Diagnosis) -> bool:
    return any(same_bug(one, other) for one in finding.causes or () for other in bug.causes)


def campaigns(arguments: argparse.Namespace) -> None:
    print("| Back end | Variant | Tests | Bugs at 10%, 50%, 100% of the time | Rediscovered |")
    for backend in arguments.backends:
        for name in arguments.variants:
            root = arguments.root / f"{backend}-{name.replace(' ', '-')}"
            if not root.exists():
                fuzz(
                    f"backend.type={backend}",
                    f"fuzz.time={arguments.time}",
                    f"fuzz.root={root}",
                    *_VARIANTS[name],
                )
            findings = [read_finding(folder / FINDING) for folder in finding_folders(root)]
            summary, bugs = Summary.load(root), known_bugs(backend, arguments.cases)
            counted = [finding for finding in findings if finding.graded is Grade.BUG]
            times = [(finding.found_after or 0) / summary.seconds for finding in counted]
            counts = ", ".join(str(sum(time <= share for time in times)) for share in (0.1, 0.5, 2))
            missed = [
                n for n, bug in bugs.items() if not any(rediscovers(f, bug) for f in findings)
            ]
            found = f"{len(bugs) - len(missed)} of {len(bugs)}"
            print(f"| {backend} | {name} | {summary.tests:,} | {counts} | {found} |", flush=True)
            print(f"  missed: {', '.join(missed)}")


def _fired(paths: list[Path]) -> set[str]:
    backend, fired = create(BackendSpec("onnxruntime")), set()
    for path in paths:
        try:
            fired.update(backend.fired(path.read_bytes()))
        except Exception:
            continue
    return fired


def fired_by(folder: Path, count: int) -> str:
    """Ten models that crash ONNX Runtime between them are left out."""
    paths, fired = sorted(folder.rglob("model.onnx"))[:count], set[str]()
    for start in range(0, len(paths), 10):
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            try:
                fired |= pool.submit(_fired, paths[start : start + 10]).result()
            except BrokenProcessPool:
                continue
    return f"{len(paths):,} | {len(fired)} |\n  {', '.join(sorted(fired))}"


def passes(arguments: argparse.Namespace) -> None:
    create(BackendSpec("onnxruntime")).load()
    print("| Generator | Ten-node models | Transformers fired |")
    for name in arguments.variants:
        with tempfile.TemporaryDirectory() as scratch:
            keys = [
                f"fuzz.max_tests={arguments.models}",
                f"fuzz.save_test={scratch}/all",
                "fuzz.seed=1",
            ]
            fuzz(*keys, f"fuzz.root={scratch}/report", *_VARIANTS[name])
            print(
                f"| neuri, {name} | {fired_by(Path(scratch, 'all'), arguments.models)}", flush=True
            )
    if arguments.nnsmith:
        with tempfile.TemporaryDirectory() as scratch:
            baseline = [
                arguments.nnsmith,
                _HERE / "nnsmith_baseline.py",
                "10",
                "3600",
                "1",
                "unused.json",
            ]
            subprocess.run([*baseline, str(arguments.models)], cwd=scratch, capture_output=True)
            print(f"| NNSmith 0.1.0 | {fired_by(Path(scratch, 'models'), arguments.models)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("campaigns", "passes"))
    parser.add_argument("backends", nargs="*", default=["onnxruntime", "tvm"])
    parser.add_argument("--variants", nargs="*", choices=_VARIANTS, default=list(_VARIANTS))
    parser.add_argument("--time", default="10m")
    parser.add_argument("--root", type=Path, default=Path("discovery"))
    parser.add_argument("--cases", type=Path, default=_HERE.parent / "tests" / "cases" / "bugs")
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--nnsmith", type=lambda text: Path(text).absolute())
    arguments = parser.parse_args()
    (campaigns if arguments.measure == "campaigns" else passes)(arguments)


if __name__ == "__main__":
    main()
