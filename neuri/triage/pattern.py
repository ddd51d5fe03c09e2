"""The pattern of a known bug: a few nodes to recognise it by, and to steer away from."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from neuri.abstract.binding import bind
from neuri.abstract.graph import Case, Graph, Node
from neuri.abstract.tensor import TensorType
from neuri.generators.features import node_features
from neuri.ops import get_op


class PatternNode(Struct, frozen=True):
    # An operator's kind, or None for a wildcard, which any node matches.
    op: str | None
    # The earlier nodes whose results it reads.
    reads: tuple[int, ...]
    # What sets this use of the operator apart from a plain one, sorted.
    features: tuple[str, ...] = field(name="marks")


def has_nonfinite(case: Case) -> bool:
    arrays = (*case.inputs.values(), *case.graph.constants.values())
    return not all(np.isfinite(data).all() for data in arrays if data.dtype.kind in "fc")


@dataclass(frozen=True)
class Pattern:
    nodes: tuple[PatternNode, ...]

    def __post_init__(self) -> None:
        in_order = all(at in range(n) for n, node in enumerate(self.nodes) for at in node.reads)
        if not in_order or not self.kinds:
            raise ValueError("a pattern is not wired in order, or names no operator")

    @classmethod
    def of(cls, graph: Graph, wildcards: Collection[int] = ()) -> "Pattern":
        nodes = []
        for index, node in enumerate(graph.nodes):
            earlier = enumerate(graph.nodes[:index])
            reads = tuple(
                at for at, other in earlier if not set(other.outputs).isdisjoint(node.inputs)
            )
            if index in wildcards:
                nodes.append(PatternNode(None, reads, ()))
            else:
                features = tuple(sorted(node_features(node, graph)))
                nodes.append(PatternNode(get_op(node.op).kind, reads, features))
        return cls(tuple(nodes))

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        """The operators that matter, each once."""
        return tuple(dict.fromkeys(node.op for node in self.nodes if node.op))

    def matches(self, graph: Graph) -> Iterator[tuple[Node, ...]]:
        """Yield each choice of the graph's nodes that has the pattern's operators and wiring."""
        kinds = [get_op(node.op).kind for node in graph.nodes]

        def extended(chosen: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
            if len(chosen) == len(self.nodes):
                yield chosen
                return
            wanted = self.nodes[len(chosen)]
            for node, kind in zip(graph.nodes, kinds, strict=True):
                wired = (any(n in node.inputs for n in chosen[at].outputs) for at in wanted.reads)
                if wanted.op in (None, kind) and all(wired) and node not in chosen:
                    yield from extended((*chosen, node))

        return extended(()) if all(kind in kinds for kind in self.kinds) else iter(())

    def shared_with(self, match: Sequence[Node], graph: Graph) -> "Pattern":
        """Return the pattern with only those features that the matching nodes have too."""
        nodes = []
        for ours, node in zip(self.nodes, match, strict=True):
            theirs = node_features(node, graph) if ours.features else frozenset()
            shared = tuple(feature for feature in ours.features if feature in theirs)
            nodes.append(PatternNode(ours.op, ours.reads, shared))
        return Pattern(tuple(nodes))

    def failing_type(self, match: Sequence[Node], graph: Graph) -> TensorType:
        """Return the primary input's type for the first matching node that is no wildcard."""
        node = next(node for ours, node in zip(self.nodes, match, strict=True) if ours.op)
        if get_op(node.op).is_recorded:
            return graph.types[str((*node.inputs, *node.outputs)[0])]
        call, _ = bind(get_op(node.op), node, graph, graph.constants | graph.pinned)
        return call.x


class AvoidedPattern(NamedTuple):
    """A pattern in some dtypes. Only a `share` of the graphs that have it are to be run."""

    pattern: Pattern
    dtypes: frozenset[str]
    share: float
    needs_nonfinite: bool = False

    def is_in(self, case: Case) -> bool:
        pattern, graph = self.pattern, case.graph
        is_there = any(
            pattern.failing_type(nodes, graph).dtype in self.dtypes
            and pattern.shared_with(nodes, graph) == pattern
            for nodes in pattern.matches(graph)
        )
        return is_there and (not self.needs_nonfinite or has_nonfinite(case))
