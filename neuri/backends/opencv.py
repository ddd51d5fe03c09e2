"""OpenCV's dnn module."""

import re
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from neuri.backends.base import Backend, Compiled, Script

_STATED_LIMITS = re.compile(
    r"\(-21[03]:|not (currently |yet )?(supported|implemented)|unsupported"
    r"|(does not|doesn't) support|only (.* )?support|supports? only|the model cannot be loaded"
    # A layer's list of the dtypes that it takes.
    r"|(?s:getTypes.*== CV_\d+[FSU])",
    re.IGNORECASE,
)
# Many limits are bare assertions about an input's rank, dtype or batch.
_ASSERTED_LIMITS = (
    r"Assertion failed: \(?inputs\[\w+\]\.(dims|type\(\)|depth\(\)) [=<>]"
    r"|Assertion failed: (x\.size\(\) == 4|input\.size\[0\] == 1)"
)
# The source file, the kind of error, and its text, which may be in the lines that follow.
_ERROR = re.compile(
    r"OpenCV\(.*?\) \S*?([\w.]+):\d+: error: \(-?\d+:([^)]*)\) (.*?) ?in function '.*'\n?"
    r"(?:> :\n)?(?:> +(.*))?"
)
_LAYER_NAME = re.compile(r"layer '[^']*' ")
_SCRIPT = """\
cv2.setNumThreads(0)
net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
net.enableWinograd(False)
for name, x in inputs.items():
    net.setInput(cv2.Mat(x, wrap_channels=False), name)
results = net.forward([y.name for y in model.graph.output])
assert not any(y is None for y in results), "forward() returns None for an output"
return [np.array(y) for y in results]"""


class OpenCv(Backend):
    name = "opencv"
    install = "pip install 'neuri-fuzz[opencv]' (in a checkout: make install)"
    computes_in: ClassVar = {"float64": "float32"}
    rare = ("float64",)
    takes_dynamic = True
    timeout = 10.0
    missing_features = f"{Backend.missing_features}|{_ASSERTED_LIMITS}"
    dtype_names = r"\bCV_(\d+[FSU]|Bool)(C\d)?\b"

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
            results = net.forward(outputs)
            if any(y is None for y in results):
                raise RuntimeError("forward() returns None for an output")
            return [np.array(y) for y in results]

        return run

    def script(self, operators: Collection[str]) -> Script:
        return Script("import cv2", _SCRIPT)

    def unsupported(self, stage: str, error: Exception) -> bool:
        return bool(_STATED_LIMITS.search(str(error)))

    def gist(self, message: str) -> str:
        if not (found := _ERROR.search(message)):
            return super().gist(message)
        file, kind, text, below = found.groups()
        text = _LAYER_NAME.sub("", text or below or kind).removesuffix(", where")
        return f"{file}: {kind}: {text}" if kind == "Assertion failed" else f"{file}: {text}"


BACKEND = OpenCv
