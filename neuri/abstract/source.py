"""A model as Python source. It has no dependencies, as a compiler's own Python imports it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Source:
    """Source text that defines `Model(weights)`, and `arguments(inputs)` to make its tensors."""

    text: str
    weights: Mapping[str, Any]
    # Inputs to trace with, in the order of the model's arguments.
    example: Mapping[str, Any]

    def module(self) -> Any:
        """Run the text as a module."""
        module = sys.modules["neuri_model"] = ModuleType("neuri_model")
        exec(compile(self.text, "model.py", "exec"), vars(module))
        return module
