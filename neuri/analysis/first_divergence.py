"""Finding the first node that a back end gets wrong, however deep the model is.

Intervals grow useless over many layers. So each node is judged on the operands that the back end
itself gave it, and a suspect must then fail again with only its nearest nodes.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from neuri.abstract.graph import Case, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.numerics import AS_DECLARED, Numerics
from neuri.abstract.subgraph import part, surroundings
from neuri.abstract.tensor import Arrays
from neuri.oracles.compare import plain, within_tolerance
from neuri.oracles.reference import evaluate
from neuri.oracles.relaxed import judge_relaxed
from neuri.oracles.verdict import PASSED, Outcome

# Returns the outputs by name.
Run = Callable[[Case], Arrays | Outcome]


class Divergence(NamedTuple):
    node: Node
    outcome: Outcome
    # The node and as few before it as show the failure, if the intervals confirm it so.
    small: Case | None
    # The failure goes when every result is an output, as it does if a fusion is at fault.
    is_hidden: bool = False


class Locator:
    """Finds the first wrong node. `other` is a second back end, in place of the reference."""

    def __init__(
        self,
        case: Case,
        values: Mapping[str, BoundedValue],
        run: Run,
        other: Run | None = None,
        numerics: Numerics = AS_DECLARED,
    ) -> None:
        self._case, self._values, self._run, self._other = case, values, run, other
        self._judged = partial(judge_relaxed, numerics=numerics)
        graph = case.graph
        results = tuple(name for node in graph.nodes for name in node.outputs)
        self._exposed = Case(replace(graph, outputs=results, idioms={}), case.inputs)

    @cached_property
    def tensors(self) -> Arrays | Outcome:
        """Every node's results on the back end."""
        return self._run(self._exposed)

    def _local(self, node: Node, tensors: Arrays) -> Outcome:
        graph = self._case.graph
        given = {
            name: BoundedValue.given(graph.types[name].dtype, plain(tensors[name]))
            for name in node.inputs
            if name and name in tensors
        }
        try:
            alone = part(self._case, [node], given)
            return self._judged(tensors, alone, evaluate(alone))
        except (InvalidGraph, Undefined):
            return PASSED

    def _confirmed(self, node: Node) -> tuple[Outcome, Case] | None:
        for nodes in surroundings(self._case.graph, node):
            try:
                values = evaluate(small := part(self._case, nodes, self._values))
            except (InvalidGraph, Undefined):
                continue
            if (outcome := self._judged(self._run(small), small, values)).verdict.is_bug:
                return outcome, small
        return None

    def _among_exposed(self, tensors: Arrays) -> Divergence | None:
        theirs = self._other(self._exposed) if self._other else None
        for node in self._case.graph.nodes:
            if isinstance(theirs, dict):
                outcome = within_tolerance(tensors, {n: plain(theirs[n]) for n in node.outputs})
                if outcome.verdict.is_bug:
                    return Divergence(node, outcome, None)
            elif self._local(node, tensors).verdict.is_bug and (found := self._confirmed(node)):
                return Divergence(node, *found)
        return None

    def _hint(self, case: Case, answer: Arrays | Outcome) -> Outcome:
        """Judge by intervals and then by a tolerance, which may raise a false alarm."""
        if isinstance(answer, Outcome):
            return answer
        if self._other:
            theirs = self._other(case)
            return PASSED if isinstance(theirs, Outcome) else within_tolerance(answer, theirs)
        if (outcome := self._judged(answer, case, self._values)).verdict.is_bug:
            return outcome
        return within_tolerance(answer, {n: self._values[n].stored() for n in case.graph.outputs})

    def _bisected(self, outcome: Outcome) -> Divergence:
        """Bisect for the fewest leading nodes that fail. They may all be fused."""
        nodes = self._case.graph.nodes
        right, wrong = 0, len(nodes)
        while wrong - right > 1:
            start = part(self._case, nodes[: (middle := (right + wrong) // 2)], self._values)
            if (seen := self._hint(start, self._run(start))).verdict.is_bug:
                wrong, outcome = middle, seen
            else:
                right = middle
        node = nodes[wrong - 1]
        outcome, small = (not self._other and self._confirmed(node)) or (outcome, None)
        return Divergence(node, outcome, small, isinstance(self.tensors, dict))

    def first(self, answer: Arrays | Outcome) -> Divergence | None:
        """Return the first divergence, if any. `answer` is what the whole model gave."""
        if isinstance(self.tensors, dict) and (found := self._among_exposed(self.tensors)):
            return found
        outcome = self._hint(self._case, answer)
        return self._bisected(outcome) if outcome.verdict.is_bug else None
