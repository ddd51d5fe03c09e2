"""Evaluating a Graph with the catalogue's NumPy references."""

import numpy as np

from neuri.abstract.binding import bind
from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.intervals import Value
from neuri.ops import record


def evaluate(case: Case) -> dict[str, Value]:
    """Return every tensor's value and interval.

    Raises InvalidGraph if the graph breaks a rule, and Undefined if these inputs may trap.
    """
    graph = case.graph
    known = graph.constants | case.inputs
    values = {name: Value.given(graph.types[name].dtype, data) for name, data in known.items()}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            call, names = bind(record(node.op), node, graph, known)
            call.validate()
            stated = [graph.types[name] for name in node.outputs]
            if stated != call.outputs:
                raise InvalidGraph(
                    f"{node.op} gives {', '.join(map(str, call.outputs))}, "
                    f"but the graph states {', '.join(map(str, stated))}"
                )
            results = call.evaluate([None if name is None else values[name] for name in names])
            values.update(zip(node.outputs, results, strict=True))
    return values
