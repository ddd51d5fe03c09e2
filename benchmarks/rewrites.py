"""Count the alarms on a back end that applies only legal rewrites, and measure the sharpness.

    python benchmarks/rewrites.py --tests 100000

Even seeds draw from the whole catalogue. Odd ones draw from arithmetic and from the operators that
magnify its rounding, so that most of them have something to rewrite.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import Case
from neuri.abstract.outputs import RunResult
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.execution.job import Job
from neuri.execution.judge import judge
from neuri.formats.onnx.default_unsupported import unportable
from neuri.generators.generate import generate
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.oracles.base import Values
from neuri.oracles.compare import judge_outputs
from neuri.oracles.verdict import Outcome, Stage, Verdict

PLUGIN = str(Path(__file__).with_name("rewriting_backend.py"))
ALARMS = "false alarms"
SPARED = "wrong for the graph as written, and right for its rewrites"
PLANTED, CAUGHT, CAUGHT_AS_WRITTEN = "planted", "caught", "caught as written"
_PLANTED_ERROR = np.float32(1.001)
_ARITHMETIC = (
    "Add Sub Mul Div Sum Pow Neg Reciprocal MatMul Gemm Conv ReduceSum ReduceMean Transpose "
    "Relu Clip Floor Ceil Round Sign Sqrt Log Cast Equal Less Where ArgMax "
    "QuantizeLinear DequantizeLinear"
)


def _no_eager(case: Case, variant: object = None) -> Outcome:
    raise AssertionError("an ONNX model has no eager mode")


def _run(backend: Backend, job: Job, level: str) -> RunResult | Outcome:
    try:
        arrays = backend.compile(job.model, level, lambda stage: None)(job.inputs)
    except Exception as error:
        verdict = Verdict.UNSUPPORTED if backend.unsupported("", error) else Verdict.ERROR
        return Outcome(verdict, Stage.RUN, str(error))
    return job.named(list(map(np.asarray, arrays)))


def _plant(case: Case, values: Values, job: Job, counts: Counter[str]) -> None:
    """Scale the reference's float32 outputs by 1.001, and count whether the oracle objects."""
    outputs = {name: values[name].as_returned() for name in case.graph.outputs}
    floats = [name for name in outputs if values[name].dtype is F32]
    if any(outputs[name].any() for name in floats):
        with np.errstate(over="ignore"):
            outputs |= {name: np.asarray(outputs[name] * _PLANTED_ERROR) for name in floats}
        counts[PLANTED] += 1
        counts[CAUGHT] += judge(case, values, job, RunResult(outputs), _no_eager).verdict.is_bug
        counts[CAUGHT_AS_WRITTEN] += judge_outputs(outputs, case.graph, values).verdict.is_bug


def _spaces() -> list[Space]:
    kinds = Settings(max_nodes=10), Settings(max_nodes=10, include=tuple(_ARITHMETIC.split()))
    return [Space(settings, gaps=unportable()) for settings in kinds]


def alarms(seeds: Iterable[int]) -> Counter[str]:
    """Run a test for each seed, print the false alarms, and return the counts."""
    backend, spaces, counts = create(BackendSpec(PLUGIN)), _spaces(), Counter[str]()
    backend.load()
    for seed in seeds:
        case, values, *_ = generate(spaces[seed % 2], seed)
        job = Job.of(case, backend)
        result = _run(backend, job, "rewritten")
        outcome = judge(case, values, job, result, _no_eager)
        counts["tests"] += 1
        if outcome.verdict is Verdict.UNSUPPORTED:
            counts["unsupported"] += 1
            continue
        applied = backend.applied  # type: ignore[attr-defined]
        counts["with a rewrite"] += bool(applied)
        counts.update({f"rule {name}": count for name, count in applied.items()})
        if outcome.verdict is Verdict.PASS:
            outputs = result if isinstance(result, Outcome) else result.outputs
            counts[SPARED] += judge_outputs(outputs, case.graph, values).verdict.is_bug
        elif judge(case, values, job, _run(backend, job, "none"), _no_eager).verdict.is_bug:
            counts["fail with no rewrite too"] += 1
        else:
            counts[ALARMS] += 1
            print(f"seed {seed}: {outcome.message}", flush=True)
    return counts


def sharpness(seeds: Iterable[int], arithmetic: bool = False) -> Counter[str]:
    """Plant an error in the test of each seed, and return the counts."""
    backend, space, counts = create(BackendSpec(PLUGIN)), _spaces()[arithmetic], Counter[str]()
    for seed in seeds:
        case, values, *_ = generate(space, seed)
        _plant(case, values, Job.of(case, backend), counts)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=100_000)
    parser.add_argument("--planted", type=int, default=5000, help="models for the sharpness")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    counts = alarms(range(arguments.first, arguments.first + arguments.tests))
    for name in sorted({*counts, ALARMS}):
        print(f"{counts[name]:9,}  {name}", flush=True)
    for arithmetic in (False, True) if arguments.planted else ():
        counts = sharpness(range(arguments.first, arguments.first + arguments.planted), arithmetic)
        print(
            f"{'arithmetic' if arithmetic else 'whole catalogue'}: a 0.1% error caught in "
            f"{counts[CAUGHT] / counts[PLANTED]:.2%} of {counts[PLANTED]:,} graphs, and in "
            f"{counts[CAUGHT_AS_WRITTEN] / counts[PLANTED]:.2%} with no allowance for rewrites"
        )


if __name__ == "__main__":
    main()
