"""What a run of a PyTorch program returns. A compiler's own environment imports this."""

from __future__ import annotations

from typing import Any, NamedTuple


class CallResult(NamedTuple):
    """The arrays of one call, copied right after it."""

    # The tensors of the flattened result, and its Python numbers as 0-d arrays.
    outputs: list[Any]
    # The tensors of the flattened arguments.
    inputs_after: list[Any] | None
    # By index among those tensors. A module's parameters follow them.
    gradients: dict[int, Any]
    # (output, input) for each pair that shares storage and is not empty.
    aliases: frozenset[tuple[int, int]] | None
    # The outputs that the gradients were taken of.
    differentiated: frozenset[int] | None = None


class ProgramResult(NamedTuple):
    # Empty if the program is undefined, since the audit stops it there.
    calls: list[CallResult]
    # Why no behaviour at all can be demanded, errors included.
    undefined: str = ""
    # Why values cannot be judged, though dtypes can.
    nondeterministic: str = ""


class Variant(NamedTuple):
    """A way to run a program in eager mode. The default is the way that users do."""

    # Look for undefined and nondeterministic behaviour.
    audit: bool = False
    # Compute values on contiguous copies of the operands.
    contiguous: bool = False
    # Compute and return floats in float64.
    float64: bool = False
    # The seed of rounding noise, or 0 for none. n and -n give opposite noise.
    noise: int = 0
    # Run torch.compile's decompositions and fake kernels, with no compiler.
    decomposed: bool = False


REFERENCE = Variant(audit=True, contiguous=True)
