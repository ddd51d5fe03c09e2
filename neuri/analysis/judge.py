"""Judging a generated case on a back end, and finding the operator at which it goes wrong."""

from collections.abc import Callable, Mapping

from neuri.abstract.graph import Case, Graph
from neuri.abstract.intervals import Value
from neuri.abstract.tensor import Arrays
from neuri.oracles.compare import within_intervals
from neuri.oracles.verdict import Outcome, Verdict


def judge(result: Arrays | Outcome, graph: Graph, values: Mapping[str, Value]) -> Outcome:
    """Turn what a Runner returned into a verdict."""
    if isinstance(result, Outcome):
        return result
    return within_intervals(result, {name: values[name] for name in graph.outputs})


def first_divergence(
    case: Case, failure: Outcome, examine: Callable[[Case], Outcome]
) -> tuple[Case, Outcome]:
    """Cut the graph back to a wrong node whose operands are right.

    Each cut ends at one node and exposes nothing before it, so that the fusions there survive.
    """
    graph, suspects = case.graph, [failure.output]
    while suspects:
        node = graph.producer(suspects.pop())
        if node is None:
            continue
        cut = case.computing(node.outputs)
        if (outcome := examine(cut)).verdict is Verdict.MISMATCH:
            case, failure = cut, outcome
            suspects = [name for name in dict.fromkeys(node.inputs) if name]
    return case, failure
