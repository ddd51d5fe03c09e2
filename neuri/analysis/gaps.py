"""Learning, from a model that a back end refused, which uses of an operator it lacks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice

from neuri.abstract.binding import usage_of
from neuri.abstract.graph import Case, Graph, Node
from neuri.abstract.intervals import Value
from neuri.abstract.usage import Usage
from neuri.backends.support import Gap
from neuri.generators.probes import probes
from neuri.ops import record

# Each of these must be refused before a gap is said to hold without one of its traits.
_PROBES_PER_TRAIT = 10


def _alone(case: Case, node: Node, values: Mapping[str, Value]) -> Case:
    graph = case.graph
    operands = [name for name in dict.fromkeys(node.inputs) if name]
    inputs = {
        name: case.inputs[name] if name in case.inputs else values[name].stored()
        for name in operands
        if name not in graph.constants
    }
    single = Graph(
        tuple(inputs), graph.constants, (node,), (), graph.types, graph.opset, graph.pinned
    )
    return Case(single, inputs).computing(node.outputs)


class GapFinder:
    """`refusal` runs a case, and returns the back end's words if it is unsupported."""

    def __init__(
        self, refusal: Callable[[Case], str | None], known: Callable[[Usage], bool]
    ) -> None:
        self._refusal = refusal
        self._known = known

    def find(self, case: Case, values: Mapping[str, Value], message: str) -> Gap | None:
        graph = case.graph
        named_first = sorted(
            graph.nodes, key=lambda n: record(n.op).onnx.lower() not in message.lower()
        )
        for node in named_first:
            if reason := self._refusal(_alone(case, node, values)):
                usage = usage_of(record(node.op), node, graph)
                # The cause may be something that a Usage does not tell apart, such as a size.
                if self._known(usage) or not self._all_refused(islice(self._probes(usage), 3)):
                    return None
                return Gap(self._widen(usage), reason)
        return None

    def _probes(self, pattern: Usage, without: str | None = None) -> Iterator[Case]:
        """Cases that the pattern covers and no known gap explains."""

        def wanted(usage: Usage) -> bool:
            return without not in usage.traits and not self._known(usage)

        return (generated.case for generated in probes(pattern, wanted=wanted))

    def _all_refused(self, cases: Iterable[Case]) -> bool:
        return all(self._refusal(case) for case in cases)

    def _widen(self, usage: Usage) -> Usage:
        """Leave out each feature whose every alternative is refused as well."""
        op = record(usage.op)
        for trait in sorted(usage.traits):
            wider = usage._replace(traits=usage.traits - {trait})
            others = islice(self._probes(wider, without=trait), _PROBES_PER_TRAIT)
            if (first := next(others, None)) and self._all_refused(chain([first], others)):
                usage = wider

        def holds_for(variants: Iterable[Usage]) -> bool:
            return all(self._all_refused(islice(self._probes(variant), 2)) for variant in variants)

        any_rank = holds_for(usage._replace(rank=rank) for rank in op.ranks if rank != usage.rank)
        any_dtype = holds_for(usage._replace(dtype=d) for d in op.dtypes if d is not usage.dtype)
        return usage._replace(
            rank=None if any_rank else usage.rank, dtype=None if any_dtype else usage.dtype
        )
