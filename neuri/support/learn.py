"""Learning, from a model that a back end refused, which uses of an operator it lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, combinations, islice
from typing import NamedTuple

from neuri.abstract.binding import usage_of
from neuri.abstract.dtypes import F32
from neuri.abstract.graph import Case, Node
from neuri.abstract.subgraph import part
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.formats.registry import get_format
from neuri.generators.single_op import probes
from neuri.ops import get_op
from neuri.oracles.base import Values
from neuri.oracles.verdict import Outcome, Verdict
from neuri.support.cache import UnsupportedUsage

# A limit is rarely about more than this many traits together.
_MOST_TRAITS = 2
# Of the nodes whose operator the refusal names, so many are tried before the graph is halved.
_NAMED_TRIED = 2


class _Effort(NamedTuple):
    """How many probes must be refused before a gap is said to hold."""

    at_all: int
    without_a_trait: int
    at_another_type: int


_THOROUGH, _THRIFTY = _Effort(6, 8, 2), _Effort(2, 4, 1)


def _bisected(nodes: Sequence[Node], refused: Callable[[Sequence[Node]], object]) -> Iterator[Node]:
    while len(nodes) > 1:
        first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        nodes = first if refused(first) else second
    yield nodes[0]


class GapFinder:
    """Finds a gap by probes. `attempt` runs one, and returns any failure with its gist."""

    def __init__(
        self,
        attempt: Callable[[Case], Outcome | None],
        known: Callable[[Usage], bool],
        backend: Backend,
        opsets: Sequence[int],
    ) -> None:
        self._opsets = opsets
        self._attempt = attempt
        self._known = known
        self._format = backend.spec.format
        self._effort = _THRIFTY if backend.is_slow else _THOROUGH

    def find(self, case: Case, values: Values, message: str) -> UnsupportedUsage | None:
        def refusal(nodes: Sequence[Node]) -> str | None:
            outcome = self._attempt(part(case, nodes, values))
            return outcome.message if outcome and outcome.verdict is Verdict.UNSUPPORTED else None

        nodes, words = case.graph.nodes, message.lower()
        named = [node for node in nodes if get_op(node.op).kind.lower() in words][:_NAMED_TRIED]
        for node in chain(named, _bisected(nodes, refusal)):
            if reason := refusal([node]):
                usage = usage_of(get_op(node.op), node, case.graph)
                widest = None if self._known(usage) else self._widest(usage)
                return widest and UnsupportedUsage.of(widest, reason)
        return None

    def _probes(self, pattern: Usage) -> Iterator[tuple[Usage, Case]]:
        """Yield the cases that the pattern covers and no known gap explains."""
        for generated in probes(
            pattern, wanted=lambda usage: not self._known(usage), format_name=self._format
        ):
            graph = generated.case.graph
            yield usage_of(get_op(pattern.op), graph.nodes[0], graph), generated.case

    def _is_refused(self, case: Case) -> bool | None:
        """Whether the probe is refused. One that meets a bug proves nothing, and gives None."""
        outcome = self._attempt(case)
        return outcome is not None and (outcome.verdict is Verdict.UNSUPPORTED or None)

    def _holds(self, pattern: Usage, without: Sequence[str]) -> bool:
        """Whether the pattern's probes are refused, also those that lack each of these traits."""
        owed = {"": self._effort.at_all} | dict.fromkeys(without, self._effort.without_a_trait)
        bugs = 0
        for usage, case in self._probes(pattern):
            if tells := [trait for trait in owed if owed[trait] and trait not in usage.traits]:
                is_refused = self._is_refused(case)
                bugs += is_refused is None
                if is_refused is False or bugs > self._effort.at_all:
                    return False
                owed.update({trait: owed[trait] - bool(is_refused) for trait in tells})
            if not any(owed.values()):
                break
        # Too few probes prove nothing about the traits that were left out.
        return not without or not owed[""]

    def _widest(self, usage: Usage) -> Usage | None:
        """Return the usage with the fewest features that are enough to be refused.

        None if the cause is something that a Usage does not tell apart, such as a size.
        """
        traits = sorted(usage.traits)
        counts = range(min(len(traits), _MOST_TRAITS + 1))
        subsets = [*[kept for count in counts for kept in combinations(traits, count)], traits]
        for kept in map(frozenset, subsets):
            if self._holds(usage._replace(traits=kept), sorted(usage.traits - kept)):
                return self._across_types(usage._replace(traits=kept))
        return None

    def _across_types(self, usage: Usage) -> Usage:
        def holds_for(variants: Iterable[Usage]) -> bool:
            count = self._effort.at_another_type
            cases = (case for each in variants for _, case in islice(self._probes(each), count))
            return all(map(self._is_refused, cases))

        op = get_op(usage.op)
        any_rank = holds_for(usage._replace(rank=rank) for rank in op.ranks if rank != usage.rank)
        # One probe that is accepted settles it, and float32 is the likeliest.
        dtypes = sorted(op.dtypes, key=lambda dtype: dtype is not F32)
        any_dtype = holds_for(usage._replace(dtype=d) for d in dtypes if d is not usage.dtype)
        opsets = self._opsets if get_format(self._format).has_opsets else ()
        versions = sorted({found.version for found in map(op.schema, opsets) if found})
        any_version = holds_for(usage._replace(version=v) for v in versions if v != usage.version)
        return usage._replace(
            rank=None if any_rank else usage.rank,
            dtype=None if any_dtype else usage.dtype,
            version=None if any_version else usage.version,
        )
