"""The body of a branch or a loop."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Statement(NamedTuple):
    """As a Node, but it names only data operands, and its StaticOperands are among its attributes."""

    op: str
    operands: tuple[str | None, ...]
    results: tuple[str, ...]
    attrs: Mapping[str, Any]


class Body(NamedTuple):
    """It has no types of its own: they follow from its node's operands, whatever their sizes."""

    inputs: tuple[str, ...]
    # Its names for the last operands of its node, which ONNX reads from the enclosing graph.
    captured: tuple[str, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
