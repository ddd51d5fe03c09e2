"""A model's nodes, inputs and outputs, in terms that suit every format."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

NO_OP, TRAINING = "no-op", "training only"


class Port(NamedTuple):
    name: str
    # NumPy's name, or empty if the file does not say.
    dtype: str = ""
    # An open dimension is a name or None. The whole is None if the file does not say.
    shape: tuple[int | str | None, ...] | None = None
    # That of a small constant, as a number or nested lists.
    value: Any = None

    def describe(self) -> str:
        dims = ["?" if dim is None else str(dim) for dim in self.shape or ()]
        shape = "of any shape" if self.shape is None else f"[{', '.join(dims)}]"
        return f"{self.dtype} {shape}" if self.dtype else "not stated in the file"


class Entry(NamedTuple):
    name: str
    # As the file calls it.
    operator: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    # NO_OP, TRAINING, or empty for a node that computes.
    role: str = ""
    # Those that have a counterpart, under ONNX's names.
    attrs: Mapping[str, Any] = {}
    # For ONNX: what sets this use apart from others, and a model with only this node.
    usage: str = ""
    model: Any = None
    # It is in a branch or a loop.
    is_inner: bool = False

    @property
    def subject(self) -> Port:
        """The tensor whose dtype it works in. A condition or an index says less."""
        typed = [port for port in (*self.inputs, *self.outputs) if port.dtype]
        is_select = "where" in self.operator.lower() or "select" in self.operator.lower()
        return next(
            iter([p for p in typed if p.dtype != "bool" or not is_select] or typed), Port("")
        )


class Inventory(NamedTuple):
    file_format: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    # Each comes after those whose results it reads.
    entries: Sequence[Entry]
    notes: Sequence[str] = ()
