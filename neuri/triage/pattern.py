"""The shape of a known bug: a few nodes to recognise it by, and to steer away from."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.binding import bind
from neuri.abstract.graph import Case, Graph, Node
from neuri.generators.features import node_features
from neuri.ops import get_op


class PatternNode(NamedTuple):
    # An operator's kind, or empty for any node.
    kind: str
    # The earlier pieces whose results it reads.
    reads: tuple[int, ...]
    # What sets this use of the operator apart from a plain one.
    marks: frozenset[str]


def has_nonfinite(case: Case) -> bool:
    arrays = (*case.inputs.values(), *case.graph.constants.values())
    return not all(np.isfinite(data).all() for data in arrays if data.dtype.kind == "f")


@dataclass(frozen=True)
class Pattern:
    pieces: tuple[PatternNode, ...]

    @classmethod
    def of(cls, graph: Graph, wildcards: Collection[int] = ()) -> "Pattern":
        pieces = []
        for index, node in enumerate(graph.nodes):
            earlier = enumerate(graph.nodes[:index])
            reads = tuple(
                at for at, other in earlier if not set(other.outputs).isdisjoint(node.inputs)
            )
            if index in wildcards:
                pieces.append(PatternNode("", reads, frozenset()))
            else:
                pieces.append(PatternNode(get_op(node.op).kind, reads, node_features(node, graph)))
        return cls(tuple(pieces))

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        """The operators that matter, each once."""
        return tuple(dict.fromkeys(piece.kind for piece in self.pieces if piece.kind))

    def matches(self, graph: Graph) -> Iterator[tuple[Node, ...]]:
        """Each choice of a node for every piece, by kinds and wiring alone."""
        kinds = [get_op(node.op).kind for node in graph.nodes]

        def extended(chosen: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
            if len(chosen) == len(self.pieces):
                yield chosen
                return
            kind, reads, _ = self.pieces[len(chosen)]
            for node, its_kind in zip(graph.nodes, kinds, strict=True):
                wired = (any(name in node.inputs for name in chosen[at].outputs) for at in reads)
                if kind in ("", its_kind) and all(wired) and node not in chosen:
                    yield from extended((*chosen, node))

        return extended(()) if all(kind in kinds for kind in self.kinds) else iter(())

    def shared_with(self, nodes: Sequence[Node], graph: Graph) -> "Pattern":
        """With only those marks that the matching nodes have too."""
        pairs = zip(self.pieces, nodes, strict=True)
        return Pattern(
            tuple(p._replace(marks=p.marks and p.marks & node_features(n, graph)) for p, n in pairs)
        )

    def subject(self, nodes: Sequence[Node], graph: Graph) -> tuple[str, list[int]]:
        """The dtype and shape that the first of the matching nodes that matters works on."""
        node = next(node for piece, node in zip(self.pieces, nodes, strict=True) if piece.kind)
        dtype, shape = bind(get_op(node.op), node, graph, graph.constants | graph.pinned)[0].x
        return dtype.value, list(shape)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"op": kind or None, "reads": list(reads), "marks": sorted(marks)}
            for kind, reads, marks in self.pieces
        ]

    @classmethod
    def from_json(cls, entries: list[dict[str, Any]]) -> "Pattern":
        pieces = tuple(
            PatternNode(str(entry["op"] or ""), tuple(entry["reads"]), frozenset(entry["marks"]))
            for entry in entries
        )
        in_order = all(at in range(index) for index, p in enumerate(pieces) for at in p.reads)
        if not in_order or not any(piece.kind for piece in pieces):
            raise ValueError("a pattern is not wired in order, or names no operator")
        return cls(pieces)


class AvoidedPattern(NamedTuple):
    """Of the graphs that have the pattern in one of the dtypes, only a share is to be run."""

    pattern: Pattern
    dtypes: frozenset[str]
    share: float
    needs_nonfinite: bool = False

    def is_in(self, case: Case) -> bool:
        pattern, graph = self.pattern, case.graph
        is_there = any(
            pattern.subject(nodes, graph)[0] in self.dtypes
            and pattern.shared_with(nodes, graph) == pattern
            for nodes in pattern.matches(graph)
        )
        return is_there and (not self.needs_nonfinite or has_nonfinite(case))
