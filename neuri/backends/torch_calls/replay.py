"""Running a trace in eager mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuri.abstract.expression import is_safe
from neuri.abstract.samples import Trace
from neuri.backends.torch_calls.printing import evaluate
from neuri.backends.torch_calls.tensors import rebuilt, tensors_in


def starting_tensors(trace: Trace, arguments: Mapping[str, str]) -> dict[str, Any]:
    """Make the inputs for one item of `trace.arguments`, from fresh copies of the data."""
    import torch

    data = {name: rebuilt(tensor) for name, tensor in (trace.inputs | trace.constants).items()}
    if not all(is_safe(text, frozenset(data)) for text in arguments.values()):
        raise ValueError("an argument is not an expression that a graph may hold")
    return {
        name: eval(arguments.get(name, name), {"torch": torch, **data}) for name in trace.inputs
    }


def replay(trace: Trace, arguments: Mapping[str, str]) -> list[Any]:
    """Return the trace's outputs for one item of `trace.arguments`."""
    import torch

    values = starting_tensors(trace, arguments)
    with torch.no_grad():
        for call in trace.calls:
            result = evaluate(call.expression, [values[name] for name in call.operands])
            values.update(zip(call.results, tensors_in(result), strict=True))
    return [values[name] for name in trace.outputs]
