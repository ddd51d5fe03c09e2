"""OnnxSlim."""

from collections.abc import Collection
from typing import Any

from neuri.backends.base import Script
from neuri.backends.onnx_optimiser import OnnxOptimiser

_SHAPE_INFERENCE = "shape_inference"
# Each fusion pattern has a switch of its own, so this one is not offered.
_ALL_FUSIONS = "graph_fusion"


def _arguments(disabled: Collection[str]) -> dict[str, Any]:
    """Sort passes into `slim`'s arguments. Its patterns are named in capitals."""
    arguments = {
        "skip_fusion_patterns": [name for name in disabled if not name.islower()],
        "skip_optimizations": [n for n in disabled if n.islower() and n != _SHAPE_INFERENCE],
        "no_shape_infer": _SHAPE_INFERENCE in disabled,
    }
    return {name: value for name, value in arguments.items() if value}


class OnnxSlim(OnnxOptimiser):
    name = "onnxslim"
    install = "pip install 'neuri-fuzz[onnxslim]' (in a checkout: make install)"

    def load_optimiser(self) -> str:
        import onnxslim

        return str(onnxslim.__version__)

    def optimise(self, model: Any, disabled: Collection[str]) -> Any:
        import onnxslim

        return onnxslim.slim(model, **_arguments(disabled))

    def optimise_script(self, disabled: Collection[str]) -> Script:
        arguments = "".join(f", {name}={value!r}" for name, value in _arguments(disabled).items())
        return Script("import onnxslim", f"optimised = onnxslim.slim(model{arguments})")

    def passes(self, level: str) -> list[str]:
        from onnxslim.core.optimization import OptimizationSettings
        from onnxslim.core.pattern.registry import DEFAULT_FUSION_PATTERNS

        folding, *others = [name for name in OptimizationSettings.keys() if name != _ALL_FUSIONS]  # noqa: SIM118
        return [_SHAPE_INFERENCE, folding, *DEFAULT_FUSION_PATTERNS, *others]


BACKEND = OnnxSlim
