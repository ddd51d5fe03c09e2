"""Editing a model's Graph. Public."""

import graphlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from neuri.abstract.binding import unbind
from neuri.abstract.dtypes import DType
from neuri.abstract.graph import DEFAULT_OPSET, Case, Graph, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import Call, StaticOperand
from neuri.abstract.tensor import Arrays
from neuri.analysis.loaded_model import InputKeys, Runners, load_model
from neuri.errors import UsageError
from neuri.formats.model_file import open_model
from neuri.formats.onnx.node_reader import tensor_type
from neuri.formats.storage.case_dir import save_test
from neuri.ops import get_op, select
from neuri.oracles.reference import at_sizes_of

__all__ = ["EditError", "Editor", "NodeView"]

_Path = str | os.PathLike[str]


class EditError(ValueError):
    """The edit would make the graph invalid, and has not been made."""


class NodeView(NamedTuple):
    # The ONNX type.
    kind: str
    inputs: tuple[str | None, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]


def _no_compiler(*_: Any) -> NoReturn:
    raise InvalidGraph("it has an operator that the catalogue lacks")


def _in_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Sort nodes topologically, keeping their order where possible."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    sources = [[makers[name] for name in node.inputs if name in makers] for node in nodes]
    depths: dict[int, tuple[int, int]] = {}
    for index in graphlib.TopologicalSorter(dict(enumerate(sources))).static_order():
        later = [(place, step + 1) for place, step in map(depths.__getitem__, sources[index])]
        depths[index] = max([(index, 0), *later])
    return tuple(nodes[index] for index in sorted(depths, key=depths.__getitem__))


class Editor:
    """A graph and example inputs. A node is named by any of its results.

    Each edit is checked against the operators' rules, and is made whole or not at all.
    """

    def __init__(self, opset: int = DEFAULT_OPSET) -> None:
        self._case = Case(Graph((), {}, (), (), {}, opset), {})
        self._values: dict[str, BoundedValue] = {}

    @classmethod
    def load(cls, path: _Path, seed: int = 0) -> "Editor":
        """Load an ONNX file, a Graph's JSON or YAML, or a folder that neuri wrote."""
        keys = InputKeys("auto", None, seed, {})
        try:
            model = load_model(open_model(Path(path)), keys, Runners(*[_no_compiler] * 3))
        except UsageError as error:
            raise EditError(str(error)) from error
        if model.case is None or model.values is None:
            raise EditError(f"{path} cannot be edited, since {model.obstacle}")
        editor = cls()
        editor._case, editor._values = model.case, dict(model.values)
        return editor

    @property
    def _graph(self) -> Graph:
        return self._case.graph

    @property
    def nodes(self) -> list[NodeView]:
        nodes = self._graph.nodes
        return [NodeView(get_op(n.op).kind, n.inputs, n.outputs, n.attrs) for n in nodes]

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._graph.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._graph.outputs

    @outputs.setter
    def outputs(self, names: Iterable[str]) -> None:
        outputs = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
        self._commit(replace(self._graph, outputs=outputs))

    def value(self, name: str) -> Any:
        """A tensor's reference value on the example inputs."""
        self._check_names([name], self._graph.types)
        given = self._graph.constants | self._case.inputs
        return given[name].copy() if name in given else self._values[name].stored()

    def _check_names(self, names: Iterable[str | None], known: Iterable[str]) -> None:
        if strange := set(names) - {None, *known}:
            raise EditError(f"there is no tensor {min(map(str, strange))!r}")

    def _commit(self, graph: Graph, inputs: Arrays | None = None) -> None:
        made = [name for node in graph.nodes for name in node.outputs]
        read = [name for node in graph.nodes for name in node.inputs]
        self._check_names([*read, *graph.outputs], [*graph.inputs, *graph.constants, *made])
        try:
            graph = replace(graph, nodes=_in_order(graph.nodes), idioms={})
            self._case, self._values = at_sizes_of(graph, inputs or self._case.inputs)
        except graphlib.CycleError as error:
            raise EditError("a node would depend on its own result") from error
        except (InvalidGraph, Undefined) as error:
            raise EditError(str(error)) from error

    def _fresh(self, letter: str, taken: Iterable[str] = ()) -> str:
        used = {*self._graph.types, *taken}
        return next(name for number in count() if (name := f"{letter}{number}") not in used)

    def _leaf(self, data: Any, name: str | None, is_input: bool) -> str:
        graph, data = self._graph, np.array(data, order="C")
        name = name or self._fresh("x" if is_input else "c")
        if name in graph.types:
            raise EditError(f"there is a tensor {name!r} already")
        try:
            graph = replace(graph, types={**graph.types, name: tensor_type(data)})
        except InvalidGraph as error:
            raise EditError(f"a graph cannot hold {data.dtype}") from error
        if is_input:
            inputs = self._case.inputs | {name: data}
            self._commit(replace(graph, inputs=(*graph.inputs, name)), inputs)
        else:
            self._commit(replace(graph, constants=graph.constants | {name: data}))
        return name

    def input(self, example: Any, name: str | None = None) -> str:
        """Add an input of this array's dtype and shape."""
        return self._leaf(example, name, True)

    def constant(self, data: Any, name: str | None = None) -> str:
        return self._leaf(data, name, False)

    def _call(self, kind: str, operands: Sequence[str | None], attrs: dict[str, Any]) -> Call:
        try:
            ops = select([kind])
        except UsageError as error:
            raise EditError(str(error)) from error
        self._check_names(operands, self._graph.types)
        if strange := attrs.keys() - ops[0].attrs.keys():
            raise EditError(f"{kind} has no attribute {min(strange)!r}")
        types = [name and self._graph.types[name] for name in operands]
        for op in ops:
            call = Call(op, attrs, types, self._graph.opset)
            if call.is_valid() and call.conforms():
                return call
        described = ", ".join(map(str, types))
        raise EditError(f"{kind} does not take {described} with {attrs} at opset {call.opset}")

    def add(self, kind: str, *operands: str | None, **attrs: Any) -> Any:
        """Add a node, and return its result's name, or a tuple of several.

        An operand that decides a shape, such as Reshape's `shape`, is given as an attribute.
        """
        graph, constants, types = self._graph, dict(self._graph.constants), dict(self._graph.types)
        call = self._call(kind, operands, {key: _attribute(value) for key, value in attrs.items()})

        def define(param: StaticOperand, value: Any) -> str:
            constants[name := self._fresh("c", constants)] = np.array(value, param.dtype.numpy)
            types[name] = tensor_type(constants[name])
            return name

        results: list[str] = []
        for _ in call.outputs:
            results.append(self._fresh("v", results))
        node = unbind(call, operands, tuple(results), define)
        self._commit(replace(graph, nodes=(*graph.nodes, node), constants=constants, types=types))
        return results[0] if len(results) == 1 else tuple(results)

    def _node(self, name: str) -> Node:
        if (node := self._graph.producer(name)) is None:
            raise EditError(f"no node has the result {name!r}")
        return node

    def _rewired(self, graph: Graph, old: str, new: str, readers: Sequence[Node] | None) -> Graph:
        def swapped(names: Iterable[Any]) -> tuple[Any, ...]:
            return tuple(new if name == old else name for name in names)

        spared = {node.outputs for node in graph.computing([new]).nodes}
        chosen = {node.outputs for node in graph.nodes} - spared
        chosen = chosen if readers is None else {node.outputs for node in readers}
        nodes = [
            n._replace(inputs=swapped(n.inputs)) if n.outputs in chosen else n for n in graph.nodes
        ]
        outputs = tuple(dict.fromkeys(swapped(graph.outputs))) if readers is None else graph.outputs
        return replace(graph, nodes=tuple(nodes), outputs=outputs)

    def rewire(self, old: str, new: str, readers: Iterable[str] | None = None) -> None:
        """Make the `readers` read `new` instead of `old`.

        By default, rewire the outputs and every node that `new` does not depend on.
        """
        self._check_names([old, new], self._graph.types)
        nodes = None if readers is None else list(map(self._node, readers))
        self._commit(self._rewired(self._graph, old, new, nodes))

    def remove(self, name: str) -> None:
        """Remove the node with this result. Its readers get its first operand instead."""
        node, graph = self._node(name), self._graph
        if first := next(iter(node.inputs), None):
            graph = self._rewired(graph, name, first, None)
        others = tuple(other for other in graph.nodes if other.outputs != node.outputs)
        self._commit(replace(graph, nodes=others))

    def save(self, folder: _Path) -> None:
        """Save the test as `model_gen` does, leaving out what no output needs."""
        if not self.outputs:
            raise EditError("the graph has no outputs; set them first")
        try:
            save_test(Path(folder), self._case.computing(self.outputs), self._values)
        except (InvalidGraph, UsageError) as error:
            raise EditError(str(error)) from error


def _attribute(value: Any) -> Any:
    if isinstance(value, type | np.dtype):
        return DType(np.dtype(value).name)
    if isinstance(value, str) and value in list(DType):
        return DType(value)
    return tuple(value) if isinstance(value, list) else value
