"""Growing a graph forwards and backwards with every dimension open, for z3 to solve as a whole.

Each step is drawn against the sizes that the graph has so far. Where the new wiring contradicts
them, z3 solves the whole graph again. Values come last, once the sizes are settled.
"""

from itertools import count

from neuri.abstract.op import Call
from neuri.abstract.tensor import TensorType
from neuri.abstract.usage import Usage
from neuri.generators.builder import Builder, Generated
from neuri.generators.context import GenContext
from neuri.generators.shape_graph import ShapeGraph, Step
from neuri.generators.space import NO_SUPPORT

_TRIES_PER_NODE = 80
_BACKWARD_SHARE = 0.3
_SHARED_SHARE = 0.45


class _Growth:
    def __init__(self, search: GenContext, concrete_start: bool) -> None:
        self._search = search
        self._concrete_start = concrete_start
        self._numbers = count()
        self.sketch = ShapeGraph({}, ())
        self.types: dict[str, TensorType] = {}
        # Operands that must hold chosen values, so that nothing else may use or produce them.
        self._private: set[str] = set()

    def extend(self) -> bool:
        search = self._search
        for _ in range(_TRIES_PER_NODE):
            if not self.sketch.steps:
                sketch = self._first()
            else:
                sketch = (
                    self._backward() if search.draw.chance(_BACKWARD_SHARE) else self._forward()
                )
            if sketch is not None and self._adopt(sketch):
                return True
        return False

    def _adopt(self, sketch: ShapeGraph) -> bool:
        search = self._search
        types = sketch.check(search.space, search.draw.opset)
        if isinstance(types, str):
            search.refusals[types] += 1
            repaired = search.solver.repair(sketch)
            if repaired is None:
                return False
            sketch, types = repaired, repaired.check(search.space, search.draw.opset)
        assert not isinstance(types, str)
        self.sketch, self.types = sketch, types
        return True

    def _step(
        self, proposal: tuple[Call, list[int]] | None, anchor: str | None, pool: list[str]
    ) -> tuple[Step, dict[str, TensorType]] | None:
        """Wire a call to the anchor, to tensors of the right rank in the pool, or to new leaves."""
        if proposal is None:
            return None
        (call, positions), search = proposal, self._search
        if search.space.lacks(Usage.of(call, ())):
            search.refusals[NO_SUPPORT] += 1
            return None
        leaves = dict(self.sketch.leaves)
        operands: list[str | None] = []
        for index, tensor in enumerate(call.inputs):
            name = anchor if index in positions else None
            operand = call.op.operand(index)
            if name and operand.traps:
                return None
            if name is None and tensor is not None:
                share = (
                    0 if operand.domain else _SHARED_SHARE / (4 if operand.usually_constant else 1)
                )
                alike = [
                    other
                    for other in pool
                    if self.types[other].dtype is tensor.dtype
                    and self.types[other].rank == tensor.rank
                    and other != anchor
                ]
                if alike and search.draw.chance(share):
                    name = search.draw.pick(alike)
                else:
                    name = f"t{next(self._numbers)}"
                    leaves[name] = tensor
                    if operand.domain or not search.space.may_be_input(tensor):
                        self._private.add(name)
            operands.append(name)
        results = {f"t{next(self._numbers)}": tensor.rank for tensor in call.outputs}
        return Step(call.op, call.attrs, tuple(operands), results), leaves

    def _first(self) -> ShapeGraph | None:
        search = self._search
        proposal = search.propose_first(search.space.menu.pick(search.draw))
        wired = self._step(proposal, None, [])
        if proposal is None or wired is None or not proposal[1]:
            return None
        step, leaves = wired
        start = step.operands[proposal[1][0]]
        assert start is not None
        self._private.discard(start)
        return ShapeGraph(leaves, (step,), frozenset([start] if self._concrete_start else []))

    def _forward(self) -> ShapeGraph | None:
        search, sketch = self._search, self.sketch
        pool = [name for name in self.types if name not in self._private]
        used = {name for step in sketch.steps for name in step.operands}
        loose = [name for name in pool if name not in used]
        anchor = search.draw.pick(loose if search.draw.chance(0.75) else pool)
        menu = search.space.menu_for(self.types[anchor], search.draw.opset)
        if not menu.ops:
            return None
        proposal = search.propose(menu.pick(search.draw), self.types[anchor], resize=True)
        wired = self._step(proposal, anchor, pool)
        if proposal is None or wired is None:
            return None
        return ShapeGraph(wired[1], (*sketch.steps, wired[0]), sketch.fixed)

    def _backward(self) -> ShapeGraph | None:
        """Turn a leaf into the result of a new first step."""
        search, sketch = self._search, self.sketch
        pool = [name for name in sketch.leaves if name not in self._private]
        targets = [name for name in pool if name not in sketch.fixed]
        if not targets:
            return None
        target = search.draw.pick(targets)
        wanted, op = self.types[target], search.space.menu.pick(search.draw)
        x = search.space.first_operand(op, search.draw)
        fits = wanted.dtype in search.space.dtypes_of[op] and wanted.rank in op.ranks
        if fits and search.draw.chance(0.7):
            x = TensorType(*wanted)
        proposal = search.propose(op, x, resize=True)
        if proposal is None:
            return None
        made = proposal[0].outputs[0]
        if made.dtype is not wanted.dtype or made.rank != wanted.rank:
            return None
        wired = self._step(proposal, None, [name for name in pool if name != target])
        if wired is None:
            return None
        step, leaves = wired
        del leaves[target]
        results = {target: made.rank} | dict(list(step.results.items())[1:])
        return ShapeGraph(leaves, (step._replace(results=results), *sketch.steps), sketch.fixed)


def _stand_in(search: GenContext, call: Call) -> Call:
    """Another one-operand call with the same result type, for one that its values do not suit."""
    for _ in range(10 if len(call.inputs) == 1 else 0):
        op = search.space.menu_for(call.x, call.opset).pick(search.draw)
        proposal = None if op.name in search.space.patches else search.propose(op, call.x)
        if proposal and len(proposal[0].inputs) == 1 and proposal[0].outputs == call.outputs:
            return proposal[0]
    return call


def _fill(search: GenContext, growth: _Growth, picky: bool) -> Builder | None:
    """Give the leaves values, node by node."""
    builder, sketch = search.new_builder(), growth.sketch
    names: dict[str | None, str | None] = {}
    for step in sketch.steps:
        call = step.call(growth.types, search.draw.opset)
        operands = [names.get(name) for name in step.operands]
        starts = [index for index, name in enumerate(step.operands) if name in sketch.fixed]
        if not starts and not builder.nodes:
            starts = [i for i, t in enumerate(call.inputs) if t and search.space.may_be_input(t)]
        for attempt in range(12):
            search.check_time()
            tried = _stand_in(search, call) if 3 <= attempt < 9 else call
            refusal = builder.place(
                tried, operands, min(starts, default=None), picky or attempt < 9
            )
            if refusal is None:
                break
            search.refusals[refusal] += 1
        else:
            return None
        node = builder.nodes[-1]
        data = [name for name in node.inputs if name in builder.values]
        names.update(zip([name for name in step.operands if name], data, strict=True))
        names.update(zip(step.results, node.outputs, strict=True))
    return builder


def grow(search: GenContext, concrete_start: bool) -> Generated | None:
    growth = _Growth(search, concrete_start)
    while len(growth.sketch.steps) < search.space.settings.max_nodes:
        if not growth.extend():
            return None
    for picky in (True, True, True, False):
        if builder := _fill(search, growth, picky):
            return builder.finish()
    return None
