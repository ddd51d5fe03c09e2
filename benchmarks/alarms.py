"""Run a long campaign and examine every alarm, not only the few examples that a report keeps.

    python benchmarks/alarms.py --tests 100000

Each alarm is matched against the ONNX Runtime bugs that are understood, and its model is run on
`onnx.reference` as a second opinion. What neither accounts for is printed, to be examined.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

from neuri.abstract.binding import bind
from neuri.abstract.op import Call
from neuri.analysis.judge import judge
from neuri.backends.base import BackendSpec
from neuri.backends.support import Gap
from neuri.formats.folder import save_test
from neuri.formats.onnx_writer import to_onnx
from neuri.fuzzer.batches import BatchResult
from neuri.fuzzer.plans import RandomPlan
from neuri.fuzzer.pool import Pool
from neuri.fuzzer.signature import signature
from neuri.fuzzer.summary import Summary
from neuri.fuzzer.trials import Batch, Failure
from neuri.generators.settings import Settings
from neuri.ops import record
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict

# Each cause, and the condition on the node at fault under which it applies.
CAUSES: dict[str, Callable[[Call], bool]] = {
    "pooling computes SAME padding from the undilated window": lambda call: (
        call.op.onnx in ("MaxPool", "AveragePool")
        and call["auto_pad"].startswith("SAME")
        and max(call["dilations"] or (1,)) > 1
    ),
    "Resize copies its input when the scales leave the shape as it is": lambda call: (
        call.op.onnx == "Resize" and bool(call["scales"]) and call.outputs[0] == call.x
    ),
}


def cause(failure: Failure) -> str | None:
    graph = failure.case.graph
    node = graph.producer(failure.outcome.output) or graph.nodes[-1]
    call, _ = bind(record(node.op), node, graph, graph.constants | graph.pinned)
    return next((name for name, applies in CAUSES.items() if applies(call)), None)


def second_opinion(failure: Failure) -> str:
    graph, inputs = failure.case
    try:
        with warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(to_onnx(graph)).run(None, inputs)
    except Exception:
        return "cannot run it"
    outputs = dict(zip(graph.outputs, map(np.asarray, results), strict=True))
    agrees = judge(outputs, graph, evaluate(failure.case)).verdict is Verdict.PASS
    return "agrees with us" if agrees else "differs from us"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--optmax", action="store_true")
    parser.add_argument("--method", default="concolic")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--save", type=Path, help="folder for the alarms that are not explained")
    arguments = parser.parse_args()

    spec = BackendSpec(arguments.backend, arguments.optmax)
    plan = RandomPlan(Settings(max_nodes=10, method=arguments.method), arguments.seed)
    summary, template = Summary(), Batch(plan, (spec,))
    failures: list[Failure] = []
    gaps: list[Gap] = []

    def collect(results: list[BatchResult]) -> None:
        for result in results:
            summary.count(result)
            failures.extend(result.failures)
            gaps.extend(result.gaps)
            for tested in result.tested:
                if tested.verdict is Verdict.INVALID:
                    print("invalid:", tested.reason)

    def batch_of(indexes: range) -> Batch:
        return replace(template, indexes=indexes, gaps=tuple(gap.usage for gap in gaps))

    with Pool([spec], arguments.jobs, timeout=60) as pool:
        pool.start()
        pool.run(range(arguments.tests), batch_of, collect)

    print(dict(summary.verdicts))
    table: Counter[tuple[str, str]] = Counter()
    for failure in failures:
        known = cause(failure) if spec.type == "onnxruntime" else None
        table[known or f"UNEXPLAINED {signature(failure)}", second_opinion(failure)] += 1
        if known is None and arguments.save:
            folder = arguments.save / f"{failure.operator}-{failure.seed}"
            save_test(folder, failure.case, evaluate(failure.case))
            (folder / "message.txt").write_text(failure.outcome.message)
    for (name, opinion), count in sorted(table.items()):
        print(f"{count:6}  {name}; onnx.reference {opinion}")


if __name__ == "__main__":
    main()
