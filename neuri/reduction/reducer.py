"""The search for a small case that fails in the same way."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx

from neuri.abstract.graph import Case, Graph, Idiom, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.subgraph import part, surroundings
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.python.codegen import as_variables, steps
from neuri.formats.storage.graph_json import to_json
from neuri.ops.opaque import PREFIX
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome
from neuri.reduction import passes
from neuri.reduction.editable_graph import EditableGraph
from neuri.reduction.rank_passes import lower_ranks
from neuri.reduction.size_passes import Sizes
from neuri.util.limits import TooLarge

# How a case fails, if that is the failure being kept. An exception from it ends the search.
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
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


def _digest(case: Case) -> bytes:
    data = [repr(to_json(case.graph)).encode(), *[x.tobytes() for x in case.inputs.values()]]
    return hashlib.blake2b(b"".join(data), digest_size=16).digest()


def _all_judged(values: dict[str, BoundedValue]) -> bool:
    numbers = [value for value in values.values() if value.dtype.is_float or value.dtype.is_integer]
    return all(value.judged().all() for value in numbers)


def _observed(case: Case, values: dict[str, BoundedValue]) -> dict[int, list[BoundedValue]]:
    """The operands of each opaque node, by the identity of what was observed."""
    return {
        id(node.attrs["observed"]): [values[name] for name in node.inputs if name]
        for node in case.graph.nodes
        if node.op.startswith(PREFIX)
    }


def _only_rounded(now: BoundedValue, before: BoundedValue) -> bool:
    is_alike = (now.dtype, now.ref.shape) == (before.dtype, before.ref.shape)
    return is_alike and not ((now.ref < before.lo) | (now.ref > before.hi)).any()


def _well_formed(proposals: Proposals, case: Case) -> Iterator[EditableGraph]:
    """An edit may not fit a tensor, such as an empty one, and then proposes no more."""
    with contextlib.suppress(*_INVALID):
        yield from proposals(EditableGraph.of(case))


def early_views(graph: Graph) -> set[int]:
    """The nodes that are there to see a later write. Any view would do for that."""
    idioms = [graph.idioms.get(node.outputs[0]) for node in graph.nodes]
    return {index for index, idiom in enumerate(idioms) if idiom is Idiom.EARLY}


class Reducer:
    """`case` and `outcome` are always the smallest failure so far."""

    def __init__(self, case: Case, outcome: Outcome, test: Test, format_name: str) -> None:
        self.case, self.outcome, self.values = case, outcome, evaluate(case)
        self._test = test
        self._format = format_name
        self._sizes = Sizes(format_name)
        self._tried = {_digest(case)}

    def _evaluated(self, case: Case) -> dict[str, BoundedValue] | None:
        """None unless the case is valid, and as well defined as the one that it would replace."""
        try:
            values = evaluate(case)
            if self._format == "onnx":
                onnx.checker.check_model(to_onnx(case.graph), full_check=True)
            else:
                steps(as_variables(case)[0].graph, self._format)
        except _INVALID:
            return None
        # An opaque node's results hold only for the operands that they were observed on.
        before = _observed(self.case, self.values)
        for key, operands in _observed(case, values).items():
            if not all(map(_only_rounded, operands, before[key])):
                return None
        return values if _all_judged(values) or not _all_judged(self.values) else None

    def _built(self, draft: EditableGraph) -> Case | None:
        with np.errstate(all="ignore"):
            for attempt in (lambda: draft, lambda: self._sizes.refitted(draft)):
                try:
                    if fitting := attempt():
                        return fitting.built()
                except _INVALID:
                    continue
        return None

    def _failure(
        self, candidate: Case | EditableGraph | None, test: Test
    ) -> tuple[Case, Outcome] | None:
        case = self._built(candidate) if isinstance(candidate, EditableGraph) else candidate
        outcome = test(case) if case and self._evaluated(case) else None
        return (case, outcome) if case and outcome else None

    def _untried(self, case: Case) -> Outcome | None:
        if (digest := _digest(case)) in self._tried:
            return None
        self._tried.add(digest)
        return self._test(case)

    def _adopt(self, candidate: Case | EditableGraph | None, test: Test | None = None) -> bool:
        if failure := self._failure(candidate, test or self._untried):
            self._take(*failure)
        return failure is not None

    def _take(self, case: Case, outcome: Outcome) -> None:
        self.case, self.outcome, self.values = case, outcome, evaluate(case)

    def _keep(self, nodes: Sequence[Node]) -> bool:
        return self._adopt(part(self.case, nodes, self.values))

    def _exhaust(self, proposals: Proposals) -> bool:
        """Take each proposal that keeps the failure, and go on from its place in the new list."""
        start, changed = 0, False
        while True:
            for position, draft in enumerate(_well_formed(proposals, self.case)):
                if position >= start and self._adopt(draft):
                    start, changed = position, True
                    break
            else:
                return changed

    def _cut_tail(self) -> None:
        """Bisect for the fewest leading nodes that fail, then keep what the last of them needs."""
        if self.case.graph.producer(self.outcome.output):
            self._adopt(self.case.computing([self.outcome.output]))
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
        """In ever smaller runs. A node that others read becomes an input with its real value."""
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
        dropped = [self._drop_nodes(), self._exhaust(passes.fewer_outputs)]
        if self._format == "tensorflow":
            dropped.append(self._exhaust(lambda draft: passes.to_transposes(draft, self.values)))
        dropped.append(self._exhaust(passes.fewer_conditions))
        folded = self._exhaust(lambda draft: passes.folds(draft, self.values))
        return self._exhaust(passes.bypasses) or folded or any(dropped)

    def cut(self) -> None:
        """Keep only the nodes that the failure needs."""
        self._cut_tail()
        self._cut_head()
        while self._remove_nodes():
            pass

    def _replacements(self, index: int) -> list[EditableGraph]:
        draft = EditableGraph.of(self.case)
        fits = index < len(draft.steps) > 1
        return list(passes.replacements(draft, index, self.values)) if fits else []

    def trace_to(self, cause: Test) -> bool:
        """Turn to another failure, if a start of the case has it, or it has with a stand-in."""
        nodes = self.case.graph.nodes
        starts = (part(self.case, nodes[:count], self.values) for count in range(1, len(nodes)))
        if any(self._adopt(start, cause) for start in starts):
            return True
        return any(
            self._adopt(draft, cause)
            for at in reversed(range(len(nodes)))
            for draft in self._replacements(at)
        )

    def wildcards(self) -> set[int]:
        """The nodes that must be there, but may be of any kind. Each is made a plain one."""
        if self.case.graph.idioms:
            self._exhaust(passes.fewer_idioms)
        found = early_views(self.case.graph)
        count = len(self.case.graph.nodes)
        for index in range(count):
            failures = (self._failure(draft, self._test) for draft in self._replacements(index))
            if failure := next((f for f in failures if f and len(f[0].graph.nodes) == count), None):
                found.add(index)
                if len(failure[0].graph.nodes[index].inputs) == 1:
                    self._take(*failure)
        return found if len(found) < len(self.case.graph.nodes) else set()

    def simplify(self) -> None:
        """Plainer attributes, operands and dtypes, and lower ranks, which may free more nodes."""
        stages = (passes.usual_opset, passes.plainer_nodes, passes.commoner_dtypes, lower_ranks)
        while any([*map(self._exhaust, stages)]):
            while self._remove_nodes():
                pass

    def shrink(self) -> None:
        """Smaller dimensions and plainer values. The nodes stay as they are."""
        for proposals in (self._sizes.smaller, lower_ranks, passes.plainer_nodes):
            while self._exhaust(proposals):
                pass
        self._exhaust(passes.plainer_values)
        self._adopt(EditableGraph.of(self.case))
