"""Running TensorFlow source: what the back ends that take it share."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from neuri.abstract.source import Source
from neuri.backends.base import Backend, Compiled, Script

_NO_KERNEL = re.compile(
    r"Could not find device for node|No OpKernel was registered|Could not satisfy .*device spec"
    r"|gradient registry has no entry|No gradient defined for"
)
_REFUSALS = ("UnimplementedError", "NotImplementedError")
# Without the second, an operator that has no kernel for the GPU runs on the CPU.
_ON_GPU_LINES = (
    "tf.config.experimental.enable_tensor_float_32_execution(False)",
    "tf.config.set_soft_device_placement(False)",
)
# How a reproducer converts the model to the flatbuffer `content`.
TFLITE_LINES = (
    "model = Model(weights)",
    "function = tf.function(model, SIGNATURE, autograph=False).get_concrete_function()",
    "content = tf.lite.TFLiteConverter.from_concrete_functions([function], model).convert()",
)


def tflite_model(source: Source) -> tuple[bytes, bool]:
    """The flatbuffer, and whether it is a user's file and not converted here."""
    import tensorflow as tf

    module = source.module()
    if hasattr(module, "TFLITE"):
        return module.TFLITE, True
    instance = module.Model(source.weights)
    function = tf.function(instance, module.SIGNATURE, autograph=False).get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([function], instance).convert(), False


class TensorFlowBackend(Backend):
    formats = ("tensorflow",)
    install = "pip install 'neuri-fuzz[tensorflow]' (in a checkout: make install)"

    def load(self) -> str:
        from unittest.mock import patch

        os.environ.update(
            TF_NUM_INTRAOP_THREADS="1",
            TF_NUM_INTEROP_THREADS="1",
            TF_CPP_MIN_LOG_LEVEL="2",
            # Processes share a GPU, and each would otherwise take all of its memory.
            TF_FORCE_GPU_ALLOW_GROWTH="true",
        )
        # It imports urllib3, which would open a socket to see whether the machine has IPv6.
        with patch("socket.has_ipv6", False):
            import tensorflow as tf

        return str(tf.__version__)

    def device(self) -> Any:
        import tensorflow as tf

        if self.spec.target == "cpu":
            return tf.device("/CPU:0")
        if not tf.config.list_physical_devices("GPU"):
            raise RuntimeError(f"TensorFlow {tf.__version__} sees no CUDA device")
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.config.set_soft_device_placement(False)
        return tf.device("/GPU:0")

    def transform(self, model: Any, signature: list[Any], level: str) -> Any:
        """Return what to call in place of the model."""
        return model

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        module = model.module()
        with self.device():
            function = self.transform(module.Model(model.weights), module.SIGNATURE, level)

        def run(inputs: Any) -> list[Any]:
            with self.device():
                return [tensor.numpy() for tensor in function(*module.arguments(inputs))]

        return run

    def transform_lines(self) -> list[str]:
        """`transform` as source that sets `compiled`."""
        return ["compiled = model"]

    def script(self, operators: Collection[str]) -> Script:
        on_gpu = self.spec.target == "cuda"
        inside = ["model = Model(weights)", *self.transform_lines()]
        lines = list(_ON_GPU_LINES) if on_gpu else []
        lines += [
            f'with tf.device("/{"GPU" if on_gpu else "CPU"}:0"):',
            *[f"    {line}" for line in inside],
            "    return [y.numpy() for y in compiled(*arguments(inputs))]",
        ]
        return Script("", "\n".join(lines))

    def has_operator(self, file_format: str, name: str) -> bool | None:
        from tensorflow.python.framework import kernels

        devices = self._devices()
        found = kernels.get_registered_kernels_for_op(name).kernel
        return any(kernel.device_type in devices for kernel in found)

    def _devices(self) -> tuple[str, ...]:
        return ("DEFAULT", "CPU", "GPU") if self.spec.target == "cuda" else ("DEFAULT", "CPU")

    def origin(self, stack: Sequence[str]) -> str:
        """Name no frame: TensorFlow filters tracebacks, and raises every error from one place."""
        return ""

    def unsupported(self, stage: str, error: Exception) -> bool:
        return type(error).__name__ in _REFUSALS or bool(_NO_KERNEL.search(str(error)))

    def gist(self, message: str) -> str:
        return super().gist(re.sub(r"\{\{\w*node [^}]*\}\} ?", "", message))
