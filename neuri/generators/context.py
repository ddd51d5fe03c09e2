"""The state that the growth methods share while they generate one graph."""

import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from neuri.abstract.draw import Draw
from neuri.abstract.op import Call, Op
from neuri.abstract.tensor import TensorType
from neuri.errors import UsageError
from neuri.generators.builder import Builder
from neuri.generators.shape_graph import ShapeGraph, ShapeNode
from neuri.generators.solver import Solver
from neuri.generators.space import INEXPRESSIBLE, OWN_RULES, Space
from neuri.generators.swarm import SwarmConfig

_DRAWS_BEFORE_SOLVING = 6
# A framework expresses few of the uses of an operator such as Resize.
_DRAWS_FOR_A_FRAMEWORK = 16


class GaveUp(UsageError):
    """The limits allowed no graph, or none in time."""


class Proposal(NamedTuple):
    call: Call
    # The operands that the given tensor fills.
    positions: list[int]


class _Seeds(ISeedSequence):
    """Seeds NumPy from a Draw. NumPy's SeedSequence costs as much as a quarter of a node."""

    def __init__(self, draw: Draw) -> None:
        self._draw = draw

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.array([self._draw.between(0, 2**32 - 1) for _ in range(n_words)], dtype)


class GenContext:
    def __init__(self, space: Space, seed: int, opset: int | None = None) -> None:
        self.space = space
        self.draw = space.new_draw(seed, opset)
        self.swarm = SwarmConfig()
        self.solver = Solver(space, self.draw)
        self.refusals: Counter[str] = Counter()
        seeds: Any = _Seeds(self.draw)
        self.rng = np.random.Generator(np.random.SFC64(seeds))
        limit = space.settings.timeout_ms
        self._deadline = None if limit is None else time.monotonic() + limit / 1000

    def new_builder(self) -> Builder:
        return Builder(self.space, self.draw, self.rng, self.swarm)

    def forget_deadline(self) -> None:
        self._deadline = None

    def check_time(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            limit = self.space.settings.timeout_ms
            raise GaveUp(f"no graph was finished within `timeout_ms={limit}`")

    def main_obstacle(self) -> str:
        causes = [cause for cause, _ in self.refusals.most_common() if cause != OWN_RULES]
        return causes[0] if causes else f"{OWN_RULES}, which no drawn size met"

    def propose(self, op: Op, x: TensorType, resize: bool = False) -> Proposal | None:
        """Find an allowed call on `x`, and the operand positions that `x` takes.

        If no draw meets a patch, z3 repairs one; with `resize` it may change `x` too.
        """
        self.check_time()
        space, unmet = self.space, None
        if op.since > self.draw.opset or (0 in x.shape and not op.empty):
            return None
        patched = op.name in space.patches
        draws = _DRAWS_BEFORE_SOLVING if patched else 1
        for _ in range(_DRAWS_FOR_A_FRAMEWORK if space.partial_formats else draws):
            drawn = op.draw(self.draw, x)
            if drawn is None:
                continue
            call = Call(op, *drawn, self.draw.opset)
            positions = [index for index, tensor in enumerate(call.inputs) if tensor is x]
            rejection_reason = space.rejection_reason(call, self.swarm.has_empty)
            if rejection_reason is None:
                return Proposal(call, positions)
            self.refusals[rejection_reason] += 1
            if patched and rejection_reason not in (OWN_RULES, INEXPRESSIBLE):
                unmet = call, positions
        return unmet and self._repair(*unmet, resize)

    def _repair(self, call: Call, positions: list[int], resize: bool) -> Proposal | None:
        names = [
            None if tensor is None else "x" if index in positions else f"operand{index}"
            for index, tensor in enumerate(call.inputs)
        ]
        leaves = {name: tensor for name, tensor in zip(names, call.inputs, strict=True) if name}
        results = {f"result{index}": tensor.rank for index, tensor in enumerate(call.outputs)}
        step = ShapeNode(call.op, call.attrs, tuple(names), results)
        graph = self.solver.repair(ShapeGraph(leaves, (step,), frozenset(() if resize else ("x",))))
        return graph and Proposal(graph.steps[0].call(graph.leaves, call.opset), positions)

    def propose_first(self, op: Op) -> Proposal | None:
        return self.propose(op, self.space.first_operand(op, self.draw), resize=True)
