"""Seeing whether a back end works here, and whether its faults would be caught."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import Case, Graph, Node
from neuri.abstract.tensor import TensorType
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.errors import NotInstalled, UsageError
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.judge import judge
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict

OK, MISSING, BROKEN = "ok", "missing", "broken"
_PLANTED_ERROR = 1.001


@dataclass
class SelfTest:
    """What the self-test found. A step that was not reached is None."""

    backend: str
    status: str = BROKEN
    version: str = ""
    runs: bool | None = None
    catches_wrong_result: bool | None = None
    catches_crash: bool | None = None
    problem: str = ""
    fix: str = ""


def _layer(error: float = 1.0) -> Case:
    """Make `Relu(x * w + x)`, with its weights off by a factor."""
    tensor, numbers = TensorType(F32, (2, 4)), np.arange(1, 9, dtype=np.float32).reshape(2, 4)
    nodes = (
        Node("core.Mul", ("x", "w0"), ("a",), {}),
        Node("core.Add", ("a", "x"), ("b",), {}),
        Node("core.ReLU", ("b",), ("y",), {}),
    )
    types = dict.fromkeys(("x", "w0", "a", "b", "y"), tensor)
    graph = Graph(("x",), {"w0": numbers * np.float32(error)}, nodes, ("y",), types, opset=17)
    return Case(graph, {"x": numbers - 3})


def _abort(state: SharedState, _: None) -> None:
    state.begin("run")
    os.abort()


def _remedy(backend: Backend, message: str) -> str:
    fixes = [fix for words, fix in backend.remedies.items() if words in message]
    if backend.spec.target == "cuda":
        fixes.append("check the driver with nvidia-smi, and that this build has CUDA")
    if backend.spec.python:
        fixes.append(f"install it for {backend.spec.python}")
    if backend.install:
        fixes.append(f"install it again: {backend.install}")
    return fixes[0] if fixes else ""


def _try(sandbox: Sandbox, backend: Backend, found: SelfTest) -> None:
    spec, right, executor = backend.spec, _layer(), Executor(sandbox)
    found.version = executor.version(spec)
    executor.check_options(spec)
    outcome = executor.run_and_judge(spec, right)
    found.runs = outcome.verdict is Verdict.PASS
    if not found.runs:
        found.problem = f"{outcome.verdict} on a three-node model: {backend.gist(outcome.message)}"
        found.fix = _remedy(backend, outcome.message)
        return
    if backend.runs:
        result = executor.run(spec, job := Job.of(_layer(_PLANTED_ERROR), backend))
        outcome = judge(right, evaluate(right), job, result, executor.eager(spec))
        found.catches_wrong_result = outcome.verdict is Verdict.MISMATCH
    death = sandbox.run(_abort, None).death
    found.catches_crash = bool(death and death.outcome.verdict is Verdict.CRASH)
    if found.catches_crash and found.catches_wrong_result is not False:
        found.status = OK
    else:
        found.problem = "a planted fault went unseen"
        found.fix = "check that it compiles the model that it is given, and not a cached one"


def run_self_test(spec: BackendSpec, sandbox_of: Callable[[BackendSpec], Sandbox]) -> SelfTest:
    found = SelfTest((backend := create(spec)).name)
    try:
        with sandbox_of(spec) as sandbox:
            _try(sandbox, backend, found)
    except NotInstalled as error:
        fix = _remedy(backend, "") if spec.python else error.advice and backend.install
        return replace(found, status=MISSING, problem=error.problem, fix=fix)
    except UsageError as error:
        found.problem = error.problem
        found.fix = "" if found.version else _remedy(backend, str(error))
    return found
