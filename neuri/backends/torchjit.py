"""TorchScript, by tracing."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar

from neuri.backends._pytorch import PyTorchBackend
from neuri.backends.base import BackendSpec, SetupError

# The executor profiles a graph's first run, and optimises it for the second.
_WARM_UP = 2
_FIRST_PYTHON_WITHOUT = (3, 14)
_STATED_LIMIT = "is currently not supported"


class TorchJit(PyTorchBackend):
    name = "torchjit"
    levels = ("trace", "freeze", "optimize_for_inference")
    culprits: ClassVar = {"trace": "trace, or the executor"} | {name: name for name in levels[1:]}
    # A trace follows one path.
    lacks_ops = ("If", "Loop")
    timeout = 30.0
    input_sets = 2
    nodes = 20
    recorded_share = 0.5

    def __init__(self, spec: BackendSpec) -> None:
        super().__init__(spec)
        if spec.gradients:
            # A frozen module has no parameters.
            self.level = "trace"

    def load(self) -> str:
        if sys.version_info >= _FIRST_PYTHON_WITHOUT:
            raise SetupError("TorchScript does not support Python 3.14 or later")
        return super().load()

    def transform(self, model: Any, example: Callable[[], Any], level: str) -> Any:
        import torch

        script = torch.jit.trace(model, example(), check_trace=False)
        if not isinstance(script, torch.jit.ScriptModule):
            raise RuntimeError("TorchScript is switched off; unset PYTORCH_JIT")
        if level != "trace":
            script = torch.jit.freeze(script)
        if level == "optimize_for_inference":
            script = torch.jit.optimize_for_inference(script)
        for _ in range(_WARM_UP):
            script(*example())
        return script

    def transform_lines(self, example: str) -> list[str]:
        steps = self.levels[1 : self.levels.index(self.level) + 1]
        return [
            f"compiled = torch.jit.trace(model, {example}, check_trace=False)",
            *[f"compiled = torch.jit.{step}(compiled)" for step in steps],
            f"for _ in range({_WARM_UP}):  # The executor optimises after its first run.",
            f"    compiled(*{example})",
        ]

    def unsupported(self, stage: str, error: Exception) -> bool:
        return super().unsupported(stage, error) or _STATED_LIMIT in str(error)

    def gist(self, message: str) -> str:
        """Skip the heading and the traceback that the interpreter puts before an error."""
        is_wrapped = "failed in the TorchScript interpreter" in message
        return message.strip().splitlines()[-1] if is_wrapped else super().gist(message)


BACKEND = TorchJit
