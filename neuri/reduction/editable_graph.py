"""A case that is easy to edit: types follow from the leaves, and StaticOperands are attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.binding import bind, static_names, unbind
from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Case, Graph, Idiom, InvalidGraph
from neuri.abstract.op import Call, StaticOperand
from neuri.abstract.tensor import Array, TensorType
from neuri.generators.shape_graph import ShapeNode
from neuri.ops import get_op
from neuri.oracles.reference import at_sizes_of


class Leaf(NamedTuple):
    dtype: DType
    data: Array
    is_input: bool

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.data.shape)

    def holding(self, data: Any) -> "Leaf":
        with np.errstate(all="ignore"):
            return self._replace(data=self.dtype.cast(np.asarray(data)))


@dataclass(frozen=True)
class EditableGraph:
    leaves: Mapping[str, Leaf]
    steps: tuple[ShapeNode, ...]
    outputs: tuple[str, ...]
    # The StaticOperands that are inputs, each as its step's first result and its own name.
    run_time: frozenset[tuple[str, str]]
    idioms: Mapping[str, Idiom]
    opset: int
    # The results that hold StaticOperands, by the same keys.
    wired: Mapping[tuple[str, str], str]
    dynamic: Mapping[str, tuple[str | None, ...]]
    oracle: str

    @classmethod
    def of(cls, case: Case) -> "EditableGraph":
        graph, steps, run_time = case.graph, [], set()
        given, wired = graph.constants | case.inputs, {}
        for node in graph.nodes:
            op = get_op(node.op)
            call, operands = bind(op, node, graph, graph.pinned | given)
            ranks = {name: graph.types[name].rank for name in node.outputs}
            steps.append(ShapeNode(op, call.attrs, tuple(operands), ranks))
            for param, name in static_names(op, node, graph.opset).items():
                if name in case.inputs:
                    run_time.add((node.outputs[0], param))
                elif name not in given:
                    wired[node.outputs[0], param] = name
        leaves = {
            name: Leaf(graph.types[name].dtype, data, name in case.inputs)
            for name, data in given.items()
        }
        editable = cls(
            leaves,
            tuple(steps),
            graph.outputs,
            frozenset(run_time),
            graph.idioms,
            graph.opset,
            wired,
            graph.dynamic,
            graph.oracle,
        )
        return editable.pruned()

    def pruned(self) -> "EditableGraph":
        """Return the graph without the steps and leaves that no output needs."""
        needed, steps = set(self.outputs), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.results):
                steps.append(step)
                needed.update(filter(None, step.operands))
                needed.update(n for (reader, _), n in self.wired.items() if reader in step.results)
        leaves = {name: leaf for name, leaf in self.leaves.items() if name in needed}
        return replace(self, leaves=leaves, steps=tuple(reversed(steps)))

    def with_step(self, index: int, **changes: Any) -> "EditableGraph":
        step = self.steps[index]._replace(**changes)
        return replace(self, steps=(*self.steps[:index], step, *self.steps[index + 1 :]))

    def with_leaves(self, leaves: Mapping[str, Leaf]) -> "EditableGraph":
        return replace(self, leaves={**self.leaves, **leaves})

    def calls(self) -> Iterator[tuple[ShapeNode, Call]]:
        """Yield each step with its Call. Raises InvalidGraph at the first that breaks a rule."""
        types = {name: leaf.type for name, leaf in self.leaves.items()}
        for step in self.steps:
            call = step.call(types, self.opset)
            call.validate()
            if len(call.outputs) != len(step.results):
                raise InvalidGraph(f"{step.op.name} has another number of results")
            types.update(zip(step.results, call.outputs, strict=True))
            yield step, call

    def is_valid(self) -> bool:
        try:
            return all(call.op.is_opaque or call.conforms() for _, call in self.calls())
        except InvalidGraph:
            return False

    def built(self) -> Case:
        """Return the case, with its tensors renumbered. Raises InvalidGraph."""
        case = _Assembly(self.pruned()).case()
        has_counts = any(step.op.counted_axis for step in self.steps)
        return at_sizes_of(*case)[0] if has_counts else case


class _Assembly:
    def __init__(self, graph: EditableGraph) -> None:
        self._graph = graph
        self._names: dict[str, str] = {}
        self._types: dict[str, TensorType] = {}
        self._stores: dict[str, dict[str, Any]] = {"x": {}, "c": {}, "v": {}}
        self._pinned: dict[str, Array] = {}

    def _add(self, letter: str, tensor: TensorType, data: Any = None) -> str:
        name = f"{letter}{len(self._stores[letter])}"
        self._stores[letter][name], self._types[name] = data, tensor
        return name

    def _operand(self, call: Call, index: int, name: str) -> str:
        if name not in self._names:
            dtype, data, is_input = self._graph.leaves[name]
            operand = call.op.operand(index)
            # Keep indices in range, since the axis that they point into may have shrunk.
            if operand.traps and dtype.is_integer and operand.domain:
                domain = operand.domain(call)
                if domain and domain.high < dtype.highest:
                    data = np.array(np.clip(data, max(domain.low, dtype.lowest), domain.high))
                    data = np.array(domain.fit(data)) if domain.fit else data
            self._names[name] = self._add("x" if is_input else "c", call.inputs[index], data)
        return self._names[name]

    def _dynamic(self) -> dict[str, tuple[str | None, ...]]:
        """Name the dynamic dimensions. Those of one name that now differ in size get two names."""
        labels: dict[tuple[str, int], str] = {}
        found = {}
        for old, stated in self._graph.dynamic.items():
            if old in self._names and (shape := self._types[self._names[old]].shape):
                # A tensor that has lost an axis keeps its last ones.
                padded = (*[stated[0]] * len(shape), *stated)[-len(shape) :]
                found[self._names[old]] = tuple(
                    label and labels.setdefault((label, size), f"N{len(labels)}")
                    for label, size in zip(padded, shape, strict=True)
                )
        return {name: stated for name, stated in found.items() if any(stated)}

    def case(self) -> Case:
        editable, nodes = self._graph, []
        for step, call in editable.calls():

            def define(
                param: StaticOperand, value: Any, first: str = next(iter(step.results))
            ) -> str:
                data = np.array(value, param.dtype.numpy)
                if (source := editable.wired.get((first, param.name))) in self._names:
                    self._pinned[self._names[source]] = data
                    return self._names[source]
                is_input = (first, param.name) in editable.run_time
                name = self._add(
                    "x" if is_input else "c", TensorType(param.dtype, data.shape), data
                )
                if is_input:
                    self._pinned[name] = data
                return name

            operands = [n and self._operand(call, i, n) for i, n in enumerate(step.operands)]
            results = tuple(self._add("v", tensor) for tensor in call.outputs)
            self._names.update(zip(step.results, results, strict=True))
            nodes.append(unbind(call, operands, results, define))
        if not editable.outputs or not editable.leaves.keys().isdisjoint(editable.outputs):
            raise InvalidGraph("an output is not computed")
        names, inputs = self._names, self._stores["x"]
        graph = Graph(
            inputs=tuple(inputs),
            constants=self._stores["c"],
            nodes=tuple(nodes),
            outputs=tuple(dict.fromkeys(names[name] for name in editable.outputs)),
            types=self._types,
            opset=editable.opset,
            pinned=self._pinned,
            idioms={names[name]: idiom for name, idiom in editable.idioms.items() if name in names},
            dynamic=self._dynamic(),
            oracle=editable.oracle,
        )
        return Case(graph, inputs)
