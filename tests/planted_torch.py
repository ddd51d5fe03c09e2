"""TorchScript with a planted fault, as a plug-in file."""

import re
from dataclasses import replace
from typing import ClassVar

from neuri.backends.torchjit import TorchJit

_TANH = r"torch\.tanh\(([\w.]+)\)"
_REWRITES = {
    "gradient": (_TANH, r"(torch.tanh(\1) + (\1 - \1.detach()) * 0.05)"),
    "input": (r"( +)return (\(v.*)", r"\1x0.mul_(2)\n\1return \2"),
    # Another subgradient at zero, which is as right as PyTorch's own.
    "kink": (r"torch\.relu\(([\w.]+)\)", r"torch.where(\1 >= 0, \1, 0)"),
}


class Planted(TorchJit):
    name = "planted"
    defaults: ClassVar = {"fault": "none"}
    input_sets = 4

    def compile(self, model, level, enter):
        fault = self.options["fault"]
        if fault in _REWRITES:
            model = replace(model, text=re.sub(*_REWRITES[fault], model.text))
        run = super().compile(model, level, enter)
        # As if it had folded the inputs that it was traced with into constants.
        return (lambda inputs: run(model.example)) if fault == "stale" else run


BACKEND = Planted
