"""Telling a broken installation from a compiler with bugs."""

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import Case, Graph, Node
from neuri.abstract.tensor import TensorType
from neuri.backends.base import BackendSpec
from neuri.backends.jobs import Job
from neuri.backends.monitor import Monitor
from neuri.backends.registry import create
from neuri.backends.runner import Runner
from neuri.backends.sandbox import Sandbox
from neuri.errors import UsageError
from neuri.oracles.verdict import Outcome

# Several, because any one operator may be the one with the bug.
_TRIVIAL = (("core.Add", 2), ("core.ReLU", 1), ("core.Mul", 2), ("core.Neg", 1))


def _run_trivial(monitor: Monitor, argument: tuple[BackendSpec, str, int]) -> None:
    spec, op, operands = argument
    tensor = TensorType(F32, (2, 3))
    node = Node(op, ("x",) * operands, ("y",), {})
    graph = Graph(("x",), {}, (node,), ("y",), {"x": tensor, "y": tensor})
    case = Case(graph, {"x": np.ones(tensor.shape, np.float32)})
    backend = create(spec)
    monitor.emit(Runner(backend, monitor).run(Job.of(case, backend)))


def check_health(sandbox: Sandbox, spec: BackendSpec) -> None:
    """Raise UsageError if the back end runs no model at all."""
    for op, operands in _TRIVIAL:
        events, death = sandbox.run(_run_trivial, (spec, op, operands))
        result = death.outcome if death else events[0]
        if not isinstance(result, Outcome):
            return
    raise UsageError(
        f"{spec.type} cannot run even a one-node model, so its installation or its options are "
        f"at fault: {create(spec).gist(result.message)}"
    )
