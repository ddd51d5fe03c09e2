"""The search for a small case that fails in the same way."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from neuri.abstract.graph import Case, Graph, Idiom, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.subgraph import part, surroundings
from neuri.formats.base import WriteOptions
from neuri.formats.registry import get_format
from neuri.formats.storage.graph_json import to_json
from neuri.ops import get_op
from neuri.oracles.base import Values
from neuri.oracles.verdict import Outcome
from neuri.reduction import passes
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.rank_passes import lower_ranks
from neuri.reduction.size_passes import Sizes
from neuri.util.limits import TooLarge

# Returns how a case fails, if that is the failure being kept. An exception ends the search.
Test = Callable[[Case], Outcome | None]
Proposals = Callable[[EditableGraph], Iterable[EditableGraph]]

# A record may raise any of these on operands that no generator would give it.
_INVALID = (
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


def _all_judged(values: Values) -> bool:
    numbers = [value for value in values.values() if value.dtype.is_float or value.dtype.is_integer]
    return all(value.judged().all() for value in numbers)


def _observed(case: Case, values: Values) -> dict[int, list[BoundedValue]]:
    """Return the operands of each opaque node, by the identity of what was observed."""
    return {
        id(node.attrs["observed"]): [values[name] for name in node.inputs if name]
        for node in case.graph.nodes
        if get_op(node.op).is_opaque
    }


def _only_rounded(now: BoundedValue, before: BoundedValue) -> bool:
    is_alike = (now.dtype, now.ref.shape) == (before.dtype, before.ref.shape)
    return is_alike and not ((now.ref < before.lo) | (now.ref > before.hi)).any()


def _well_formed(proposals: Proposals, case: Case) -> Iterator[EditableGraph]:
    """Yield a pass's proposals, up to the first that it cannot make, as on an empty tensor."""
    with contextlib.suppress(*_INVALID):
        yield from proposals(EditableGraph.of(case))


def early_views(graph: Graph) -> set[int]:
    """Find the nodes that are there to see a later write. Any view would do for that."""
    idioms = [graph.idioms.get(node.outputs[0]) for node in graph.nodes]
    return {index for index, idiom in enumerate(idioms) if idiom is Idiom.EARLY}


class _Failing(NamedTuple):
    case: Case
    outcome: Outcome
    values: Values


class Reducer:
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
        self._sizes = Sizes(format_name)
        self._tried = {_digest(case)}

    def _evaluated(self, case: Case) -> Values | None:
        """Return the case's values, if it is valid and as well defined as the current one."""
        form = self._format
        try:
            form.check(form.write(form.rename(case)[0], WriteOptions()).model)
            values = self._evaluate(case)
        except _INVALID:
            return None
        # An opaque node's results hold only for the operands that they were observed on.
        before = _observed(self.case, self.values)
        for key, operands in _observed(case, values).items():
            if not all(map(_only_rounded, operands, before[key])):
                return None
        return values if _all_judged(values) or not _all_judged(self.values) else None

    def _built(self, editable: EditableGraph) -> Case | None:
        with np.errstate(all="ignore"):
            for attempt in (lambda: editable, lambda: self._sizes.refitted(editable)):
                try:
                    if fitting := attempt():
                        return fitting.built()
                except _INVALID:
                    continue
        return None

    def _failing(
        self, candidate: Case | EditableGraph, test: Test, tried: set[bytes]
    ) -> _Failing | None:
        """Test a candidate, unless it is among those that this test has `tried`."""
        case = self._built(candidate) if isinstance(candidate, EditableGraph) else candidate
        if case is None or (digest := _digest(case)) in tried:
            return None
        tried.add(digest)
        if (values := self._evaluated(case)) and (outcome := test(case)):
            return _Failing(case, outcome, values)
        return None

    def _take(self, failing: _Failing | None) -> bool:
        if failing:
            self.case, self.outcome, self.values = failing
        return failing is not None

    def _adopt(self, candidate: Case | EditableGraph) -> bool:
        return self._take(self._failing(candidate, self._test, self._tried))

    def _keep(self, nodes: Sequence[Node]) -> bool:
        return self._adopt(part(self.case, nodes, self.values))

    def _exhaust(self, proposals: Proposals) -> bool:
        """Take each proposal that keeps the failure, and go on from its place in the new list."""
        start, changed = 0, False
        while True:
            for position, editable in enumerate(_well_formed(proposals, self.case)):
                if position >= start and self._adopt(editable):
                    start, changed = position, True
                    break
            else:
                return changed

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

    def _remove_nodes(self) -> bool:
        dropped = [
            self._drop_nodes(),
            self._exhaust(passes.fewer_outputs),
            self._exhaust(
                lambda editable: passes.to_transposes(editable, self.values, self._format)
            ),
            self._exhaust(passes.fewer_conditions),
        ]
        folded = self._exhaust(lambda editable: passes.folds(editable, self.values))
        return self._exhaust(passes.bypasses) or folded or any(dropped)

    def cut(self) -> None:
        """Keep only the nodes that the failure needs."""
        self._cut_tail()
        self._cut_head()
        while self._remove_nodes():
            pass

    def _replacements(self, index: int) -> list[EditableGraph]:
        editable = EditableGraph.of(self.case)
        fits = index < len(editable.steps) > 1
        return list(passes.replacements(editable, index, self.values)) if fits else []

    def trace_to(self, cause: Test) -> bool:
        """Turn to another failure, if the first nodes have it, or the case with a node replaced."""
        nodes, tried = self.case.graph.nodes, set[bytes]()
        candidates: Iterable[Case | EditableGraph] = chain(
            (part(self.case, nodes[:count], self.values) for count in range(1, len(nodes))),
            (each for at in reversed(range(len(nodes))) for each in self._replacements(at)),
        )
        return any(self._take(self._failing(each, cause, tried)) for each in candidates)

    def wildcards(self) -> set[int]:
        """Find the nodes that must be there but may be of any kind, and make each a plain one."""
        if self.case.graph.idioms:
            self._exhaust(passes.fewer_idioms)
        found = early_views(self.case.graph)
        count, tried = len(self.case.graph.nodes), set[bytes]()
        for index in range(count):
            failures = (self._failing(c, self._test, tried) for c in self._replacements(index))
            if kept := next((f for f in failures if f and len(f.case.graph.nodes) == count), None):
                found.add(index)
                if len(kept.case.graph.nodes[index].inputs) == 1:
                    self._take(kept)
        return found if len(found) < len(self.case.graph.nodes) else set()

    def simplify(self) -> None:
        """Make attributes, operands and dtypes plainer and ranks lower, and cut again."""
        stages = (passes.usual_opset, passes.plainer_nodes, passes.commoner_dtypes, lower_ranks)
        while any([*map(self._exhaust, stages)]):
            while self._remove_nodes():
                pass

    def shrink(self) -> None:
        """Make dimensions smaller and values plainer. The nodes stay as they are."""
        for proposals in (self._sizes.smaller, lower_ranks, passes.plainer_nodes):
            while self._exhaust(proposals):
                pass
        self._exhaust(passes.plainer_values)
        self._adopt(EditableGraph.of(self.case))
