"""How many generated models ONNX's checker accepts, and how sharp the oracle is on them.

python benchmarks/validity.py
"""

import argparse
import time
from collections import Counter

import numpy as np
import onnx

from neuri.abstract.dtypes import F32
from neuri.abstract.numerics import Numerics
from neuri.formats.onnx.format import ONNX
from neuri.formats.onnx.writer import to_onnx
from neuri.generators.builder import Generated
from neuri.generators.generate import generate
from neuri.generators.settings import METHODS, Settings
from neuri.generators.space import Space
from neuri.oracles.relaxed import judge_relaxed, relaxed

_PLANTED_ERROR = np.float32(1.001)
_NUMERICS = Numerics(wraps=ONNX.wraps)


def examine(generated: Generated, counts: Counter[str]) -> None:
    graph, values = generated.case.graph, generated.values
    try:
        onnx.checker.check_model(to_onnx(graph), full_check=True)
        counts["valid"] += 1
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        print(error)
    outputs = {name: values[name].as_returned() for name in graph.outputs}
    counts["elements"] += sum(data.size for data in outputs.values())
    widest = relaxed(generated.case, {name: values[name] for name in outputs}, _NUMERICS)
    counts["judged"] += sum(int(value.determined().sum()) for value in widest.values())
    floats = [name for name in outputs if graph.types[name].dtype is F32]
    if any(outputs[name].any() for name in floats):
        with np.errstate(over="ignore"):
            outputs |= {name: outputs[name] * _PLANTED_ERROR for name in floats}
        counts["planted"] += 1
        outcome = judge_relaxed(outputs, generated.case, values, _NUMERICS)
        counts["caught"] += outcome.verdict.is_bug


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concolic", type=int, default=100_000, help="number of models")
    parser.add_argument("--symbolic", type=int, default=1000, help="for each symbolic method")
    parser.add_argument("--nodes", type=int, default=10)
    arguments = parser.parse_args()
    for method in METHODS:
        space = Space(Settings(max_nodes=arguments.nodes, method=method))
        models = arguments.concolic if method == "concolic" else arguments.symbolic
        counts: Counter[str] = Counter()
        seconds = 0.0
        for seed in range(models):
            began = time.process_time()
            generated = generate(space, seed)
            seconds += time.process_time() - began
            examine(generated, counts)
        print(
            f"{method}: {counts['valid']:,} of {models:,} valid, "
            f"{seconds / models * 1000:.1f} ms each; "
            f"{counts['judged'] / counts['elements']:.2%} of output elements judged; a 0.1% error "
            f"caught in {counts['caught'] / counts['planted']:.2%} of {counts['planted']:,} graphs"
        )


if __name__ == "__main__":
    main()
