"""Learning, from a model that a back end refused, which uses of an operator it lacks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice

from neuri.abstract.binding import usage_of
from neuri.abstract.graph import Case
from neuri.abstract.intervals import Value
from neuri.abstract.usage import Usage
from neuri.analysis.locate import isolate
from neuri.backends.support import Gap
from neuri.generators.probes import probes
from neuri.ops import record
from neuri.oracles.verdict import Outcome, Verdict

# So many probes must be refused before a gap is said to hold at all, without one of its traits,
# and at another rank or dtype.
_TO_CONFIRM, _PER_TRAIT, _PER_VARIANT = 6, 8, 2
# A limit is rarely about more than this many traits together.
_MOST_TRAITS = 2


class GapFinder:
    """`attempt` runs a case, and returns how it failed, with the gist as the message."""

    def __init__(
        self,
        attempt: Callable[[Case], Outcome | None],
        known: Callable[[Usage], bool],
        format_name: str,
    ) -> None:
        self._attempt = attempt
        self._known = known
        self._format = format_name

    def find(self, case: Case, values: Mapping[str, Value], message: str) -> Gap | None:
        graph, words = case.graph, message.lower()
        for node in sorted(graph.nodes, key=lambda n: record(n.op).kind.lower() not in words):
            outcome = self._attempt(isolate(case, node, values))
            if outcome and outcome.verdict is Verdict.UNSUPPORTED:
                usage = usage_of(record(node.op), node, graph)
                widest = None if self._known(usage) else self._widest(usage)
                return widest and Gap(widest, outcome.message)
        return None

    def _probes(self, pattern: Usage) -> Iterator[tuple[Usage, Case]]:
        """Cases that the pattern covers and no known gap explains."""
        for generated in probes(
            pattern, wanted=lambda usage: not self._known(usage), format_name=self._format
        ):
            graph = generated.case.graph
            yield usage_of(record(pattern.op), graph.nodes[0], graph), generated.case

    def _accepted(self, case: Case) -> bool:
        """A probe that meets a bug says nothing either way."""
        return self._attempt(case) is None

    def _holds(self, pattern: Usage, without: Sequence[str]) -> bool:
        """Whether the pattern's probes are refused, also those that lack each of these traits."""
        owed = {"": _TO_CONFIRM} | dict.fromkeys(without, _PER_TRAIT)
        for usage, case in self._probes(pattern):
            if tells := [trait for trait in owed if owed[trait] and trait not in usage.traits]:
                if self._accepted(case):
                    return False
                owed.update({trait: owed[trait] - 1 for trait in tells})
            if not any(owed.values()):
                break
        # Too few probes prove nothing about the traits that were left out.
        return not without or not owed[""]

    def _widest(self, usage: Usage) -> Usage | None:
        """The fewest features that are enough to be refused.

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
            cases = (c for each in variants for _, c in islice(self._probes(each), _PER_VARIANT))
            return not any(map(self._accepted, cases))

        op = record(usage.op)
        any_rank = holds_for(usage._replace(rank=rank) for rank in op.ranks if rank != usage.rank)
        any_dtype = holds_for(usage._replace(dtype=d) for d in op.dtypes if d is not usage.dtype)
        return usage._replace(
            rank=None if any_rank else usage.rank, dtype=None if any_dtype else usage.dtype
        )
