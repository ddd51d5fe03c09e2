"""XLA, through TensorFlow."""

import os
import re
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from neuri.backends._tensorflow import TensorFlowBackend
from neuri.backends.base import Compiled, Script

_LEAST = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
_STATED_LIMITS = re.compile(r"Detected unsupported operations|UNIMPLEMENTED")


class Xla(TensorFlowBackend):
    name = "xla"
    targets = ("cpu", "cuda")
    levels = ("none", "all")
    culprits: ClassVar = {"none": "the bridge or the HLO passes", "all": "LLVM's optimisation"}
    # XLA reads its flags once.
    one_level_per_process = True
    has_gradients = True
    input_sets = 4
    nodes = 20

    def load(self) -> str:
        if self.level == "none":
            os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_LEAST}".strip()
        return super().load()

    def transform(self, model: Any, signature: list[Any], level: str) -> Any:
        import tensorflow as tf

        # A concrete function never runs eagerly, and `jit_compile` fails rather than fall back.
        function = tf.function(model, signature, autograph=False, jit_compile=True)
        return function.get_concrete_function()

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        run = super().compile(model, level, enter)
        # Compiling happens in the first call.
        run(model.example)
        return run

    def _devices(self) -> tuple[str, ...]:
        """Return XLA's device, after a first compile has registered its kernels."""
        import tensorflow as tf

        tf.function(tf.negative, jit_compile=True)(tf.zeros(1))
        return (f"XLA_{'GPU' if self.spec.target == 'cuda' else 'CPU'}_JIT",)

    def transform_lines(self) -> list[str]:
        lines = ["compiled = tf.function(model, SIGNATURE, autograph=False, jit_compile=True)"]
        return [*lines, "compiled(*arguments(example))"] if self.spec.other_example else lines

    def script(self, operators: Collection[str]) -> Script:
        imports = f'os.environ["XLA_FLAGS"] = "{_LEAST}"' if self.level == "none" else ""
        return super().script(operators)._replace(imports=imports)

    def unsupported(self, stage: str, error: Exception) -> bool:
        return super().unsupported(stage, error) or bool(_STATED_LIMITS.search(str(error)))


BACKEND = Xla
