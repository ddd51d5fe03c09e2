"""OpenCV's dnn module."""

import re
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from neuri.backends.base import Backend, Compiled, Script

_STATED_LIMITS = re.compile(
    r"\(-21[03]:|not (currently |yet )?(supported|implemented)|unsupported|(does not|doesn't) support"
    r"|only .* support|supports? only|in function 'getTypes'",
    re.IGNORECASE,
)
_SCRIPT = """\
cv2.setNumThreads(0)
net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
net.enableWinograd(False)
for name, x in inputs.items():
    net.setInput(cv2.Mat(x, wrap_channels=False), name)
return [np.array(y) for y in net.forward([y.name for y in model.graph.output])]"""


class OpenCv(Backend):
    name = "opencv"
    install = "pip install 'neuri-fuzz[opencv]' (in a checkout: make install)"
    computes_in: ClassVar = {"float64": "float32"}
    rare = ("float64",)
    takes_dynamic = True
    timeout = 10.0

    def load(self) -> str:
        import cv2
        import onnx  # noqa: F401

        return str(cv2.__version__)

    def compile(self, model: bytes, level: str, enter: Callable[[str], None]) -> Compiled:
        import cv2
        import numpy as np
        import onnx

        cv2.setNumThreads(0)
        outputs = [y.name for y in onnx.load_from_string(model).graph.output]
        net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))
        # Winograd's error follows the largest value in a tile, which is by design.
        net.enableWinograd(False)

        def run(inputs: dict[str, Any]) -> list[Any]:
            for name, x in inputs.items():
                net.setInput(cv2.Mat(x, wrap_channels=False), name)
            return [np.array(y) for y in net.forward(outputs)]

        return run

    def script(self, operators: Collection[str]) -> Script:
        return Script("import cv2", _SCRIPT)

    def unsupported(self, stage: str, error: Exception) -> bool:
        return bool(_STATED_LIMITS.search(str(error)))


BACKEND = OpenCv
