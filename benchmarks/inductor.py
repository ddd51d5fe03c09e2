"""Operators per CPU-second through torch.compile: the fast build beside another checkout's build.

    git worktree add ../older COMMIT
    python benchmarks/inductor.py ../older

Both compile and run the same 40-node models, each in a process of its own that has compiled one
other model first. The time includes the C++ compiler's. Without a checkout, the other side is this
one's plain build.
"""

import argparse
import gc
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from neuri.abstract.source import Source
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create

_HERE = Path(__file__).resolve().parents[1]
_NODES = 40


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def _serve(options: dict[str, Any]) -> None:
    """Compile and run the model of each folder on standard input, and print the seconds."""
    backend = create(BackendSpec("pt2", format="torch", options=options))
    backend.load()
    # As the fork server does.
    gc.freeze()
    for line in sys.stdin:
        folder = Path(line.strip())
        inputs = pickle.loads((folder / "oracle.pkl").read_bytes())["input"]
        weights = dict(np.load(folder / "weights.npz"))
        source, before = Source((folder / "model.py").read_text(), weights, inputs), _cpu_seconds()
        try:
            backend.compile(source, "inductor", lambda stage: None)(inputs)
            print(_cpu_seconds() - before, flush=True)
        except Exception:
            print("nan", flush=True)


def _start(checkout: Path, scratch: Path, options: dict[str, Any]) -> "subprocess.Popen[str]":
    scratch.mkdir()
    variables = {"PYTHONPATH": str(checkout), "NEURI_SCRATCH": str(scratch), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, __file__, "--serve", json.dumps(options)],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def _seconds(server: Any, folder: Path) -> float:
    print(folder, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def _models(folder: Path, count: int) -> list[Path]:
    seeds = ",".join(map(str, range(count)))
    keys = "model.type=torch", f"mgen.max_nodes={_NODES}", f"mgen.seed={seeds}"
    command = [sys.executable, str(_HERE / "neuri" / "cli" / "model_gen.py"), "--multirun", *keys]
    subprocess.run(
        [*command, f"mgen.save={folder}/${{mgen.seed}}"], check=True, capture_output=True
    )
    return [folder / str(seed) for seed in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", default=_HERE, type=lambda text: Path(text).resolve())
    parser.add_argument("--models", type=int, default=12)
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve == {}:
        return _serve({})
    if arguments.serve:
        # As the fork server does. The other checkout may not have it.
        from neuri.util.frame_stack import call_with_room

        return call_with_room(lambda: _serve(arguments.serve))
    with tempfile.TemporaryDirectory() as name:
        warm_up, *models = _models(Path(name), arguments.models + 1)
        with (
            _start(_HERE, Path(name, "ours"), {"fast_build": True}) as ours,
            _start(arguments.other, Path(name, "theirs"), {}) as theirs,
        ):
            rows = [
                [_seconds(side, each) for side in (ours, theirs)] for each in [warm_up, *models]
            ]
    # A model that hits a compiler's bug is left out on both sides.
    seconds = np.array([row for row in rows[1:] if np.isfinite(row).all()])
    speeds, ratios = _NODES / seconds.mean(0), seconds[:, 1] / seconds[:, 0]
    print(
        f"{len(seconds)} models: {speeds[0]:.1f} operators per CPU-second, beside {speeds[1]:.1f}"
    )
    print(
        f"Ratio: {speeds[0] / speeds[1]:.2f} (by model, {ratios.min():.2f} to {ratios.max():.2f})"
    )


if __name__ == "__main__":
    main()
