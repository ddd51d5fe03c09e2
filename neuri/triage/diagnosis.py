"""All that is known about one failure, and the names that follow from it."""

from dataclasses import dataclass, field

from neuri.abstract.graph import Case
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.execution.executor import ScriptRun
from neuri.ops import get_op
from neuri.oracles.verdict import Outcome, Verdict
from neuri.triage import signature
from neuri.triage.pass_bisection import HEAP, Blame
from neuri.triage.pattern import Pattern
from neuri.triage.reproducer import MARKER

NONFINITE = "infinities or NaN"
_NOT_AGAIN, _UNFINISHED = "did not reproduce", "not yet examined"


@dataclass
class Diagnosis:
    spec: BackendSpec
    case: Case
    outcome: Outcome
    nodes_before: int
    pattern: Pattern | None = None
    # The dtype and shape that the pattern's first operator had before and after the reduction.
    failing_types: list[tuple[str, list[int]]] = field(default_factory=list)
    # It needs a write that is seen through a view.
    through_view: bool = False
    # What else the reduction could not do without.
    conditions: tuple[str, ...] = ()
    blame: Blame | None = None
    # In fresh processes.
    runs: int = 0
    failures: int = 0
    script: str = ""
    script_run: ScriptRun | None = None
    out_of_time: bool = False
    # These stay false if the run ends first: it has its true signature; nothing is left to do.
    identified: bool = False
    finished: bool = False

    @property
    def backend(self) -> Backend:
        return create(self.spec)

    @property
    def operators(self) -> tuple[str, ...]:
        return (*self.pattern.kinds, *["view"] * self.through_view) if self.pattern else ()

    def _identity(self) -> tuple[Backend, Outcome, tuple[str, ...], str]:
        if signature.message_signature(self.backend, self.outcome):
            # Two passes that each leave a graph broken get one message from its checker.
            return (
                self.backend,
                self.outcome,
                (),
                " + ".join(self.blame.passes if self.blame else ()),
            )
        if not self.identified:
            producer = self.case.graph.producer(self.outcome.output)
            nearby = (get_op(producer.op).kind,) if producer else ()
            return self.backend, self.outcome, nearby, _UNFINISHED
        culprit = self.blame.culprit if self.blame else _NOT_AGAIN
        # What a pass needs to crash differs from one model to the next, in memory above all.
        is_named = self.blame and (self.blame.passes or self.blame == HEAP)
        if self.outcome.verdict is Verdict.CRASH and is_named:
            return self.backend, self.outcome, (), culprit
        return self.backend, self.outcome, self.operators, ", ".join([culprit, *self.conditions])

    @property
    def signature(self) -> str:
        return signature.signature(*self._identity())

    @property
    def id(self) -> str:
        return signature.finding_id(*self._identity())

    @property
    def script_fails(self) -> bool:
        return bool(self.script_run and self.script_run.code and MARKER in self.script_run.output)

    @property
    def title(self) -> str:
        backend, outcome = self.backend, self.outcome
        words = signature.symptom_words(outcome)
        if (outcome.aspect, words) == ("shape", "wrong result"):
            words = "wrong shape"
        names = [name.removeprefix("core.") for name in self.operators]
        text = words.capitalize() + f" from {' + '.join(names[:5])}" * bool(names)
        text += f" with {' and '.join(self.conditions)}" * bool(self.conditions)
        if self.blame and self.blame.passes:
            text += f" under {self.blame.culprit}"
        if signature.message_signature(backend, outcome):
            summary = signature.summary_of(backend, outcome)
            text += f": {summary[:117]}..." if len(summary) > 120 else f": {summary}"
        return text
