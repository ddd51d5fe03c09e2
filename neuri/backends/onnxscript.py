"""ONNX Script's optimiser, which PyTorch's ONNX exporter runs by default."""

import inspect
from collections.abc import Collection
from typing import Any

from neuri.backends.base import Script
from neuri.backends.onnx_optimiser import OnnxOptimiser

_SHAPE_INFERENCE, _FOLDING = "shape inference", "constant folding"


def rule_name(rule: Any) -> str:
    """Name a rewrite rule. One that has no name of its own gets that of its module."""
    module = rule._replacement_pattern._function.__module__
    return str(rule.name or module.rpartition("._")[2])


def optimize_without(model: Any, disabled: Any) -> Any:
    """Optimise without some passes. There is no switch for most, so private names are patched."""
    from unittest.mock import patch

    from onnxscript import ir, optimizer, rewriter

    folding = optimizer._constant_folding
    rules = [rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule_name(rule) not in disabled]
    evaluators = folding.registry.op_evaluators
    kept = {key: value for key, value in evaluators.items() if f"fold {key[1]}" not in disabled}
    # An empty list of rules is refused, so it gets one that never matches.
    rules.append(rewriter.pattern.RewriteRule(lambda op, x: op.Never(x), lambda op, x: x))
    with (
        patch.object(rewriter, "_DEFAULT_REWRITE_RULES", rules),
        patch.object(folding.registry, "op_evaluators", kept),
    ):
        model = ir.serde.deserialize_model(model)
        optimizer.optimize_ir(
            model,
            onnx_shape_inference="shape inference" not in disabled,
            should_fold=lambda node: False if "constant folding" in disabled else None,
        )
        return ir.serde.serialize_model(model)


class OnnxScript(OnnxOptimiser):
    name = "onnxscript"
    install = "pip install 'neuri-fuzz[onnxscript]' (in a checkout: make install)"

    def load_optimiser(self) -> str:
        import onnxscript.optimizer

        return str(onnxscript.__version__)

    def optimise(self, model: Any, disabled: Collection[str]) -> Any:
        from onnxscript import optimizer

        try:
            return optimize_without(model, disabled) if disabled else optimizer.optimize(model)
        except Exception as error:
            # Each pass manager wraps an error in one that only names the pass.
            cause: BaseException = error
            while type(cause).__name__ == "PassError" and cause.__cause__:
                cause = cause.__cause__
            raise cause from None

    def optimise_script(self, disabled: Collection[str]) -> Script:
        if not disabled:
            call = "optimised = onnxscript.optimizer.optimize(model)"
            return Script("import onnxscript.optimizer", call)
        helpers = [
            inspect.getsource(f).replace(": Any", "").replace(" -> Any", "")
            for f in (rule_name, optimize_without)
        ]
        return Script(
            "", "\n".join([*helpers, f"optimised = optimize_without(model, {[*disabled]})"])
        )

    def passes(self, level: str) -> list[str]:
        from onnxscript import optimizer, rewriter

        folds = [f"fold {name}" for _, name in optimizer._constant_folding.registry.op_evaluators]
        rules = dict.fromkeys(map(rule_name, rewriter._DEFAULT_REWRITE_RULES))
        return [_SHAPE_INFERENCE, _FOLDING, *folds, *rules]


BACKEND = OnnxScript
