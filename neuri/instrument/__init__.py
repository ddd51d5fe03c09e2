"""Watching and changing a model's operators, in PyTorch, TensorFlow and ONNX alike. Public."""

from neuri.instrument.apply import apply
from neuri.instrument.core import Context, Tensor, Tool
from neuri.instrument.onnx_hook import run_onnx
from neuri.instrument.tools import ErrorInjector, FlopCounter, Pruner, Timer, Tracer

__all__ = [
    "Context",
    "ErrorInjector",
    "FlopCounter",
    "Pruner",
    "Tensor",
    "Timer",
    "Tool",
    "Tracer",
    "apply",
    "run_onnx",
]
