"""ONNX Simplifier."""

from collections.abc import Collection
from typing import Any

from neuri.backends.base import Script
from neuri.backends.onnx_optimiser import OnnxOptimiser

# The steps that have an argument of their own.
_STEPS = ("shape_inference", "constant_folding")


def _arguments(disabled: Collection[str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {f"skip_{name}": True for name in _STEPS if name in disabled}
    if optimisers := [name for name in disabled if name not in _STEPS]:
        arguments["skipped_optimizers"] = optimisers
    return arguments


class OnnxSim(OnnxOptimiser):
    name = "onnxsim"
    install = "pip install 'neuri-fuzz[onnxsim]' (in a checkout: make install)"

    def load_optimiser(self) -> str:
        import onnxsim

        return str(onnxsim.__version__).removeprefix("v")

    def optimise(self, model: Any, disabled: Collection[str]) -> Any:
        import onnxsim

        # Where z3 is installed, it would otherwise try to prove each result.
        return onnxsim.simplify(model, certify=False, **_arguments(disabled))[0]

    def optimise_script(self, disabled: Collection[str]) -> Script:
        arguments = "".join(f", {name}={value!r}" for name, value in _arguments(disabled).items())
        call = f"optimised, _ = onnxsim.simplify(model, certify=False{arguments})"
        return Script("import onnxsim", call)

    def passes(self, level: str) -> list[str]:
        from onnxsim.onnx_simplifier import C

        return [*_STEPS, *C._list_optimizers()]


BACKEND = OnnxSim
