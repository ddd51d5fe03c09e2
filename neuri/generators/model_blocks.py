"""Whole blocks of a user's ONNX model at small sizes, from which a campaign makes mutants."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from neuri.abstract.graph import Case, Graph, InvalidGraph
from neuri.abstract.intervals import Undefined
from neuri.abstract.onnx_schema import OPSETS
from neuri.abstract.tensor import Array, Arrays
from neuri.formats.inventory.entries import Port
from neuri.formats.inventory.onnx_file import inventory_of
from neuri.formats.onnx.node_reader import STANDARD, NodeReader, constant_of, tensor_type
from neuri.oracles.reference import Evaluation

_MOST_BLOCKS = 16
# A size up to this is kept. A number from the second on is no size, but stands for "to the end".
_SMALL, _ENDLESS = 8, 1 << 30
# A chain of up to so many nodes from the model's inputs, such as a mask's, goes with each reader.
_LONGEST_SIDE_CHAIN = 8


class Block(NamedTuple):
    case: Case
    # The name of its last node in the model.
    last: str


class _Step(NamedTuple):
    name: str
    proto: NodeProto


def _smaller_sizes(sizes: set[int], written: set[int]) -> dict[int, int]:
    """Map large sizes to small ones, and a product of two to the product of theirs.

    `written` has those in constants, such as the number of heads and their size.
    """
    found = {size: size for size in range(_SMALL + 1)}
    for size in sorted(size for size in sizes | written if _SMALL < size < _ENDLESS):
        factors = [*sorted(written & found.keys() - {0, 1}), 2, 3, 4]
        pairs = [(a, size // a) for a in factors if size % a == 0 and size // a in found]
        pairs = [(a, b) for a, b in pairs if b > _SMALL]
        a, b = next((pair for pair in pairs if pair[1] in written), (pairs or [(0, 0)])[0])
        found[size] = found[a] * found[b] or round(math.log2(size)) - 1
    return found


def _with_smaller_root(number: float, sizes: Mapping[int, int]) -> float:
    """Follow a size with the root of it that scales attention's scores."""
    for size, smaller in sizes.items():
        for power in (0.5, -0.5):
            if size > _SMALL and math.isclose(number, size**power, rel_tol=1e-6):
                return float(smaller**power)
    return number


def _data(port: Port, sizes: Mapping[int, int], rng: np.random.Generator) -> Array:
    shape, dtype = [sizes[int(size or 0)] for size in port.shape or ()], np.dtype(port.dtype)
    if port.value is None:
        # A vector may be a variance, and an integer an index or a mask.
        low = 0.1 if len(shape) == 1 else -1
        data = rng.uniform(low, 1, shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        return np.asarray(data).astype(dtype)
    numbers = np.ravel(port.value).tolist()
    if port.dtype == "int64":
        numbers = [sizes.get(number, number) for number in numbers]
    elif dtype.kind == "f" and len(numbers) == 1:
        numbers = [_with_smaller_root(numbers[0], sizes)]
    return np.resize(np.array(numbers, dtype), shape)


def _with_weights_last(steps: Sequence[_Step], inputs: set[str]) -> list[_Step]:
    """Move each step that only computes a weight to just before the first reader of that."""
    ordered, waiting, variable = list[_Step](), dict[str, list[_Step]](), set(inputs)
    for step in steps:
        needed = [each for name in step.proto.input for each in waiting.pop(name, ())]
        if variable.isdisjoint(step.proto.input) and len(step.proto.output) == 1:
            waiting[step.proto.output[0]] = [*needed, step]
        else:
            variable.update(step.proto.output)
            ordered += [*needed, step]
    return ordered


class _Model:
    def __init__(self, model: ModelProto) -> None:
        inventory = inventory_of(model, False, {})
        labels = {d for port in inventory.inputs for d in port.shape or () if isinstance(d, str)}
        # The names of the open dimensions, by the small sizes that they get.
        self._open = dict(zip(count(2), sorted(labels)))
        if labels:
            inventory = inventory_of(model, False, {label: n for n, label in self._open.items()})
        entries = inventory.entries
        self._ports = {port.name: port for e in entries for port in (*e.inputs, *e.outputs)}
        pairs = zip(entries, model.graph.node, strict=True)
        steps = [_Step(e.name, proto) for e, proto in pairs if constant_of(proto) is None]
        self.steps = _with_weights_last(steps, {port.name for port in inventory.inputs})
        self._computed = {name for step in self.steps for name in step.proto.output}
        self._computed |= {port.name for port in inventory.inputs}
        versions = [item.version for item in model.opset_import if item.domain in STANDARD]
        self._opset = min(max(*versions, OPSETS[0]), OPSETS[-1])
        # For each tensor near the inputs, the steps that lead to it.
        self._chains = {port.name: frozenset[int]() for port in inventory.inputs}
        for at, step in enumerate(self.steps):
            operands = [name for name in step.proto.input if name in self._computed]
            if all(name in self._chains for name in operands):
                chain = frozenset([at]).union(*map(self._chains.__getitem__, operands))
                if len(chain) <= _LONGEST_SIDE_CHAIN:
                    self._chains.update(dict.fromkeys(step.proto.output, chain))

    def cuts(self) -> list[int]:
        """List the places between steps that at most one tensor crosses, side chains apart."""
        last_read = {name: at for at, step in enumerate(self.steps) for name in step.proto.input}
        found, live = [0], set[str]()
        for at, step in enumerate(self.steps):
            made = {name for name in step.proto.output if name not in self._chains}
            live = {name for name in live | made if last_read.get(name, -1) > at}
            found += [at + 1] if len(live) <= 1 else []
        return found

    def between(self, start: int, end: int) -> list[_Step]:
        operands = [name for step in self.steps[start:end] for name in step.proto.input]
        sides = {at for name in operands for at in self._chains.get(name, ())}
        return [self.steps[at] for at in sorted({*range(start, end), *sides})]

    def _leaves(self, steps: Sequence[_Step]) -> tuple[Arrays, Arrays]:
        """Return the inputs and the constants of some steps, at small sizes."""
        made = {name for step in steps for name in step.proto.output}
        names = [name for step in steps for name in step.proto.input if name and name not in made]
        ports = [self._ports[name] for name in dict.fromkeys(names)]
        sizes = {size for port in ports for size in port.shape or () if isinstance(size, int)}
        lists = [np.ravel(p.value) for p in ports if p.dtype == "int64" and p.value is not None]
        smaller = _smaller_sizes(sizes, {int(number) for each in lists for number in each})
        inputs, constants, rng = Arrays(), Arrays(), np.random.default_rng(0)
        for port in ports:
            is_input = port.name in self._computed and port.value is None
            (inputs if is_input else constants)[port.name] = _data(port, smaller, rng)
        return inputs, constants

    def block(self, steps: Sequence[_Step]) -> Block | None:
        """Make a case of as many of the first steps as the catalogue has, if that is several."""
        try:
            inputs, constants = self._leaves(steps)
            types = {name: tensor_type(data) for name, data in (inputs | constants).items()}
        except (InvalidGraph, TypeError, ValueError):
            # The file does not say what an operand is.
            return None
        graph = Graph(tuple(inputs), constants, (), (), types, self._opset)
        evaluation, nodes = Evaluation(graph, inputs), []
        reader = NodeReader(evaluation.types, constants, self._opset)
        with contextlib.suppress(InvalidGraph, Undefined), np.errstate(all="ignore"):
            for step in steps:
                evaluation.add(node := reader.read(step.proto))
                nodes.append(node)
        if len(nodes) < 2:
            return None
        labels = {name: tuple(map(self._open.get, types[name].shape)) for name in inputs}
        dynamic = {name: each for name, each in labels.items() if any(each)}
        graph = replace(
            graph,
            nodes=tuple(nodes),
            types=evaluation.types,
            pinned=evaluation.pinned,
            dynamic=dynamic,
        )
        read = {name for node in nodes for name in node.inputs}
        case = Case(graph, inputs).computing(n for e in nodes for n in e.outputs if n not in read)
        return Block(_renumbered(case), steps[len(nodes) - 1].name)


def _renumbered(case: Case) -> Case:
    """Give the tensors plain names, so that none of the user's reaches a report."""
    graph = case.graph
    results = [name for node in graph.nodes for name in node.outputs]
    groups: dict[str, Iterable[str]] = {"x": graph.inputs, "c": graph.constants, "v": results}
    names = {name: f"{letter}{at}" for letter in groups for at, name in enumerate(groups[letter])}
    return Case(graph.renamed(names), {names[name]: data for name, data in case.inputs.items()})


def _pieces(model: _Model, most_nodes: int) -> Iterator[list[_Step]]:
    """Yield the longest piece from each cut to another, unless earlier ones hold most of it."""
    cuts, reached = model.cuts(), 0
    for start in cuts[:-1]:
        ends = [end for end in cuts if start < end <= start + most_nodes]
        fitting = [end for end in ends if len(model.between(start, end)) <= most_nodes]
        end = max(fitting, default=min(start + most_nodes, len(model.steps)))
        if end > reached and (2 * reached <= start + end or end == len(model.steps)):
            reached = end
            yield model.between(start, end)[:most_nodes]


def model_blocks(model: ModelProto, most_nodes: int) -> list[Block]:
    """Return the first block of each kind, where blocks of one kind have the same operators."""
    whole, blocks = _Model(model), dict[tuple[str, ...], Block | None]()
    for steps in _pieces(whole, most_nodes):
        if (kinds := tuple(step.proto.op_type for step in steps)) not in blocks:
            blocks[kinds] = whole.block(steps)
        if len(found := list(filter(None, blocks.values()))) == _MOST_BLOCKS:
            return found
    return list(filter(None, blocks.values()))
