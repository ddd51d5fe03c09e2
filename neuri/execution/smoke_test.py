"""Telling a broken installation from a compiler with bugs, by one-node models."""

from collections.abc import Iterator, Sequence

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import DEFAULT_OPSET, Case, Graph, Node
from neuri.abstract.outputs import RunResult
from neuri.abstract.tensor import TensorType
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.runner import succeeded
from neuri.formats.registry import get_format
from neuri.oracles.verdict import Outcome, Verdict

# Each with its number of operands. There are several, since any one may be the one with the bug.
_OPERATORS = (("core.Add", 2), ("core.ReLU", 1), ("core.Mul", 2), ("core.Neg", 1))


def one_node_cases(opset: int = DEFAULT_OPSET) -> Iterator[Case]:
    """Yield models that any compiler runs."""
    tensor, data = TensorType(F32, (2, 3)), np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    for op, operands in _OPERATORS:
        node = Node(op, ("x",) * operands, ("y",), {})
        yield Case(
            Graph(("x",), {}, (node,), ("y",), {"x": tensor, "y": tensor}, opset), {"x": data}
        )


def _one_node_runs(
    executor: Executor, spec: BackendSpec, opset: int = DEFAULT_OPSET
) -> Iterator[RunResult | Outcome]:
    return (executor.run(spec, Job.of(case, create(spec))) for case in one_node_cases(opset))


def opsets_taken(executor: Executor, spec: BackendSpec, opsets: Sequence[int]) -> tuple[int, ...]:
    """Return the opsets without those that are newer than the back end."""
    if not get_format(spec.format).has_opsets:
        return tuple(opsets)
    for count in range(len(opsets), 0, -1):
        if any(map(succeeded, _one_node_runs(executor, spec, opsets[count - 1]))):
            return tuple(opsets[:count])
    raise UsageError(f"{spec.type} runs no model at opset {opsets[0]}; choose another `opset=`")


def smoke_test(executor: Executor, spec: BackendSpec) -> None:
    """Raise UsageError if the back end runs no model at all."""
    if spec in executor.sandbox.healthy_specs:
        return
    executor.check_options(spec)
    for result in _one_node_runs(executor, spec):
        if not isinstance(result, Outcome) or succeeded(result):
            return executor.sandbox.healthy_specs.append(spec)
        is_ours = result.verdict is Verdict.INVALID
        reason = result.message if is_ours else create(spec).gist(result.message)
    raise UsageError(
        f"{spec.type} cannot run even a one-node model, so its installation or its options are "
        f"at fault: {reason}"
    )


def run_checked(executor: Executor, spec: BackendSpec, job: Job) -> RunResult | Outcome:
    """Run a job, and raise UsageError if it fails by a fault of the machine or the installation."""
    result = executor.run(spec, job)
    if isinstance(result, Outcome):
        if result.verdict is Verdict.INVALID:
            raise UsageError(f"the run failed outside the compiler: {result.message}")
        smoke_test(executor, spec)
    return result
