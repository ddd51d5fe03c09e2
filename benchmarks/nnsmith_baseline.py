"""Time NNSmith 0.1.0's fuzzing loop on ONNX Runtime. `speed.py` runs this in its environment.

    python nnsmith_baseline.py NODES SECONDS SEED RESULT.json [MODELS]

Its start-up and its dtype probe are left out of the time, and its crash isolation stays off. With
MODELS it runs none, but saves so many under `models/`, for `discovery.py`.
"""

import contextlib
import json
import sys
import time
from functools import partial
from itertools import count as count_from
from math import prod
from pathlib import Path
from typing import Any

import onnx
import torch
from hydra import compose, initialize_config_module
from nnsmith.abstract.op import Reshape
from nnsmith.cli.fuzz import FuzzingLoop


def start(nodes: int, seconds: int, seed: int) -> Any:
    """Build the loop, with the three changes that it needs on today's PyTorch and ONNX."""
    torch.set_num_threads(1)
    torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    vars(onnx)["_serialize"] = lambda model: model.SerializeToString()
    unpatched = Reshape.requires
    Reshape.requires = lambda op, shapes: [
        *unpatched(op, shapes),
        *[dim > 0 for dim in op.target_shape],
    ]
    keys = {
        "model.type": "onnx",
        "backend.type": "onnxruntime",
        "mgen.max_nodes": nodes,
        "fuzz.time": seconds,
        "fuzz.seed": seed,
        "fuzz.root": f"nnsmith-{nodes}-{seed}",
    }
    with initialize_config_module("nnsmith.config", version_base=None):
        loop = FuzzingLoop(compose("main", [f"{key}={value}" for key, value in keys.items()]))
    Reshape.requires = unpatched
    return loop


def save(loop: Any, count: int) -> None:
    for seed in count_from(int(sys.argv[3]) << 20):
        saved = len(list(Path().glob("models/*")))
        if saved == count:
            return
        # Its own loop goes on after a model that it cannot make.
        with contextlib.suppress(Exception):
            model = loop.make_testcase(seed).model.native_model
            Path("models", str(saved)).mkdir(parents=True)
            onnx.save(model, f"models/{saved}/model.onnx")


def main() -> None:
    loop = start(*map(int, sys.argv[1:4]))
    if sys.argv[5:]:
        return save(loop, int(sys.argv[5]))
    sizes: list[int] = []
    nodes: list[int] = []
    build = loop.ModelType.from_gir

    def noting(ir: Any, **options: Any) -> Any:
        sizes.extend(prod(tensor.shape) for tensor in ir.vars.values())
        nodes.append(ir.n_compute_inst())
        return build(ir, **options)

    loop.ModelType.from_gir = noting
    began = time.process_time()
    loop.run()
    result = {
        "cpu_seconds": time.process_time() - began,
        "tests": loop.status.n_testcases,
        "nodes": sum(nodes) / len(nodes),
        "sizes": sizes,
    }
    Path(sys.argv[4]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
