"""What the reducers share: trying each candidate once, and cutting nodes away."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from neuri.abstract.graph import Case, InvalidGraph, Node
from neuri.abstract.intervals import Undefined
from neuri.abstract.program_result import Variant
from neuri.abstract.subgraph import part, surroundings
from neuri.formats.base import WriteOptions
from neuri.formats.registry import get_format
from neuri.formats.storage.graph_json import to_json
from neuri.oracles.base import Values
from neuri.oracles.verdict import Outcome
from neuri.util.limits import TooLarge

# Returns how a case fails, if that is the failure being kept. An exception ends the search.
Test = Callable[[Case], Outcome | None]

# A record may raise any of these on operands that no generator would give it.
INVALID = (
    InvalidGraph,
    TooLarge,
    Undefined,
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)


def _digest(case: Case) -> bytes:
    data = [repr(to_json(case.graph)).encode(), *[x.tobytes() for x in case.inputs.values()]]
    return hashlib.blake2b(b"".join(data), digest_size=16).digest()


class _Failing(NamedTuple):
    case: Case
    outcome: Outcome
    values: Values


class Search:
    """Shrinks a failing case. `case`, `outcome` and `values` are the smallest failure so far.

    `evaluate` asks the case's oracle. Each candidate is evaluated and tested at most once.
    """

    def __init__(
        self,
        case: Case,
        outcome: Outcome,
        test: Test,
        format_name: str,
        evaluate: Callable[[Case], Values],
    ) -> None:
        self.case, self.outcome, self.values = case, outcome, evaluate(case)
        self._test, self._evaluate = test, evaluate
        self._format = get_format(format_name)
        self._tried = {_digest(case)}

    def _is_as_defined(self, case: Case, values: Values) -> bool:
        """Whether a valid candidate can be judged as well as the current case."""
        return True

    def _typed(self, case: Case, values: Values) -> Case:
        """Return a candidate with the types that its values have."""
        return case

    def _values_if_valid(self, case: Case) -> Values | None:
        try:
            form = self._format
            form.check(form.write(form.rename(case)[0], WriteOptions(variant=Variant())).model)
            values = self._evaluate(case)
        except INVALID:
            return None
        return values if self._is_as_defined(case, values) else None

    def _valid(self, case: Case | None) -> Case | None:
        """Return a candidate if it is valid, and another than the current case."""
        if case is None or _digest(case) == _digest(self.case):
            return None
        values = self._values_if_valid(case)
        return None if values is None else self._typed(case, values)

    def without_an_end(self) -> Iterator[tuple[str, Case]]:
        """Yield the case without its first node and without its last, each with those words."""
        nodes = self.case.graph.nodes
        for end, rest in (("first", nodes[1:]), ("last", nodes[:-1])):
            if rest and (case := self._valid(part(self.case, rest, self.values))):
                yield f"without its {end} node", case

    def _failing(self, case: Case | None, test: Test, tried: set[bytes]) -> _Failing | None:
        """Test a candidate, unless it is among those that this test has `tried`."""
        if case is None or (digest := _digest(case)) in tried:
            return None
        tried.add(digest)
        if (values := self._values_if_valid(case)) is not None and (outcome := test(case)):
            tried.add(_digest(case := self._typed(case, values)))
            return _Failing(case, outcome, values)
        return None

    def _take(self, failing: _Failing | None) -> bool:
        if failing:
            self.case, self.outcome, self.values = failing
        return failing is not None

    def _adopt(self, candidate: Case | None) -> bool:
        return self._take(self._failing(candidate, self._test, self._tried))

    def _keep(self, nodes: Sequence[Node]) -> bool:
        return self._adopt(part(self.case, nodes, self.values))

    def _cut_tail(self) -> None:
        """Bisect for the fewest leading nodes that fail, then keep what the last of them needs."""
        if self.case.graph.producer(self.outcome.wrong_result):
            self._adopt(self.case.computing([self.outcome.wrong_result]))
        passing = 0
        while (count := len(self.case.graph.nodes)) - passing > 1:
            middle = (passing + count) // 2
            if not self._keep(self.case.graph.nodes[:middle]):
                passing = middle
        self._adopt(self.case.computing(self.case.graph.nodes[-1].outputs))

    def _cut_head(self) -> None:
        graph = self.case.graph
        any(map(self._keep, surroundings(graph, graph.nodes[-1])))

    def _drop_nodes(self) -> bool:
        """Drop ever smaller runs of nodes. A result that others read becomes an input."""
        before = len(self.case.graph.nodes)
        size = before // 2
        while size:
            start = 0
            while start < len(nodes := self.case.graph.nodes) and size < len(nodes):
                if not self._keep([*nodes[:start], *nodes[start + size :]]):
                    start += size
            size //= 2
        return len(self.case.graph.nodes) < before
