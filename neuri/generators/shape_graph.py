"""A graph's wiring with one choice of sizes, and no values yet: what z3 works on."""

from typing import NamedTuple

from neuri.abstract.op import Attrs, Call, Op
from neuri.abstract.tensor import TensorType
from neuri.generators.space import OWN_RULES, Space


class ShapeNode(NamedTuple):
    op: Op
    attrs: Attrs
    operands: tuple[str | None, ...]
    # Each result's name and rank. Sizes may change, but a rank is part of the wiring.
    results: dict[str, int]
    # The attributes that z3 may change. None means all that the op def allows.
    free: frozenset[str] | None = None

    def call(self, types: dict[str, TensorType], opset: int) -> Call:
        return Call(self.op, self.attrs, [name and types[name] for name in self.operands], opset)

    def keeps_ranks(self, call: Call) -> bool:
        return [tensor.rank for tensor in call.outputs] == list(self.results.values())


class ShapeGraph(NamedTuple):
    leaves: dict[str, TensorType]
    steps: tuple[ShapeNode, ...]
    # Leaves whose dimensions z3 may not change.
    fixed: frozenset[str] = frozenset()

    @property
    def has_empty(self) -> bool:
        return any(0 in tensor.shape for tensor in self.leaves.values())

    def check(self, space: Space, opset: int) -> dict[str, TensorType] | str:
        """Return the type of every tensor, or what forbids these sizes."""
        types = dict(self.leaves)
        for step in self.steps:
            call = step.call(types, opset)
            if reason := space.rejection_reason(call, self.has_empty):
                return reason
            if not step.keeps_ranks(call):
                return OWN_RULES
            types.update(zip(step.results, call.outputs, strict=True))
        return types
