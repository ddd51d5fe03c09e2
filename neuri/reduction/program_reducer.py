"""The search for a small program that fails in the same way."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from neuri.abstract.graph import Case
from neuri.ops.recorded import CALL, WRITES
from neuri.oracles.base import Values
from neuri.oracles.eager import with_types
from neuri.reduction import program_passes as passes
from neuri.reduction.needs import Need
from neuri.reduction.search import INVALID, Search, Test

# A call that may be any is replaced by one of these, which is computed and not only a view.
_REPLACEMENTS = ("_0 + 1", "_0 + 2")
_WRITES = ("_0.add_(1)", "_0.add_(2)")


class ProgramReducer(Search):
    """Reduces a graph of recorded calls, whose types only eager mode can tell."""

    def _typed(self, case: Case, values: Values) -> Case:
        return with_types(case, values)

    def _exhaust(self, proposals: Callable[[Case], Iterable[Case]]) -> bool:
        """Take each proposal that keeps the failure, until none does."""
        changed = False
        with contextlib.suppress(*INVALID):
            while any(map(self._adopt, proposals(self.case))):
                changed = True
        return changed

    def _remove_nodes(self) -> bool:
        return any([self._drop_nodes(), self._exhaust(passes.bypasses)])

    def cut(self) -> None:
        # The text stays the same, so nothing needs to be run.
        self.case = passes.all_recorded(self.case)
        if not (
            self.case.graph.producer(name := self.outcome.wrong_result)
            and self._adopt(self.case.computing([name]))
        ):
            self._exhaust(passes.fewer_outputs)
        self._exhaust(passes.plainer_calling)
        if len(self.case.graph.nodes) > 4:
            self._cut_tail()
            self._cut_head()
        while self._remove_nodes():
            pass
        for proposals in (passes.fewer_outputs, passes.plainer_calling, passes.ordinary_values):
            self._exhaust(proposals)

    def without_needs(
        self, is_wanted: Callable[[Need], bool]
    ) -> Iterator[tuple[Need, Case | None]]:
        """Yield each wanted need with the valid case that lacks it."""
        # Eager mode checks less on an empty tensor, so an edit may make a call invalid unnoticed.
        if all(data.size for data in self.case.inputs.values()):
            with contextlib.suppress(*INVALID):
                for need, edited in passes.without_needs(self.case):
                    if is_wanted(need) and (case := self._valid(edited)):
                        yield need, case

    def trace_to(self, cause: Test) -> bool:
        return False

    def simplify(self) -> None:
        # Eager mode checks less on an empty tensor, so an edit may make a call invalid unnoticed.
        if any(not data.size for data in self.case.inputs.values()):
            return
        if any([self._exhaust(passes.plainer_calls), self._exhaust(passes.commoner_dtypes)]):
            self._remove_nodes()

    def wildcards(self) -> set[int]:
        """Find the calls that must be there but may be of any kind, and make each a plain one."""
        found, count = set[int](), len(self.case.graph.nodes)
        # One call must keep its name, and a write says more than the result that is beside it.
        writes = [bool(node.attrs.get(WRITES)) for node in self.case.graph.nodes]
        for index in sorted(range(count), key=writes.__getitem__):
            node = self.case.graph.nodes[index]
            if len(found) == count - 1 or len(node.outputs) > 1:
                continue
            options = _WRITES if node.attrs.get(WRITES) else _REPLACEMENTS
            text = next(each for each in options if each != node.attrs[CALL])
            if node.inputs:
                candidate = passes.with_call(self.case, index, text, node.inputs)
                if len(candidate.graph.nodes) == count and self._adopt(candidate):
                    found.add(index)
        return found

    def shrink(self) -> None:
        self._exhaust(passes.smaller)
        self._exhaust(passes.plainer_values)
        graph = self.case.graph
        results = [name for node in graph.nodes for name in node.outputs]
        names = {name: f"x{at}" for at, name in enumerate(graph.inputs)}
        names |= {name: f"v{at}" for at, name in enumerate(results)}
        inputs = {names[name]: data for name, data in self.case.inputs.items()}
        self._adopt(Case(graph.renamed(names), inputs))
