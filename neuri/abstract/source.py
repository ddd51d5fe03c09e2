"""A model as Python source. A compiler's own environment imports this, so it needs nothing."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Source:
    """The text defines `Model(weights)`, and `arguments(inputs)`, which makes its tensors."""

    text: str
    weights: Mapping[str, Any]
    # Inputs to trace with, in the order of the model's arguments.
    example: Mapping[str, Any]

    def module(self) -> Any:
        """Run the text."""
        module = sys.modules["neuri_model"] = ModuleType("neuri_model")
        exec(compile(self.text, "model.py", "exec"), vars(module))
        return module
