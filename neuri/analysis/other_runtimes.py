"""The runtimes that give second opinions on a node, each in a sandbox."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from neuri.abstract.onnx_schema import ELEMENT_TYPES
from neuri.abstract.tensor import Arrays
from neuri.analysis import onnx_reference
from neuri.analysis.lone_node import LoneNode
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create, find
from neuri.backends.specs import unoptimised
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.oracles.verdict import Outcome, Verdict

# Returns a back end's sandbox, or None if the back end is not installed.
Start = Callable[[BackendSpec], Executor | None]
# On one model, a runtime may spend so many times the timeout of one run.
_TIMEOUTS = 3
_LONGEST_REASON = 100
_ONNX_RUNTIME, _TVM = BackendSpec("onnxruntime"), BackendSpec("tvm")


def run_alone(
    executor: Executor, spec: BackendSpec, node: LoneNode, by_definition: bool = False
) -> Arrays | Outcome:
    """Run the node with no optimisation."""
    model = (node.definition if by_definition else None) or node.model
    answer = executor.run(unoptimised(spec), node.job(model))
    return answer if isinstance(answer, Outcome) else answer.outputs


@dataclass(eq=False)
class Runtime:
    name: str
    spec: BackendSpec
    start: Start
    # It runs the function by which ONNX defines the operator, and not its own kernel.
    by_definition: bool = False
    # The tested back end is built on it, so it is no support if the two agree.
    is_related: bool = False
    # It is asked only about a node that the earlier ones leave in doubt.
    is_reserve: bool = False
    _seconds: float = 0.0
    _too_slow: set[str] = field(default_factory=set)

    def speaks_for(self, domain: str) -> bool:
        """Whether it comes from those who define the domain's operators."""
        if domain == "com.microsoft":
            return self.spec == _ONNX_RUNTIME
        return self.by_definition or self.spec == onnx_reference.SPEC

    def answer(self, node: LoneNode) -> Arrays | str:
        """Return the node's results, or why there are none."""
        if not node.gives_tensors:
            return "a result is not a tensor"
        if not (executor := self.start(self.spec)):
            return "it is not installed, or does not start"
        is_spent = self._seconds > _TIMEOUTS * executor.sandbox.timeout
        if is_spent or node.proto.op_type in self._too_slow:
            return "it is too slow"
        began = time.monotonic()
        try:
            answer = run_alone(executor, self.spec, node, self.by_definition)
        except UsageError as error:
            return str(error)
        finally:
            self._seconds += time.monotonic() - began
        if not isinstance(answer, Outcome):
            return _typed(answer, node)
        if answer.verdict is Verdict.TIMEOUT:
            self._too_slow.add(node.proto.op_type)
            return "it is too slow"
        return create(self.spec).gist(answer.message)[:_LONGEST_REASON]


def _typed(answer: Arrays, node: LoneNode) -> Arrays | str:
    """Give the results the dtypes that ONNX states. NumPy promotes them in `onnx.reference`."""
    typed = {}
    for name in node.results:
        if name not in answer or answer[name].dtype.name not in ELEMENT_TYPES:
            return f"it gives no tensor of numbers for {name}"
        typed[name] = answer[name].astype(node.dtypes.get(name, answer[name].dtype), copy=False)
    return typed


def other_runtimes(tested: Backend, start: Start) -> list[Runtime]:
    """List the runtimes besides the tested one, in the order in which they are asked."""
    spec = tested.spec
    runtimes = [Runtime(onnx_reference.OnnxReference.name, onnx_reference.SPEC, start)]
    for other in (_ONNX_RUNTIME, _TVM):
        if (spec.type, spec.target, spec.python) != (other.type, other.target, other.python):
            is_related = isinstance(tested, find(other.type))
            # TVM takes seconds to start and to compile.
            is_slow = create(other).is_slow
            runtimes.append(
                Runtime(other.type, other, start, is_related=is_related, is_reserve=is_slow)
            )
    definition = Runtime(
        "ONNX's definition", _ONNX_RUNTIME, start, by_definition=True, is_reserve=True
    )
    return sorted([definition, *runtimes], key=lambda runtime: runtime.is_reserve)
