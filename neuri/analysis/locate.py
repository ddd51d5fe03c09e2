"""Finding the operator at which a generated case goes wrong."""

from collections.abc import Callable

from neuri.abstract.graph import Case
from neuri.oracles.verdict import Outcome, Verdict


def _first_divergence(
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


def _shortest_failing_start(
    case: Case, failure: Outcome, examine: Callable[[Case], Outcome]
) -> tuple[Case, Outcome]:
    """Bisect for the fewest leading nodes that fail, then keep what the last of them needs."""
    whole, nodes = case, case.graph.nodes
    passing, failing = 0, len(nodes)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        used = {name for node in nodes[:middle] for name in node.inputs}
        cut = whole.computing(n for node in nodes[:middle] for n in node.outputs if n not in used)
        if (outcome := examine(cut)).verdict.is_bug:
            case, failure, failing = cut, outcome, middle
        else:
            passing = middle
    cut = whole.computing(nodes[failing - 1].outputs)
    if len(cut.graph.nodes) < len(case.graph.nodes) and (outcome := examine(cut)).verdict.is_bug:
        return cut, outcome
    return case, failure


def locate(
    case: Case, failure: Outcome, examine: Callable[[Case], Outcome]
) -> tuple[Case, Outcome]:
    """Return the part of the case in which things first go wrong, and how they do.

    An error is often the echo of a wrong shape further up, which is then the better report.
    """
    # A wrong gradient, or a wrong input after the call, is the result of no one node.
    if failure.verdict is Verdict.ERROR or case.graph.producer(failure.output) is None:
        case, failure = _shortest_failing_start(case, failure, examine)
    if failure.verdict is Verdict.MISMATCH:
        case, failure = _first_divergence(case, failure, examine)
    # A broadcast can hide a wrong shape from the nodes after it, so look at every result too.
    if earlier := [name for node in case.graph.nodes[:-1] for name in node.outputs]:
        exposed = case.computing(earlier)
        if (outcome := examine(exposed)).verdict is Verdict.MISMATCH:
            return _first_divergence(exposed, outcome, examine)
    return case, failure
