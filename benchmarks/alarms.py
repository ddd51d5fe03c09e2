"""Run a long campaign and examine every alarm, not only the few examples that a report keeps.

    python benchmarks/alarms.py --tests 100000

Each alarm is matched against the ONNX Runtime bugs that are understood, and is put to two other
engines. What no cause accounts for is printed as UNEXPLAINED, to be examined.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from neuri.abstract.binding import bind
from neuri.abstract.dtypes import F16, F64, I8, I64, U8
from neuri.abstract.graph import Case, Node
from neuri.abstract.op import Call
from neuri.abstract.subgraph import part
from neuri.abstract.tensor import Array
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.config.schema import Config, GeneratorKeys
from neuri.config.settings import generator_settings
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.storage.case_dir import save_test
from neuri.fuzzer.batch import BatchResult
from neuri.fuzzer.case_sources import RandomSource
from neuri.fuzzer.fuzz_loop import Batch
from neuri.fuzzer.scheduler import BatchSource, Scheduler
from neuri.fuzzer.workers.pool import PoolConfig, WorkerPool
from neuri.fuzzer.workers.protocol import SandboxConfig
from neuri.ops import get_op
from neuri.ops._window import sweeps
from neuri.oracles.compare import judge_outputs
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.reduction.reducer import Reducer
from neuri.report.summary import Summary
from neuri.support.cache import UnsupportedUsage
from neuri.triage.failure import Failure
from neuri.triage.signature import same_failure
from neuri.triage.task import TriageResult

# Each cause, and the condition on the node at fault and its right result under which it applies.
CAUSES: dict[str, Callable[[Call, Array], object]] = {
    "pooling computes SAME padding from the undilated window": lambda call, result: (
        call.op.onnx in ("MaxPool", "AveragePool", "LpPool")
        and call["auto_pad"].startswith("SAME")
        and max(call["dilations"] or (1,)) > 1
    ),
    "Resize ignores a scale that leaves its axis as long as it was": lambda call, result: (
        call.op.onnx == "Resize"
        and any(
            scale != 1 and call.x.shape[axis] == result.shape[axis]
            for axis, scale in zip(
                call["axes"] or range(call.x.rank), call["scales"] or (), strict=False
            )
        )
    ),
    "int64 Pow and reductions round through float64": lambda call, result: (
        call.op.onnx.startswith(("Pow", "Reduce"))
        and call.x.dtype is I64
        and np.abs(result.astype(np.float64)).max(initial=0) > 2**53
    ),
    "Resize that keeps the shape ignores its region": lambda call, result: (
        call.op.onnx == "Resize"
        and call["coordinate_transformation_mode"] == "tf_crop_and_resize"
        and any(a == b for a, b in zip(call.x.shape, result.shape, strict=True))
    ),
    "Resize ignores negative axes when it keeps the aspect ratio": lambda call, result: (
        call.op.onnx == "Resize"
        and call["keep_aspect_ratio_policy"] != "stretch"
        and min(call["axes"] or [0]) < 0
    ),
    "Einsum refuses capitals in an implicit result, or spaces": lambda call, result: (
        call.op.onnx == "Einsum" and "->" not in call["equation"]
    ),
    "BatchNormalization in training overwrites its running statistics": lambda call, result: (
        call.op.onnx == "BatchNormalization" and call["training_mode"]
    ),
    "MatMulInteger of uint8 by int8 saturates pairs of products": lambda call, result: (
        call.op.onnx == "MatMulInteger" and [t.dtype for t in call.inputs[:2]] == [U8, I8]
    ),
    "float64 Shrink computes in float32": lambda call, result: (
        call.op.onnx == "Shrink" and call.x.dtype is F64
    ),
    "blocked quantisation refuses a scale of one element": lambda call, result: (
        call.op.onnx.endswith("uantizeLinear")
        and call.attrs.get("block_size")
        and call.inputs[1].size == 1
    ),
    "the casts around a float16 DequantizeLinear ignore its output_dtype": lambda call, result: (
        call.op.onnx == "DequantizeLinear" and call.attrs.get("output_dtype") is F16
    ),
}


def cut(executor: Executor, failure: Failure) -> Failure:
    """Only nodes are taken away, so that what is examined is what the generator made."""

    def failing(case: Case, wanted: Callable[[Outcome], bool]) -> Outcome | None:
        return outcome if wanted(outcome := executor.run_and_judge(failure.spec, case)) else None

    def same(case: Case) -> Outcome | None:
        return failing(
            case, lambda other: same_failure(create(failure.spec), reducer.outcome, other)
        )

    reducer = Reducer(failure.case, failure.outcome, same, "onnx", evaluate)
    reducer.cut()
    if reducer.trace_to(lambda case: failing(case, lambda other: other.aspect is Aspect.SHAPE)):
        reducer.cut()
    return failure._replace(case=reducer.case, outcome=reducer.outcome)


def at_fault(failure: Failure) -> tuple[Node, Call]:
    graph = failure.case.graph
    node = graph.producer(failure.outcome.output) or graph.nodes[-1]
    return node, bind(get_op(node.op), node, graph, graph.constants | graph.pinned)[0]


def cause(failure: Failure) -> str | None:
    """Of the nodes that the failure needs, the last first."""
    graph, values = failure.case.graph, evaluate(failure.case)
    for node in reversed(graph.nodes):
        call = bind(get_op(node.op), node, graph, graph.constants | graph.pinned)[0]
        for name, applies in CAUSES.items():
            if applies(call, values[node.outputs[0]].ref):
                return name
    return None


def forms(failure: Failure) -> Iterator[Case]:
    """The case, then its last node alone, so that another engine's own bugs matter less."""
    yield failure.case
    node, call = at_fault(failure)
    yield (alone := part(failure.case, [node], evaluate(failure.case)))
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        # The checker has confirmed the output's shape, and the least padding that gives it is this.
        pads = tuple(getattr(axis, side) for side in ("before", "after") for axis in sweeps(call))
        node = node._replace(attrs={**node.attrs, "auto_pad": "NOTSET", "pads": pads})
        yield Case(replace(alone.graph, nodes=(node,)), alone.inputs)


def on_reference(case: Case) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(to_onnx(case.graph)).run(None, case.inputs)


def on_tvm(case: Case) -> list[Array]:
    from neuri.backends.tvm import Tvm

    backend = Tvm(BackendSpec("tvm"))
    backend.load()
    model = to_onnx(case.graph).SerializeToString()
    return backend.compile(model, "none", lambda stage: None)(case.inputs)


def second_opinion(failure: Failure) -> str:
    for name, engine in (("onnx.reference", on_reference), ("unoptimised TVM", on_tvm)):
        for case in forms(failure):
            try:
                outputs = dict(zip(case.graph.outputs, map(np.asarray, engine(case)), strict=True))
                if judge_outputs(outputs, case.graph, evaluate(case)).verdict is Verdict.PASS:
                    return f"{name} agrees with us"
            except Exception:
                continue
    if failure.outcome.aspect is Aspect.SHAPE or failure.outcome.verdict is Verdict.ERROR:
        # The model declares our shapes, so this raises if ONNX infers others.
        onnx.checker.check_model(to_onnx(failure.case.graph), full_check=True)
        return "ONNX's shape inference agrees with us"
    return "NO OTHER ENGINE agrees with us"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--optmax", action="store_true")
    parser.add_argument("--method", default="concolic")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--save", type=Path, help="folder for the alarms that are still in doubt")
    arguments = parser.parse_args()

    spec = BackendSpec(arguments.backend, arguments.optmax)
    config = Config(mgen=GeneratorKeys(max_nodes=10, method=arguments.method))
    settings = generator_settings(config, [spec], for_campaign=True)
    # ONNX Runtime lacks the newest.
    plan = RandomSource(replace(settings, opsets=settings.opsets[:-1]), arguments.seed)
    summary, template = Summary(), Batch(plan, (spec,))
    failures: list[Failure] = []
    gaps: list[UnsupportedUsage] = []

    def collect(results: list[BatchResult | TriageResult]) -> None:
        for result in results:
            assert isinstance(result, BatchResult)
            result.count_into(summary)
            failures.extend(result.failures)
            gaps.extend(result.gaps)
            for tested in result.tests:
                if tested.verdict is Verdict.INVALID:
                    print("invalid:", tested.reason)

    def batch_of(indexes: range) -> Batch:
        return replace(template, indexes=indexes, gaps=tuple(gap.usage for gap in gaps))

    with WorkerPool([SandboxConfig((spec,), 60)], PoolConfig(arguments.jobs)) as workers:
        workers.start()
        Scheduler(workers).run(range(arguments.tests), {0: BatchSource(batch_of)}, None, collect)
    with Sandbox([spec], 60) as sandbox:
        failures = [cut(Executor(sandbox), failure) for failure in failures]

    print(dict(summary.verdicts))
    table: Counter[tuple[str, str]] = Counter()
    for failure in failures:
        known = cause(failure) if spec.type == "onnxruntime" else None
        opinion, operator = second_opinion(failure), at_fault(failure)[1].op.kind
        table[known or f"UNEXPLAINED {failure.outcome.verdict} at {operator}", opinion] += 1
        if arguments.save and (known is None or opinion.startswith("NO")):
            name = f"{failure.outcome.verdict}-{operator}-{failure.seed}"
            save_test(arguments.save / name, failure.case, evaluate(failure.case))
            (arguments.save / name / "message.txt").write_text(failure.outcome.message)
    for (name, opinion), count in sorted(table.items()):
        print(f"{count:6}  {name}; {opinion}")


if __name__ == "__main__":
    main()
