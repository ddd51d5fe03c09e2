"""ONNX Runtime."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar

from neuri.backends.base import Backend, Compiled

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# Limits that ONNX Runtime states in an error of another class than NotImplemented.
_STATED_LIMITS = re.compile(
    r"Unsupported model IR version"
    r"|only \*guarantees\* support for models stamped with official released onnx opset"
    r"|is not a registered function/op"
    r"|mode only supports"
    r"|Dilation not supported for AutoPadType"
)
_BOILERPLATE = re.compile(
    r"(^\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : (Exception during initialization: )?"
    r"|Non-zero status code returned while running "
    r"| Name:'[^']*' Status Message:| with name '[^']*'"
    # A source position, and the C++ function there.
    r"|\S+\.(cc|h):\d+ (.*onnxruntime::.*?\)( const)?( \[with .*?\])? |\w+ )"
)
# This error names whichever node comes after the one that gave a wrong shape.
_BYSTANDER = re.compile(r"^\w+ node\. (?=Shape mismatch attempting to re-use buffer)")


@cache
def _session_options(level: str, threads: int) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[level])
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return options


class OnnxRuntime(Backend):
    name = "onnxruntime"
    levels = tuple(_LEVELS)
    defaults: ClassVar[Mapping[str, Any]] = {"threads": 1, "disabled_optimizers": ()}
    install = "pip install onnxruntime"
    timeout = 10.0

    def load(self) -> str:
        import onnxruntime

        return str(onnxruntime.__version__)

    def compile(self, model: bytes, level: str, enter: Callable[[str], None]) -> Compiled:
        import onnxruntime as ort

        session = ort.InferenceSession(
            model,
            _session_options(level, self.options["threads"]),
            providers=["CPUExecutionProvider"],
            disabled_optimizers=list(self.options["disabled_optimizers"]),
        )
        return lambda inputs: session.run(None, inputs)

    def unsupported(self, stage: str, error: Exception) -> bool:
        return type(error).__name__ == "NotImplemented" or bool(_STATED_LIMITS.search(str(error)))

    def gist(self, message: str) -> str:
        return _BYSTANDER.sub("", super().gist(_BOILERPLATE.sub("", message)))


BACKEND = OnnxRuntime
