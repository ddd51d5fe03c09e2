"""A Python function as the compiler under test. It runs in the caller's process."""

from collections.abc import Callable
from functools import cache
from typing import Any

from neuri.abstract.graph import Case
from neuri.abstract.outputs import RunResult
from neuri.abstract.tensor import Array
from neuri.backends.base import Backend, BackendSpec, Compiled, SetupError
from neuri.backends.onnxruntime import OnnxRuntime
from neuri.execution.job import Job
from neuri.execution.judge import if_invalid, judge
from neuri.execution.runner import Runner
from neuri.execution.sandbox.shared_state import SharedState
from neuri.oracles.base import Values
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Verdict
from neuri.reduction.reducer import Reducer
from neuri.triage.signature import same_failure

Run = Callable[[bytes, dict[str, Array]], list[Array]]


@cache
def _state() -> SharedState:
    return SharedState()


def _no_eager_mode(*_: object) -> RunResult:
    raise AssertionError("an ONNX model has no eager mode")


class Function(Backend):
    name = "the function"

    def __init__(self, run: Run) -> None:
        super().__init__(BackendSpec(self.name))
        self._run = run

    def load(self) -> str:
        return ""

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        def run(inputs: dict[str, Array]) -> list[Array]:
            if not isinstance(results := self._run(model, inputs), list | tuple):
                raise SetupError(f"it must return a list of arrays, not {type(results).__name__}")
            return list(results)

        return run

    def unsupported(self, stage: str, error: Exception) -> bool:
        """Take ONNX Runtime's refusals too, since most such functions end in it."""
        runtime = OnnxRuntime(BackendSpec(OnnxRuntime.name))
        return super().unsupported(stage, error) or runtime.unsupported(stage, error)

    def outcome(self, case: Case, values: Values, model: bytes | None = None) -> Outcome:
        """Run and judge the case. `model` is the file that it was read from, if there is one."""
        job = Job.of(case, self)
        job = job if model is None else job._replace(model=model)
        found = judge(case, values, job, Runner(self, _state()).run(job), _no_eager_mode)
        return (found.verdict.is_bug and if_invalid(self, job)) or found

    def reduced(self, case: Case, outcome: Outcome) -> Reducer:
        """Return the search, with the smallest case that fails in the same way."""

        def test(candidate: Case) -> Outcome | None:
            found = self.outcome(candidate, evaluate(candidate))
            is_same = found.verdict is not Verdict.PASS and same_failure(
                self, reducer.outcome, found
            )
            return found if is_same else None

        reducer = Reducer(case, outcome, test, self.spec.format, evaluate)
        reducer.cut()
        reducer.simplify()
        reducer.shrink()
        return reducer
