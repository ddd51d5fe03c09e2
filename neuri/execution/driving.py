"""Using the back ends in a sandbox one request at a time, from outside it."""

from pathlib import Path
from typing import Any

from neuri.abstract.graph import InvalidGraph
from neuri.abstract.tensor import Arrays
from neuri.backends.base import Backend
from neuri.backends.registry import at_level
from neuri.errors import UsageError
from neuri.execution.health import ask, check_health, run_in
from neuri.execution.job import Job
from neuri.execution.sandbox.client import Sandbox
from neuri.oracles.compare import plain
from neuri.oracles.verdict import Outcome, Verdict


def run_job(sandbox: Sandbox, backend: Backend, job: Job) -> Arrays | Outcome:
    answer = run_in(sandbox, backend.spec, job)
    if isinstance(answer, Outcome):
        if answer.verdict is Verdict.INVALID:
            raise UsageError(f"the run failed outside the compiler: {answer.message}")
        check_health(sandbox, backend.spec)
    return answer


def unoptimised(sandbox: Sandbox, backend: Backend, model: Any, inputs: Arrays) -> Arrays:
    """An ONNX model's outputs at the back end's first level. Raises InvalidGraph if it has none."""
    if backend.spec.format != "onnx":
        raise InvalidGraph(
            f"it has an operator that the catalogue lacks, and {backend.name} cannot run"
        )
    job = Job(model.SerializeToString(), inputs, [info.name for info in model.graph.output])
    answer = run_in(sandbox, at_level(backend.spec, backend.levels[0]), job)
    if isinstance(answer, Outcome):
        raise InvalidGraph(f"it does not run unoptimised: {backend.gist(answer.message)}")
    return answer


def native_files(sandbox: Sandbox, eager: Backend, job: Job) -> dict[str, bytes]:
    failing = "the framework cannot save the model: "
    return dict(ask(sandbox, eager.spec, failing, "native", job.model))


def native_weights(sandbox: Sandbox, eager: Backend, path: Path) -> Arrays:
    failing = f"{path} does not hold plain tensors by name, and nothing else is loaded: "
    weights = ask(sandbox, eager.spec, failing, "native_weights", str(path.absolute()))
    return {name: plain(data) for name, data in (weights or {}).items()}
