"""What an oracle is. A graph names its own in `Graph.oracle`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

from neuri.abstract.graph import Case, Graph
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.numerics import Numerics
from neuri.abstract.outputs import RunResult
from neuri.abstract.program_result import Variant
from neuri.abstract.writes import Write
from neuri.oracles.verdict import Outcome

# By tensor name.
Values = Mapping[str, BoundedValue]


class Eager(Protocol):
    """Runs a case with no compiler, in a process that may die. A `variant` is for programs."""

    def __call__(self, case: Case, variant: Variant | None = None, /) -> RunResult | Outcome: ...


class Oracle(ABC):
    """Decides what a case must return. It imports no framework, and asks `eager` instead."""

    name: ClassVar[str]

    @abstractmethod
    def evaluate(self, case: Case, eager: Eager, reference: Values | None = None) -> Values:
        """Return the expected value of every tensor.

        `reference` is the catalogue's evaluation, if the caller has it. Raises InvalidGraph if the
        case breaks a rule, and Undefined if it has no defined result.
        """

    @abstractmethod
    def judge(
        self, case: Case, values: Values, result: RunResult, writes: Sequence[Write], eager: Eager
    ) -> Outcome:
        """Compare a run's result with `values`. `writes` are those of the model to its inputs."""

    def relaxed(self, case: Case, values: Values, numerics: Numerics) -> Values:
        """Return `values`, widened for legal rewrites and for the back end's `numerics`.

        It is asked only after a mismatch. An oracle with nothing to add returns `values` itself.
        """
        return values

    def may_trap(self, case: Case, numerics: Numerics) -> bool:
        """Whether a legal rewrite, or the back end's `numerics`, may make a run raise an error."""
        return False

    def expects_error(self, case: Case, eager: Eager) -> bool:
        """Whether the case raises an error with no compiler, though `evaluate` has accepted it."""
        return False

    def describe(self, graph: Graph) -> str:
        """Name what results are compared with, to follow "agrees with"."""
        return f"the {self.name} oracle"

    def provenance(self, graph: Graph) -> str:
        """Say in a sentence where a reproducer's expected values come from."""
        return f"Computed by {self.describe(graph)}."
