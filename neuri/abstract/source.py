"""A model as Python source. It has no dependencies, as a compiler's own Python imports it."""

import os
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
    # With a Variant, the text is a program instead, which defines `fn` and `inputs()`.
    variant: Any = None
    # The file that a user's own text comes from.
    path: str = ""
    # How often a program is called.
    calls: int = 1

    def module(self) -> Any:
        """Run the text as a module."""
        module = sys.modules["neuri_model"] = ModuleType("neuri_model")
        if self.path:
            module.__file__ = self.path
            if os.path.dirname(self.path) not in sys.path:
                sys.path.append(os.path.dirname(self.path))
        exec(compile(self.text, self.path or "model.py", "exec", dont_inherit=True), vars(module))
        return module
