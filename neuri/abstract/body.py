"""The body of a branch or a loop."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Statement(NamedTuple):
    """A node in a Body. It names only data operands, and holds StaticOperands as attributes."""

    op: str
    operands: tuple[str | None, ...]
    results: tuple[str, ...]
    attrs: Mapping[str, Any]


class Body(NamedTuple):
    """A subgraph without types. They are inferred from its node's operands, at any sizes."""

    inputs: tuple[str, ...]
    # The body's names for its node's last operands, which ONNX reads from the enclosing graph.
    captured: tuple[str, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
