"""The interval oracle: the catalogue's NumPy references, with bounds on their rounding."""

from collections.abc import Sequence

from neuri.abstract.graph import DEFAULT_ORACLE, Case, Graph
from neuri.abstract.numerics import Numerics
from neuri.abstract.outputs import OutputKind, RunResult
from neuri.abstract.writes import Write, inputs_after
from neuri.ops.opaque import origins
from neuri.oracles.base import Eager, Oracle, Values
from neuri.oracles.compare import judge_outputs, within_intervals
from neuri.oracles.gradients import judge_gradients
from neuri.oracles.reference import evaluate
from neuri.oracles.relaxed import relaxed, rewrite_may_trap
from neuri.oracles.verdict import Outcome, Verdict


class IntervalOracle(Oracle):
    name = DEFAULT_ORACLE

    def evaluate(self, case: Case, eager: Eager, reference: Values | None = None) -> Values:
        return reference or evaluate(case)

    def judge(
        self, case: Case, values: Values, result: RunResult, writes: Sequence[Write], eager: Eager
    ) -> Outcome:
        graph = case.graph
        outcome = judge_outputs(result.outputs, graph, values)
        if outcome.verdict is Verdict.PASS and result.inputs_after is not None:
            expected = inputs_after(graph.inputs, values, writes)
            outcome = within_intervals(result.inputs_after, expected, OutputKind.INPUT_AFTER)
        if outcome.verdict is Verdict.PASS and result.gradients:
            outcome = judge_gradients(result.gradients, case, values, eager)
        return outcome

    def relaxed(self, case: Case, values: Values, numerics: Numerics) -> Values:
        return relaxed(case, values, numerics)

    def may_trap(self, case: Case, numerics: Numerics) -> bool:
        return rewrite_may_trap(case, numerics)

    def describe(self, graph: Graph) -> str:
        if opaque := origins(graph):
            return f"the reference, which takes {opaque}"
        return "the reference"

    def provenance(self, graph: Graph) -> str:
        source = "without the compiler"
        if opaque := origins(graph):
            source = f"with the results of {opaque}"
        return f"Computed in float64 and exact integers, {source}."
