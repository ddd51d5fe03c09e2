"""Telling a broken installation from a compiler with bugs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import DEFAULT_OPSET, Case, Graph, Node
from neuri.abstract.tensor import Arrays, TensorType
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.external.client import resolve
from neuri.execution.job import Job
from neuri.execution.runner import Runner, succeeded
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.oracles.verdict import Outcome

# Several, because any one operator may be the one with the bug.
_TRIVIAL = (("core.Add", 2), ("core.ReLU", 1), ("core.Mul", 2), ("core.Neg", 1))


def _run(state: SharedState, argument: tuple[BackendSpec, Job]) -> None:
    spec, job = argument
    state.emit(Runner(create(spec), state).run(job))


def run_in(sandbox: Sandbox, spec: BackendSpec, job: Job) -> Arrays | Outcome:
    events, death, _ = sandbox.run(_run, (spec, job))
    return death.outcome if death else events[0]


def _call(state: SharedState, argument: tuple[BackendSpec, str, tuple[Any, ...], str]) -> None:
    spec, method, parameters, failing = argument
    try:
        state.emit(getattr(resolve(create(spec)), method)(*parameters))
    except Exception as error:
        raise UsageError(f"{failing}{create(spec).gist(str(error) or repr(error))}") from error


def ask(sandbox: Sandbox, spec: BackendSpec, failing: str, method: str, *parameters: Any) -> Any:
    """Call a back end's method in the worker. Any failure is a UsageError that starts so."""
    events, death, _ = sandbox.run(_call, (spec, method, parameters, failing))
    if death:
        raise UsageError(f"{failing}{death.outcome.message.splitlines()[0]}")
    return events[0]


def check_options(sandbox: Sandbox, spec: BackendSpec) -> None:
    if spec.options:
        ask(sandbox, spec, "", "check_options")


def _trivial(op: str, operands: int, opset: int = DEFAULT_OPSET) -> Case:
    tensor = TensorType(F32, (2, 3))
    node = Node(op, ("x",) * operands, ("y",), {})
    graph = Graph(("x",), {}, (node,), ("y",), {"x": tensor, "y": tensor}, opset)
    return Case(graph, {"x": np.ones(tensor.shape, np.float32)})


def opsets_taken(sandbox: Sandbox, spec: BackendSpec, opsets: Sequence[int]) -> tuple[int, ...]:
    """Without those that are newer than the back end."""
    for count in range(len(opsets), 0, -1):
        jobs = (Job.of(_trivial(*use, opsets[count - 1]), create(spec)) for use in _TRIVIAL[:2])
        if spec.format != "onnx" or any(succeeded(run_in(sandbox, spec, job)) for job in jobs):
            return tuple(opsets[:count])
    raise UsageError(f"{spec.type} runs no model at opset {opsets[0]}; choose another mgen.opset")


def check_health(sandbox: Sandbox, spec: BackendSpec) -> None:
    """Raise UsageError if the back end runs no model at all."""
    if spec in sandbox.seen_to_work:
        return
    check_options(sandbox, spec)
    for op, operands in _TRIVIAL:
        result = run_in(sandbox, spec, Job.of(_trivial(op, operands), create(spec)))
        if not isinstance(result, Outcome) or succeeded(result):
            return sandbox.seen_to_work.append(spec)
        reason = create(spec).gist(result.message)
    raise UsageError(
        f"{spec.type} cannot run even a one-node model, so its installation or its options are "
        f"at fault: {reason}"
    )
