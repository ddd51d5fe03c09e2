"""Making a test by changing a graph that is known to be worth testing.

The nodes that a change does not reach keep their values, and are not evaluated again.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from neuri.abstract.binding import bind, static_names, usage_of
from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Case, InvalidGraph, Node
from neuri.abstract.intervals import Undefined
from neuri.abstract.op import PARAM_DTYPE, Attrs
from neuri.abstract.tensor import Array, TensorType
from neuri.generators.builder import Builder, Generated
from neuri.generators.context import GenContext
from neuri.generators.motifs import near_misses
from neuri.generators.motifs.interpreter import Instantiator
from neuri.generators.motifs.library import Motif
from neuri.generators.motifs.near_misses import MotifTensor, Planned
from neuri.generators.motifs.placing import DoesNotFit, place
from neuri.generators.space import Space
from neuri.generators.swarm import SwarmConfig, Values
from neuri.ops import CATALOGUE
from neuri.oracles.reference import evaluate

# Changes to one node, besides the near misses.
_DROPPED, _INSERTED, _REPLACED, _CAST = "dropped", "inserted", "replaced", "cast"
_OF_A_NODE = (
    *[kind for kind in near_misses.KINDS if kind != near_misses.START],
    *(_DROPPED, _INSERTED, _REPLACED, _CAST),
)
# The share of the mutants in which the whole graph is changed. A pass mostly still fires after
# that, so it is higher when the campaign has trouble firing one.
_WHOLE_GRAPH_SHARE, _GENTLE_WHOLE_GRAPH_SHARE = 0.3, 0.7
_TRIES = 6


def as_parent(space: Space, case: Case) -> Generated | None:
    """Return a kept graph with its values, or None if the space does not allow it."""
    graph = replace(case.graph, dynamic={})
    if graph.opset not in space.opsets or any(node.op not in CATALOGUE for node in graph.nodes):
        return None
    try:
        values = evaluate(case._replace(graph=graph))
    except (InvalidGraph, Undefined):
        return None
    for node in graph.nodes:
        op = CATALOGUE[node.op]
        call, _ = bind(op, node, graph, graph.constants | graph.pinned)
        is_offered = op in space.by_type.get(op.onnx, ()) and call.x.dtype in space.dtypes
        if not is_offered or space.rejection_reason(call, empty_too=True):
            return None
        if node.op in space.gaps and space.lacks(usage_of(op, node, graph)):
            return None
    return Generated(case, values)


def _swarm(parent: Generated) -> SwarmConfig:
    has_nonfinite = any(value.special is not None for value in parent.values.values())
    has_empty = any(not tensor.size for tensor in parent.case.graph.types.values())
    values = Values.NONFINITE if has_nonfinite else Values.PLAIN
    return SwarmConfig(values, static_share=0.0, exposed_share=0.0, has_empty=has_empty)


class _Mutant:
    """Copies a parent's nodes into a builder, and changes some of them.

    A node that no longer fits is dropped, and its results become inputs.
    """

    def __init__(self, context: GenContext, parent: Generated, most_nodes: int) -> None:
        self._context, self._draw, self._most_nodes = context, context.draw, most_nodes
        self._parent, self._graph = parent, parent.case.graph
        self._known = self._graph.constants | self._graph.pinned
        self.builder = context.new_builder()
        self.builder.reserved = self._graph.types.keys()
        # The new name of each result that has been computed anew.
        self._renamed: dict[str, str] = {}
        # Applied to every leaf and to every node's attributes, for a change to the whole graph.
        self._leaf_change: Callable[[MotifTensor], MotifTensor] | None = None
        self._attr_change: Callable[[Planned], Attrs] = lambda node: node.attrs

    def _leaf(self, name: str) -> MotifTensor:
        """Describe a leaf of the parent, or a result of a node that was dropped."""
        data: Array = np.asarray(np.nan_to_num(self._parent.values[name].stored()))
        data = self._parent.case.inputs.get(name, self._graph.constants.get(name, data))
        leaf = MotifTensor(self._graph.types[name], None, data, name not in self._graph.constants)
        return self._leaf_change(leaf) if self._leaf_change else leaf

    def _operand(self, name: str, as_new: bool = False) -> MotifTensor:
        """Return a tensor of the builder. With `as_new`, a leaf is one that is yet to be made."""
        name = self._renamed.get(name, name)
        is_leaf = name in self._graph.constants or name in self._graph.inputs
        if name in self.builder.values and not (as_new and is_leaf):
            return MotifTensor(self.builder.types[name], name)
        leaf = self._leaf(name)
        if as_new:
            return leaf
        self.builder.add_leaf(name, leaf.type, np.asarray(leaf.data), bool(leaf.is_input))
        return MotifTensor(leaf.type, name)

    def _planned(self, node: Node, as_new: bool = False) -> Planned:
        op = CATALOGUE[node.op]
        call, names = bind(op, node, self._graph, self._known)
        operands = [self._operand(name, as_new) if name else None for name in names]
        attrs = self._attr_change(Planned(op, call.attrs, operands))
        for param, name in static_names(op, node, self._graph.opset).items():
            if self._graph.producer(name) and self._renamed.get(name, name) in self.builder.values:
                attrs = attrs | {param: self._operand(name)}
        return Planned(op, attrs, operands)

    def _attempt(self, node: Node, add: Callable[[], list[str] | None]) -> bool:
        """Try to add what stands for the node. `add` returns the results that stand for its own."""
        before, self.builder = self.builder, self.builder.copy()
        with contextlib.suppress(DoesNotFit):
            if (results := add()) and len(self.builder.nodes) <= self._most_nodes:
                self._renamed.update(zip(node.outputs, results, strict=False))
                return True
        self.builder = before
        return False

    def _placed(self, node: Planned | None) -> list[str] | None:
        return list(self.builder.nodes[-1].outputs) if node and place(self.builder, node) else None

    def _written(self, text: str, x: MotifTensor, **names: Any) -> MotifTensor:
        instantiator = Instantiator(self._context, self.builder, self._most_nodes, "", 0)
        instantiator.write(Motif("", text), x, **names)
        self.builder = instantiator.builder
        name = self.builder.nodes[-1].outputs[0]
        return MotifTensor(self.builder.types[name], name)

    def _is_unchanged(self, name: str) -> bool:
        value = self.builder.values.get(name)
        return not self._graph.producer(name) or value is self._parent.values[name]

    def copy(self, node: Node) -> None:
        if len(self.builder.nodes) >= self._most_nodes:
            return
        if not self._leaf_change and all(map(self._is_unchanged, filter(None, node.inputs))):
            return self.builder.adopt(node, self._parent)
        self._attempt(node, lambda: self._placed(self._planned(node)))

    def _with_node_before(self, node: Node, text: str) -> list[str] | None:
        planned = self._planned(node)
        if not (given := [(at, x) for at, x in enumerate(planned.operands) if x]):
            return None
        at, operand = self._draw.pick(given)
        planned.operands[at] = self._written(text, operand)
        return self._placed(planned)

    def _in_another_dtype(self, node: Node) -> list[str] | None:
        """Cast the node's operands to another dtype, and its result back."""
        planned = self._planned(node)
        old = self._graph.types[node.outputs[0]].dtype
        new = self._draw.dtype(self._context.space.dtypes_of[planned.op])
        for at, x in enumerate(planned.operands):
            if x and x.dtype is old is not new:
                planned.operands[at] = self._written("Cast(x, to=new)", x, new=new)
        if old is new or not (results := self._placed(planned)):
            return None
        return [str(self._written("Cast(x, to=old)", self._operand(results[0]), old=old).name)]

    def _with_another_operator(self, node: Node) -> list[str] | None:
        _, _, operands = self._planned(node)
        if not (operands and operands[0]):
            return None
        table = self._context.space.choices_for(operands[0].type, self._draw.opset)
        op = table.pick(self._draw) if table.ops else None
        drawn = op and op.draw(self._draw, operands[0].type)
        if not (op and drawn) or len(drawn[1]) != len(operands) or not all(operands):
            return None
        return self._placed(Planned(op, drawn[0], operands))

    def _changed(self, node: Node, kind: str) -> list[str] | None:
        if kind in near_misses.OF_A_NODE:
            return self._placed(near_misses.OF_A_NODE[kind](self._planned(node, True), self._draw))
        if kind in (near_misses.NO_OP, _INSERTED):
            text = "Any(x)" if kind == _INSERTED else self._draw.pick(near_misses.NO_OPS)
            return self._with_node_before(node, text)
        if kind in (_REPLACED, _CAST):
            return (self._in_another_dtype if kind == _CAST else self._with_another_operator)(node)
        results = self._placed(self._planned(node))
        if results and kind == near_misses.SECOND_READER:
            self._written("Any(x)", self._operand(results[0]))
        elif results:
            self.builder.exposed.append(results[0])
        return results

    def change(self, node: Node) -> None:
        for _ in range(_TRIES):
            kind = self._draw.pick(_OF_A_NODE)
            if kind == _DROPPED or self._attempt(node, lambda: self._changed(node, kind)):  # noqa: B023
                return
        self.copy(node)

    def _new_values(self) -> None:
        """Draw floats anew, within their range. A scalar or an integer may be what a pass needs."""

        def redrawn(leaf: MotifTensor) -> MotifTensor:
            data = np.asarray(leaf.data)
            if not (leaf.dtype.is_float and data.size > 1 and np.isfinite(data).all()):
                return leaf
            drawn = self._context.rng.uniform(data.min() / 2, data.max() / 2, data.shape) * 2
            return leaf._replace(data=leaf.dtype.cast(drawn))

        self._leaf_change = redrawn

    def _new_size(self) -> None:
        """Change every dimension of one size."""
        sizes = [size for name in self._graph.inputs for size in self._graph.types[name].shape]
        old, new = self._draw.pick(sizes or [1]), self._draw.dim()

        def moved(given: Any) -> Any:
            if isinstance(given, tuple):
                return tuple(map(moved, given))
            return new if given == old else given

        def resized(leaf: MotifTensor) -> MotifTensor:
            shape = moved(leaf.shape) if leaf.is_input or old > 1 else leaf.shape
            return near_misses.with_shape(leaf, shape)

        self._leaf_change = resized
        self._attr_change = lambda node: {
            name: moved(value) if name in node.op.sizes and old > 1 else value
            for name, value in node.attrs.items()
        }

    def _new_dtype(self) -> None:
        old = self._draw.pick([tensor.dtype for tensor in self._graph.types.values()])
        alike = [dtype for dtype in self._draw.dtypes if dtype.is_float == old.is_float]
        new: DType = self._draw.pick(alike or [old])

        def cast(leaf: MotifTensor) -> MotifTensor:
            if leaf.dtype is not old or leaf.data is None:
                return leaf
            data = np.clip(leaf.data, new.lowest, new.highest) if new.is_float else leaf.data
            return leaf._replace(type=TensorType(new, leaf.shape), data=new.cast(np.asarray(data)))

        self._leaf_change = cast
        self._attr_change = lambda node: {
            name: new if value is old and name != PARAM_DTYPE else value
            for name, value in node.attrs.items()
        }

    def _new_opset(self) -> None:
        self._draw.opset, self._leaf_change = self._draw.pick(self._context.space.opsets), _same
        # An old opset has empty operands where a newer one omits them.
        self._attr_change = lambda node: {k: v for k, v in node.attrs.items() if v != ()}

    def change_the_whole(self) -> None:
        changes = (self._new_values, self._new_size, self._new_dtype, self._new_opset)
        self._draw.weighted(changes, (3, 3, 1, 1))()

    def keep_outputs(self) -> None:
        self.builder.exposed += [self._renamed.get(name, name) for name in self._graph.outputs]


def _same(leaf: MotifTensor) -> MotifTensor:
    return leaf


def mutated(context: GenContext, parent: Generated, most_nodes: int, is_gentle: bool) -> Builder:
    """Return a builder that holds the parent with a change. It may have fewer nodes, or none."""
    draw, nodes = context.draw, parent.case.graph.nodes
    draw.opset, context.swarm = parent.case.graph.opset, _swarm(parent)
    mutant, changed = _Mutant(context, parent, most_nodes), set[int]()
    if draw.chance(_GENTLE_WHOLE_GRAPH_SHARE if is_gentle else _WHOLE_GRAPH_SHARE):
        mutant.change_the_whole()
    else:
        changed = {draw.between(0, len(nodes) - 1) for _ in range(draw.pick((1, 1, 1, 2)))}
    for at, node in enumerate(nodes):
        (mutant.change if at in changed else mutant.copy)(node)
    mutant.keep_outputs()
    return mutant.builder
