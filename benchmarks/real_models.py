"""`model_check` and `model_exec` on real networks.

python benchmarks/real_models.py --more PATH/TO/all-MiniLM-L6-v2/onnx/model.onnx
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.networks import LIGHT, light_network, resnet18


def neuri(command: str, *keys: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    script, began = Path(sys.path[0], "neuri", "cli", f"{command}.py"), time.monotonic()
    done = subprocess.run([sys.executable, script, *keys], capture_output=True, text=True)
    return time.monotonic() - began, done


def models(folder: Path, more: list[Path]) -> Iterator[tuple[Path, Counter[str]]]:
    """Each with the counts that its own library gives."""
    import torch

    for name in sorted(path.stem.removeprefix("light_") for path in LIGHT.glob("*.onnx")):
        onnx.save(model := light_network(name), path := folder / f"{name}.onnx")
        yield path, Counter(node.op_type for node in model.graph.node)
        path.unlink()
    for path in more:
        yield path, Counter(node.op_type for node in onnx.load(path).graph.node)
    program = torch.export.export(resnet18(), (torch.zeros(1, 3, 224, 224),))
    torch.export.save(program, path := folder / "resnet18.pt2")
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    yield path, Counter(target._schema.name for target in calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--more", type=Path, nargs="*", default=[], help="further ONNX files")
    arguments = parser.parse_args()
    print("| Model | Nodes | Counts match | `model_check`, warm | `model_exec` |")
    with tempfile.TemporaryDirectory() as folder:
        for path, counts in models(Path(folder), arguments.more):
            keys = f"model.path={path}", "mgen.seed=0", f"out.json={folder}/check.json"
            checking = [neuri("model_check", *keys) for _ in range(2)][1][0]
            found = Counter[str]()
            for row in json.loads(Path(folder, "check.json").read_text())["operators"]:
                found[row["operator"]] += row["count"]
            running, done = neuri("model_exec", *keys)
            verdict = (done.stdout.splitlines() + done.stderr.splitlines())[-1].strip()
            cells = (
                path.name,
                counts.total(),
                found == counts,
                f"{checking:.1f} s",
                f"{running:.0f} s",
            )
            print(f"| {' | '.join(map(str, cells))}: {verdict} |", flush=True)


if __name__ == "__main__":
    main()
