"""The search for a small case that fails in the same way."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import TypeVar

import numpy as np

from neuri.abstract.graph import Case, Graph, Idiom
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.subgraph import part
from neuri.ops import get_op
from neuri.oracles.base import Values
from neuri.oracles.verdict import Aspect
from neuri.reduction import needs, passes
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.imitations import imitations
from neuri.reduction.needs import Need
from neuri.reduction.rank_passes import lower_ranks
from neuri.reduction.search import INVALID, Search, Test
from neuri.reduction.size_passes import Sizes

T = TypeVar("T")
Proposals = Callable[[EditableGraph], Iterable[EditableGraph]]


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


def _well_formed(proposals: Callable[[EditableGraph], Iterable[T]], case: Case) -> Iterator[T]:
    """Yield a pass's proposals, up to the first that it cannot make, as on an empty tensor."""
    with contextlib.suppress(*INVALID):
        yield from proposals(EditableGraph.of(case))


def arguments(case: Case) -> set[Need]:
    """Find the attributes and optional operands that a failure of the case may need."""
    proposals = _well_formed(partial(needs.proposals, by_value=False), case)
    return {need for need, _ in proposals if need.kind is needs.NeedKind.ARGUMENT}


def early_views(graph: Graph) -> set[int]:
    """Find the nodes that are there to see a later write. Any view would do for that."""
    idioms = [graph.idioms.get(node.outputs[0]) for node in graph.nodes]
    return {index for index, idiom in enumerate(idioms) if idiom is Idiom.EARLY}


class Reducer(Search):
    """Reduces a graph of catalogue operators, whose records keep each candidate consistent."""

    @cached_property
    def _sizes(self) -> Sizes:
        return Sizes(self._format.name)

    def _is_as_defined(self, case: Case, values: Values) -> bool:
        # An opaque node's results hold only for the operands that they were observed on.
        before = _observed(self.case, self.values)
        for key, operands in _observed(case, values).items():
            if not all(map(_only_rounded, operands, before[key])):
                return False
        return _all_judged(values) or not _all_judged(self.values)

    def _built(self, editable: EditableGraph) -> Case | None:
        with np.errstate(all="ignore"):
            for attempt in (lambda: editable, lambda: self._sizes.refitted(editable)):
                try:
                    if fitting := attempt():
                        return fitting.built()
                except INVALID:
                    continue
        return None

    def _exhaust(self, proposals: Proposals) -> bool:
        """Take each proposal that keeps the failure, and go on from its place in the new list."""
        start, changed = 0, False
        while True:
            for position, editable in enumerate(_well_formed(proposals, self.case)):
                if position >= start and self._adopt(self._built(editable)):
                    start, changed = position, True
                    break
            else:
                return changed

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
        if self._exhaust(lambda editable: passes.lone_readers(editable, self.values)):
            self._remove_nodes()

    def _edited(self, proposals: Proposals) -> Iterator[Case]:
        built = map(self._built, _well_formed(proposals, self.case))
        return filter(None, map(self._valid, built))

    def at_lower_rank(self) -> Iterator[Case]:
        return self._edited(lower_ranks)

    def as_optimised(self) -> Iterator[Case]:
        """Yield the case as common passes would rewrite it."""
        return self._edited(lambda editable: imitations(editable, self.values))

    def without_needs(
        self, is_wanted: Callable[[Need], bool]
    ) -> Iterator[tuple[Need, Case | None]]:
        """Yield each wanted need with the valid case that lacks it, or None if it has no edit."""
        proposals = partial(needs.proposals, by_value=self.outcome.aspect is Aspect.VALUES)
        for need, editable in _well_formed(proposals, self.case):
            if is_wanted(need) and editable is None:
                yield need, None
            elif is_wanted(need) and editable and (case := self._valid(self._built(editable))):
                yield need, case

    def _replacements(self, index: int) -> Iterator[Case | None]:
        editable = EditableGraph.of(self.case)
        fits = index < len(editable.steps) > 1
        return map(
            self._built, list(passes.replacements(editable, index, self.values)) if fits else []
        )

    def trace_to(self, cause: Test) -> bool:
        """Turn to another failure, if the first nodes have it, or the case with a node replaced."""
        nodes, tried = self.case.graph.nodes, set[bytes]()
        candidates: Iterable[Case | None] = chain(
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
        self._adopt(self._built(EditableGraph.of(self.case)))
