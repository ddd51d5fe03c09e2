"""`onnx.reference` as a back end, so that a sandbox can run it. It is never the one under test."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from neuri.backends.base import Backend, BackendSpec, Compiled

SPEC = BackendSpec(__file__)


class OnnxReference(Backend):
    name = "onnx.reference"
    # Some of its operators loop over elements in Python, and would take hours on a large tensor.
    timeout = 5.0

    def load(self) -> str:
        import onnx.reference.ops

        return str(onnx.__version__)

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(onnx.load_from_string(model))

        def run(inputs: dict[str, Any]) -> list[Any]:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                results = evaluator.run(None, inputs)
            if not all(isinstance(result, np.ndarray | np.generic) for result in results):
                raise NotImplementedError("a result is not a tensor")
            return list(results)

        return run


BACKEND = OnnxReference
