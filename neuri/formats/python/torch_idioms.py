"""Deciding which of a graph's idioms PyTorch source can have without changing any result."""

import math
from collections import defaultdict
from typing import NamedTuple

from neuri.abstract.dtypes import BF16, BOOL, F16, I8, U8, DType
from neuri.abstract.graph import Graph, Idiom
from neuri.abstract.writes import Views, Write
from neuri.formats.python.codegen import Step


class _Memory(NamedTuple):
    owner: str
    # None if the tensor may be a copy.
    views: Views | None = ()
    # Several of its elements may have one address, as after `expand`.
    overlaps: bool = False


def _promotes(source: DType, target: DType) -> bool:
    if source is BOOL or target is BOOL or target is U8:
        return False
    if source.is_float != target.is_float:
        return target.is_float
    narrow = (F16, BF16, I8)
    return target not in narrow and source.numpy.itemsize + (source is not BF16) <= (
        target.numpy.itemsize
    )


class Idioms:
    """Finds the idioms that can be `followed`, and the `writes` that they make to the inputs."""

    def __init__(self, graph: Graph, plan: list[Step], writes_inputs: bool) -> None:
        self._graph = graph
        self._writes_inputs = writes_inputs
        self._readers: dict[str | None, list[Step]] = defaultdict(list)
        self._last_read: dict[str | None, float] = defaultdict(int)
        for index, step in enumerate(plan):
            for name in step.operands:
                self._readers[name].append(step)
                self._last_read[name] = index
        self._last_read.update(dict.fromkeys(graph.outputs, math.inf))
        self._memory = {name: _Memory(name) for name in (*graph.inputs, *graph.constants)}
        self.followed: dict[str, Idiom] = {}
        self.writes: list[Write] = []

        for name, data in graph.constants.items():
            is_number = data.ndim == 0 and data.dtype != bool and math.isfinite(data)
            if graph.idioms.get(name) is Idiom.SCALAR and is_number and self._promoted(name):
                self.followed[name] = Idiom.SCALAR
        for index, step in enumerate(plan):
            result = step.node.outputs[0]
            idiom = graph.idioms.get(result)
            if idiom and self._fits(idiom, step, index):
                self.followed[result] = idiom
            self._place(step)

    def _promoted(self, name: str, source_rank: int = 0) -> bool:
        """Whether each reader has another operand that gives the result its dtype."""
        types = self._graph.types
        for step in self._readers[name]:
            others = [other for other in step.operands if other and other != name]
            if not step.lowering.promotes or len(others) != 1:
                return False
            other = types[others[0]]
            is_weak = self.followed.get(others[0]) in (Idiom.SCALAR, Idiom.IMPLICIT)
            if is_weak or other.dtype is not types[name].dtype or (source_rank and not other.rank):
                return False
        return bool(self._readers[name]) and name not in self._graph.outputs

    def _fits(self, idiom: Idiom, step: Step, index: int) -> bool:
        call, first, result = step.call, step.operands[0] or "", step.node.outputs[0]
        if idiom is Idiom.IMPLICIT:
            widens = call.op.onnx == "Cast" and _promotes(call.x.dtype, call["to"])
            return widens and self._promoted(result, call.x.rank)
        if idiom is Idiom.EARLY:
            return bool(step.lowering.view) and self.followed.get(first) is Idiom.IN_PLACE
        if idiom is not Idiom.IN_PLACE or not step.lowering.in_place:
            return False
        if call.inputs[0] != call.outputs[0] or self.followed.get(first) is Idiom.IMPLICIT:
            return False
        owner, views, overlaps = self._memory[first]
        if overlaps or owner in self._graph.constants:
            return False
        if owner in self._graph.inputs and (views is None or not self._writes_inputs):
            return False
        sharing = [name for name, memory in self._memory.items() if memory.owner == owner]
        return not any(
            self._last_read[name] > index or name in step.operands[1:] for name in sharing
        )

    def _place(self, step: Step) -> None:
        first, view = self._memory[next(filter(None, step.operands))], step.lowering.view
        for position, result in enumerate(step.node.outputs):
            if self.followed.get(result) is Idiom.IN_PLACE:
                self._memory[result] = first
                if first.owner in self._graph.inputs and first.views is not None:
                    self.writes.append(Write(first.owner, first.views, result))
            elif view is False:
                self._memory[result] = _Memory(result)
            else:
                is_certain = view and first.views is not None
                views = (*(first.views or ()), (step.call, position)) if is_certain else None
                grows = step.call.outputs[position].size > step.call.x.size
                self._memory[result] = _Memory(first.owner, views, first.overlaps or grows)
