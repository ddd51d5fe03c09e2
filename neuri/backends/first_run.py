"""The inputs of the first of two runs, here and in a reproducer.

They differ from the second's, so that a compiler which keeps something of a run goes wrong. They
may not suit the model, as a Resize's scales do not, so an exception in that run is ignored.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np


def halved(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the inputs, and halve the floats. Others may be indices or sizes."""
    return {name: np.array(x / 2 if x.dtype.kind == "f" else x) for name, x in inputs.items()}


def first_run_lines(call: str) -> list[str]:
    """Return a script's lines for the first run. `call` runs the model on the inputs `first`."""
    return [
        "# It is the second run that goes wrong.",
        'first = {k: np.array(x / 2 if x.dtype.kind == "f" else x) for k, x in inputs.items()}',
        "with contextlib.suppress(Exception):",
        f"    {call}",
    ]
