"""Evaluating a Graph with the catalogue's NumPy references."""

import math
from dataclasses import replace

import numpy as np

from neuri.abstract.binding import bind, static_names
from neuri.abstract.graph import Case, Graph, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import MISUSE
from neuri.abstract.tensor import Arrays, TensorType
from neuri.ops import get_op
from neuri.util import limits


class Evaluation:
    """Evaluates a graph node by node, inferring types and the values that decide shapes."""

    def __init__(
        self, graph: Graph, inputs: Arrays, lenient: bool = False, max_size: float = math.inf
    ) -> None:
        """If `lenient`, a node that may trap has undetermined results and raises nothing."""
        self._lenient, self._max_size = lenient, max_size
        known = graph.constants | inputs
        self.types = {n: TensorType(graph.types[n].dtype, x.shape) for n, x in known.items()}
        self.values = {n: BoundedValue.given(self.types[n].dtype, x) for n, x in known.items()}
        self.pinned: Arrays = {}
        self._elements = 0
        self._graph = replace(graph, types=self.types, pinned=self.pinned)

    def value(self, name: str) -> BoundedValue:
        """Return a tensor's value, also for a constant that the graph has gained meanwhile."""
        if name not in self.values:
            self.values[name] = BoundedValue.given(
                self.types[name].dtype, self._graph.constants[name]
            )
        return self.values[name]

    def add(self, node: Node) -> None:
        """Evaluate a node, with NumPy's warnings off. If it raises, the node has no results."""
        op, graph = get_op(node.op), self._graph
        params = static_names(op, node, graph.opset).values() if op.params else ()
        known = {name: self._exactly(name) for name in params}
        call, names = bind(op, node, graph, known)
        call.validate()
        values = [None if name is None else self.value(name) for name in names]
        if op.counted_axis:
            (call := call.measured(values)).validate()
        if len(call.outputs) != len(node.outputs):
            raise InvalidGraph(f"{op.name} has {len(call.outputs)} results here")
        for name, tensor in zip(node.outputs, call.outputs, strict=True):
            if tensor.size > self._max_size:
                raise InvalidGraph(f"{name} has more than {self._max_size} elements")
            limits.check_tensor(f"the model's tensor {name}", tensor.shape)
            self._elements += tensor.size
        limits.check("the model", self._elements, "elements in all", limits.ALL_ELEMENTS)
        try:
            results = call.evaluate(values)
        except MISUSE as error:
            raise InvalidGraph(f"{op.name} cannot be computed as it is given: {error}") from error
        except Undefined:
            if not self._lenient:
                raise
            zeros = [
                BoundedValue.finite(dtype, np.zeros(shape, dtype.numpy))
                for dtype, shape in call.outputs
            ]
            results = [value.only_where(np.zeros(value.ref.shape, bool)) for value in zeros]
        self.types.update(zip(node.outputs, call.outputs, strict=True))
        self.values.update(zip(node.outputs, results, strict=True))
        self.pinned.update({name: x for name, x in known.items() if name not in graph.constants})

    def _exactly(self, name: str) -> np.ndarray:
        value = self.value(name)
        if not (value.lo == value.hi).all():
            raise InvalidGraph(f"{name} decides a shape, and is not exactly known")
        return value.stored()


def _evaluated(graph: Graph, inputs: Arrays, max_size: float = math.inf) -> Evaluation:
    evaluation = Evaluation(graph, inputs, max_size=max_size)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            evaluation.add(node)
    return evaluation


def evaluate(case: Case) -> dict[str, BoundedValue]:
    """Return every tensor's value and interval.

    Raises InvalidGraph if the graph breaks a rule, and Undefined if these inputs may trap.
    """
    graph, found = case.graph, _evaluated(*case)
    for name, tensor in found.types.items():
        if graph.types[name] != tensor:
            raise InvalidGraph(f"{name} is {tensor}, but the graph states {graph.types[name]}")
    for name, data in found.pinned.items():
        if name not in graph.inputs and not np.array_equal(graph.pinned.get(name, ()), data):
            raise InvalidGraph(f"{name} decides a shape, and has other values than are pinned")
    return found.values


def at_sizes_of(
    graph: Graph, inputs: Arrays, max_size: float = math.inf
) -> tuple[Case, dict[str, BoundedValue]]:
    """Return the graph on inputs of other sizes, and its values. It raises as `evaluate` does."""
    found = _evaluated(graph, inputs, max_size)
    return Case(replace(graph, types=found.types, pinned=found.pinned), inputs), found.values
