"""Drawing new inputs for an existing model."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from neuri.abstract.binding import bind
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import BOOL
from neuri.abstract.graph import Case, Graph, InvalidGraph
from neuri.abstract.intervals import Undefined
from neuri.abstract.op import Domain
from neuri.abstract.tensor import Arrays
from neuri.errors import UsageError
from neuri.generators.builder import Generated
from neuri.generators.values.arrays import random_array
from neuri.ops import get_op
from neuri.oracles.reference import evaluate

_TRIES = 30


def domains_of(graph: Graph) -> dict[str, Domain | None]:
    domains: dict[str, Domain | None] = {}
    for node in graph.nodes:
        call, names = bind(get_op(node.op), node, graph, graph.constants | graph.pinned)
        call.validate()
        for index, name in enumerate(names):
            if name and (domain := call.op.operand(index).domain):
                domains.setdefault(name, domain(call))
    return domains


def _draws(graph: Graph, seed: int, count: int) -> Iterator[Generated]:
    """Draw inputs `count` times, and yield the cases with a defined result."""
    draw, rng = Draw(seed, (), (), 0, graph.opset), np.random.default_rng(seed)
    domains = domains_of(graph)
    for _ in range(count):
        inputs = {
            name: random_array(graph.types[name], domains.get(name), draw, rng)
            for name in graph.inputs
        }
        case = Case(graph, inputs | {n: x for n, x in graph.pinned.items() if n in inputs})
        try:
            yield Generated(case, evaluate(case))
        except Undefined:
            continue
        except InvalidGraph:
            # Other values give such a node a result of another size.
            if not any(get_op(node.op).counted_axis for node in graph.nodes):
                raise


def inputs_for_graph(graph: Graph, seed: int) -> Arrays:
    """Return the random inputs, of several, on which most output elements can be judged."""
    best, best_share = None, -1.0
    for case, values, *_ in _draws(graph, seed, _TRIES):
        outputs = [values[name] for name in graph.outputs]
        shares = [y.judged().sum() / y.ref.size if y.ref.size else 1 for y in outputs]
        share = float(np.mean(shares))
        if share > best_share:
            best, best_share = case.inputs, share
        if share == 1:
            break
    if best is None:
        raise UsageError("no random inputs have a defined result; give some with `inputs=`")
    return best


def variations(case: Case, seed: int, count: int) -> Iterator[Generated]:
    """Yield the graph on other inputs, with no undetermined float and no integer overflow."""
    for varied in _draws(case.graph, seed, count):
        numbers = [value for value in varied.values.values() if value.dtype is not BOOL]
        if all(value.judged().all() for value in numbers):
            yield varied


def inputs_for_types(
    types: Mapping[str, tuple[str, tuple[int, ...]]], seed: int, ranges: Mapping[str, int]
) -> Arrays:
    """Draw inputs from dtypes and shapes alone. `ranges` has the upper bounds of indices.

    Any other integer is 1, which suits a mask, an index and a divisor alike.
    """
    rng, inputs = np.random.default_rng(seed), {}
    for name, (dtype, shape) in types.items():
        if not re.fullmatch(r"bool|(float|u?int)(8|16|32|64)", dtype):
            raise UsageError(f"cannot draw {dtype} values for {name}; give them with `inputs=`")
        if "int" in dtype:
            data: Any = rng.integers(0, ranges[name], shape) if name in ranges else np.ones(shape)
        else:
            data = rng.uniform(-1, 1, shape) if "float" in dtype else rng.integers(0, 2, shape)
        inputs[name] = np.asarray(data).astype(dtype)
    return inputs
