"""The base of back ends that rewrite an ONNX model into another, which ONNX Runtime then runs.

Public: a plug-in may subclass `OnnxOptimiser`.
"""

import contextlib
import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from neuri.backends.base import Backend, BackendSpec, Compiled, Script
from neuri.backends.onnxruntime import OnnxRuntime

__all__ = ["OnnxOptimiser"]

_RUNTIME = OnnxRuntime(BackendSpec(OnnxRuntime.name, optmax=False))
# The runtime has accepted the graph, and a kernel does not take a node that the checker has passed.
_KERNEL_REFUSES = "Exception during initialization"
_CHECKER_BOILERPLATE = re.compile(
    r"\[(Shape|Type)InferenceError\] |Inference error\(s\): |(?<=\()op_type:|, node name: [^)]*"
    r"|/\S+/(?=\w+\.(h|cc):)"
)
_RUN_LINES = """\
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
session = ort.InferenceSession(optimised.SerializeToString(), options, ["CPUExecutionProvider"])
return session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})"""


def check_interface(before: Any, after: Any) -> None:
    """Raise unless the callers of one graph can call the other. An unused input may go."""
    if [y.name for y in after.output] != [y.name for y in before.output]:
        raise ValueError("the outputs have other names or another order")
    given = {x.name: x.type.tensor_type for x in (*before.input, *before.output)}
    for kind, values in (("input", after.input), ("output", after.output)):
        for value in values:
            old, new = given.get(value.name), value.type.tensor_type
            if old is None or old.elem_type != new.elem_type:
                raise ValueError(f"an {kind} is new, or has another dtype")
            was, now = ([d.dim_value or None for d in t.shape.dim] for t in (old, new))
            pairs = [(a, b) for a, b in zip(was, now, strict=False) if b and (a or kind == "input")]
            if old.HasField("shape") and (len(was) != len(now) or any(a != b for a, b in pairs)):
                raise ValueError(f"an {kind} is declared with another shape")


def _agree(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two runs are roughly alike. This only picks the run that the oracle judges."""
    return all(
        np.shape(x) == np.shape(y) and np.allclose(x, y, rtol=1e-5, atol=0, equal_nan=True)
        for x, y in zip(one, other, strict=True)
    )


def _on_runtime(model: Any) -> Compiled:
    """Return a function that runs the model. It takes inputs that the model has dropped, too."""
    constants = {tensor.name for tensor in model.graph.initializer}
    names = [x.name for x in model.graph.input if x.name not in constants]
    run = _RUNTIME.compile(model.SerializeToString(), _RUNTIME.level, lambda stage: None)
    # The runtime may write to an input, which the next run reads.
    return lambda inputs: run({name: inputs[name].copy() for name in names})


def _by_reference(model: Any, inputs: dict[str, Any], wanted: Sequence[Any]) -> list[Any] | None:
    """Run the model on ONNX's own evaluator, and return the results if they are those wanted."""
    from onnx.reference import ReferenceEvaluator

    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        results = list(map(np.asarray, ReferenceEvaluator(model).run(None, inputs)))
        has_types = all(x.dtype == y.dtype for x, y in zip(results, wanted, strict=True))
        return results if has_types and _agree(results, wanted) else None
    return None


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    """Turn any error of the runtime on the model as it was given into a gap."""
    try:
        yield
    except Exception as error:
        raise NotImplementedError(f"{_RUNTIME.name}: {_RUNTIME.gist(str(error))}") from error


class OnnxOptimiser(Backend):
    """An optimiser. Its result must pass ONNX's checker, keep the interface, and compute the same.

    A subclass has a `name`, `load_optimiser` and `optimise`.
    """

    runtime = _RUNTIME.name
    levels = ("none", "all")
    defaults: ClassVar[Mapping[str, Any]] = {"disabled_passes": ()}
    pass_switch = "disabled_passes"
    reruns_passes = False
    # A valid result may meet a limit of the runtime.
    refuses_when_optimised = True
    domains = ("com.microsoft", "local")
    takes_dynamic = True
    timeout = 20.0

    @abstractmethod
    def load_optimiser(self) -> str:
        """Import the optimiser, and return its version."""

    @abstractmethod
    def optimise(self, model: Any, disabled: Collection[str]) -> Any:
        """Return the optimised ModelProto, made without the `disabled` passes."""

    def optimise_script(self, disabled: Collection[str]) -> Script | None:
        """Return `optimise` as source: lines that read `model` and set `optimised`."""
        return None

    def load(self) -> str:
        import onnx.reference  # noqa: F401

        _RUNTIME.load()
        return self.load_optimiser()

    def check_options(self) -> None:
        known = self.passes(self.levels[-1])
        for name in (name for name in self.options[self.pass_switch] if name not in known):
            raise ValueError(f"{self.name} has no pass {name!r}; it has {', '.join(known)}")

    def compile(self, model: bytes, level: str, enter: Callable[[str], None]) -> Compiled:
        import onnx

        given = onnx.load_from_string(model)
        # What the runtime does is all in this stage, where its crash is not the optimiser's.
        enter("run")
        with _as_refusal():
            original = _on_runtime(given)

        def run_original(inputs: dict[str, Any]) -> list[Any]:
            with _as_refusal():
                return original(inputs)

        if level == self.levels[0]:
            return run_original
        enter("optimise")
        optimised = self.optimise(onnx.load_from_string(model), self.options[self.pass_switch])
        enter("check")
        onnx.checker.check_model(optimised, full_check=True)
        check_interface(given.graph, optimised.graph)

        def run(inputs: dict[str, Any]) -> list[Any]:
            """Run the result. If only the runtime gets it wrong, return the reference's answer."""
            wanted = run_original(inputs)
            try:
                results = _on_runtime(optimised)(inputs)
            except Exception as error:
                if (second := _by_reference(optimised, inputs, wanted)) is None:
                    if _KERNEL_REFUSES in str(error):
                        raise NotImplementedError(_RUNTIME.gist(str(error))) from error
                    raise
                return second
            if _agree(results, wanted):
                return results
            return _by_reference(optimised, inputs, wanted) or results

        return run

    def fired(self, model: bytes) -> list[str]:
        """Find the passes without which the result has other nodes, by halving their list."""
        import onnx

        def outline(also_off: Sequence[str]) -> list[tuple[str, int, str]]:
            disabled = [*self.options[self.pass_switch], *also_off]
            nodes = self.optimise(onnx.load_from_string(model), disabled).graph.node
            return sorted((node.op_type, len(node.input), str(node.attribute)) for node in nodes)

        def among(passes: list[str]) -> list[str]:
            # The optimiser may fail without a pass that others rely on.
            with contextlib.suppress(Exception):
                if outline(passes) == whole:
                    return []
            half = len(passes) // 2
            return among(passes[:half]) + among(passes[half:]) if half else passes

        if self.level == self.levels[0]:
            return []
        whole = outline(())
        return among(self.passes(self.level))

    def script(self, operators: Collection[str]) -> Script | None:
        own = self.optimise_script(self.options[self.pass_switch])
        if own is None:
            return None
        imports = f"{_RUNTIME.script(()).imports}\n{own.imports}"
        if self.level == self.levels[0]:
            return Script(imports, f"optimised = model\n{_RUN_LINES}")
        lines = [
            inspect.getsource(check_interface).replace(": Any", ""),
            "given = onnx.load_from_string(model.SerializeToString())",
            own.run,
            "onnx.checker.check_model(optimised, full_check=True)",
            "check_interface(given.graph, optimised.graph)",
            _RUN_LINES,
        ]
        return Script(imports, "\n".join(lines))

    def unsupported(self, stage: str, error: Exception) -> bool:
        is_refusal = isinstance(error, NotImplementedError) or _RUNTIME.unsupported(stage, error)
        return stage == "run" and is_refusal

    def gist(self, message: str) -> str:
        return _CHECKER_BOILERPLATE.sub("", _RUNTIME.gist(message))

    def origin(self, stack: Sequence[str]) -> str:
        """Name the optimiser's innermost frame, and none of the runtime's or the checker's."""
        frame = super().origin(stack)
        return "" if frame.startswith(("onnxruntime_", "checker.py")) else frame
