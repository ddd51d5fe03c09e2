"""Put ONNX's own node tests to `model_exec`, with their inputs and no expected output.

    python benchmarks/node_tests.py [--backend tvm] [--opaque] [--random SEED]

An alarm is false if the back end gives the official answer on that test. `--opaque` keeps the
tests of operators that the catalogue lacks. `--random` draws their float tensors anew, so that
there is no official answer, and each alarm has to be read.
"""

import argparse
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from neuri.api.replay import Replayed, judged
from neuri.api.sandboxes import Sandboxes
from neuri.config.schema import BackendKeys, CompareKeys, Config
from neuri.errors import UsageError
from neuri.execution.job import Job
from neuri.ops import CATALOGUE
from neuri.ops.opaque import observations


def _array(data: Any) -> Any:
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def _is_official(test: Any, answer: Any, names: list[str], expected: list[Any]) -> bool:
    close = partial(np.allclose, rtol=test.rtol, atol=test.atol, equal_nan=True)
    try:
        pairs = [(answer[name], want) for name, want in zip(names, expected, strict=True)]
        return all(got.shape == want.shape and close(got, want) for got, want in pairs)
    except (AttributeError, TypeError):
        return False


def _redrawn(data: Any, random: np.random.Generator) -> Any:
    """Draw a float tensor from a little more than its range. A short list may be a parameter."""
    if data.dtype.kind != "f" or data.ndim < 2 or not data.size or not np.isfinite(data).all():
        return data
    low, high = float(data.min()), float(data.max())
    margin = (high - low) / 5 or 1.0
    return random.uniform(low - margin, high + margin, data.shape).astype(data.dtype)


def _judge(replayed: Replayed) -> str:
    case, against = replayed.loaded.case, replayed.judgements[0].against
    if against in ("the reference", None):
        return against or "nothing"
    if case is None:
        return "itself, since no Graph holds it"
    opinions = [seen.opinions for _, seen in observations(case.graph)]
    if any(each.disputed_by for each in opinions):
        return "itself, and another runtime differs"
    if any(each.given_by for each in opinions):
        return "other runtimes"
    is_confirmed = all(each.confirmed_by for each in opinions)
    return "itself, confirmed" if is_confirmed else "itself alone"


def result_of(
    test: Any, config: Config, seed: int | None, sandboxes: Sandboxes, folder: Path
) -> str:
    inputs, expected = ([*map(_array, side)] for side in test.data_sets[0])
    if not all(
        isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1
        for x in inputs
    ):
        return "left out: its inputs are not numeric tensors"
    if seed is not None:
        random = np.random.default_rng(seed)
        inputs = [_redrawn(data, random) for data in inputs]
    graph = test.model.graph
    feed: dict[str, Any] = {
        info.name: np.asarray(x) for info, x in zip(graph.input, inputs, strict=True)
    }
    onnx.save(test.model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feed)
    config = replace(config, cmp=CompareKeys(raw_input=str(folder / "inputs.npz")))
    try:
        replayed = judged(config, folder / "model.onnx", sandboxes)
    except UsageError as error:
        print(f"refused {test.name}: {str(error)[:200]}")
        return "refused"
    backend, outcome, *_ = replayed.judgements[0]
    if replayed.loaded.disputed:
        print(f"undecided {test.name}: {' '.join(replayed.loaded.notes)[:500]}")
    if not outcome.verdict.is_bug:
        return f"{outcome.verdict}, against {_judge(replayed)}"
    names = [info.name for info in graph.output]
    answer = replayed.executor.run(backend.spec, Job(test.model.SerializeToString(), feed, names))
    outputs = getattr(answer, "outputs", answer)
    is_false = seed is None and _is_official(test, outputs, names, expected)
    label = "FALSE ALARM" if is_false else "alarm"
    print(f"{label} {test.name}: {backend.gist(outcome.message)[:150]}")
    return f"{label}: {outcome.verdict}, against {_judge(replayed)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--opaque", action="store_true")
    parser.add_argument("--random", type=int, metavar="SEED")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        tests: list[Any] = collect_testcases(None)
    if options.opaque:
        known = {"Constant", *[op.onnx for op in CATALOGUE.values()]}
        kinds = [{node.op_type for node in test.model.graph.node} for test in tests]
        tests = [test for test, used in zip(tests, kinds, strict=True) if used - known]
    config = Config(backend=BackendKeys(options.backend))
    with Sandboxes(config) as sandboxes, TemporaryDirectory() as folder:
        results = Counter(
            result_of(test, config, options.random, sandboxes, Path(folder)) for test in tests
        )
    for result, count in results.most_common():
        print(f"{count:6}  {result}")


if __name__ == "__main__":
    main()
