"""Put ONNX's own node tests to `model_exec`, with their inputs and no expected output.

    python benchmarks/node_tests.py

An alarm is false if ONNX Runtime gives the official answer on that test.
"""

import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from neuri.cli.config.schema import CompareKeys, Config
from neuri.cli.model_session import Sandboxes, judged
from neuri.errors import UsageError
from neuri.execution.job import Job


def _array(data: Any) -> Any:
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def _is_official(test: Any, answer: Any, names: list[str], expected: list[Any]) -> bool:
    close = partial(np.allclose, rtol=test.rtol, atol=test.atol, equal_nan=True)
    try:
        pairs = [(answer[name], want) for name, want in zip(names, expected, strict=True)]
        return all(got.shape == want.shape and close(got, want) for got, want in pairs)
    except (AttributeError, TypeError):
        return False


def result_of(test: Any, sandboxes: Sandboxes, folder: Path) -> str:
    inputs, expected = ([*map(_array, side)] for side in test.data_sets[0])
    if not all(
        isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1
        for x in inputs
    ):
        return "left out: its inputs are not numeric tensors"
    graph = test.model.graph
    feed: dict[str, Any] = {
        info.name: np.asarray(x) for info, x in zip(graph.input, inputs, strict=True)
    }
    onnx.save(test.model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feed)
    config = Config(cmp=CompareKeys(raw_input=str(folder / "inputs.npz")))
    try:
        replayed = judged(config, folder / "model.onnx", sandboxes)
    except UsageError as error:
        print(f"refused {test.name}: {str(error)[:200]}")
        return "refused"
    backend, outcome, against, _ = replayed.judgements[0]
    if not outcome.verdict.is_bug:
        judge = against if against in ("the reference", "", None) else "unoptimised execution"
        return f"{outcome.verdict}, against {judge or 'nothing'}"
    names = [info.name for info in graph.output]
    answer = replayed.executor.run(backend.spec, Job(test.model.SerializeToString(), feed, names))
    is_false = _is_official(test, getattr(answer, "outputs", answer), names, expected)
    label = "FALSE ALARM" if is_false else "alarm"
    print(f"{label} {test.name}: {backend.gist(outcome.message)[:150]}")
    return (
        "FALSE ALARM" if is_false else "alarm, and ONNX Runtime does not give the official answer"
    )


def main() -> None:
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    with Sandboxes(Config()) as sandboxes, TemporaryDirectory() as folder:
        results = Counter(result_of(test, sandboxes, Path(folder)) for test in tests)
    for result, count in results.most_common():
        print(f"{count:6}  {result}")


if __name__ == "__main__":
    main()
