"""All that is known about one failure, and the names that follow from it."""

import re
from dataclasses import dataclass
from enum import StrEnum

from neuri.abstract.graph import Case
from neuri.abstract.tensor import TensorType
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.execution.tasks import ScriptRun
from neuri.formats.registry import get_format
from neuri.ops import get_op
from neuri.oracles.base import Values
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.triage.culprit import HEAP_CORRUPTION, Culprit
from neuri.triage.failure import Failure
from neuri.triage.pattern import Pattern
from neuri.triage.reproducer import MARKER
from neuri.triage.signature import (
    Identity,
    KnownBy,
    headline,
    message_signature,
    shows_damaged_heap,
    symptom_of,
)

_LONGEST_HEADLINE = 120


class Condition(StrEnum):
    """What a failure may need besides its nodes."""

    NONFINITE = "infinities or NaN"
    DYNAMIC = "dynamic shapes"
    EMPTY = "an empty tensor"
    SEVERAL_CALLS = "several calls"
    # A compiler may take it for a constant, and not guard on it.
    CHANGING_FLOAT = "changing Python floats"


@dataclass(frozen=True)
class Diagnosis:
    """Each step of the triage pipeline returns a new one."""

    # As it was first seen.
    failure: Failure
    # As it is now: on the fewest settings, and reduced.
    spec: BackendSpec
    case: Case
    outcome: Outcome
    expected: Values
    nodes_before: int

    # How often it was tried in a fresh process, and how often it failed there.
    runs: int = 0
    failures: int = 0

    pattern: Pattern | None = None
    # What the pattern's first operator worked on, after the reduction and before.
    failing_types: tuple[TensorType, ...] = ()
    # It needs a write that is seen through a view.
    through_view: bool = False
    conditions: tuple[Condition, ...] = ()
    fails_unoptimised: bool = False
    # It fails with the back end's shortcut too, so candidates can be run with that.
    takes_shortcut: bool = False
    out_of_time: bool = False

    culprit: Culprit | None = None
    script: str = ""
    script_run: ScriptRun | None = None

    # Whether it has its final signature, and whether every step has run.
    identified: bool = False
    finished: bool = False

    @classmethod
    def of(cls, failure: Failure) -> "Diagnosis":
        """Start from a failure of which nothing more is known."""
        case = failure.case
        nodes = len(case.graph.nodes)
        return cls(failure, failure.spec, case, failure.outcome, failure.expected, nodes)

    @property
    def backend(self) -> Backend:
        return create(self.spec)

    @property
    def has_message(self) -> bool:
        return bool(message_signature(self.backend, self.outcome))

    @property
    def known_by(self) -> KnownBy:
        return KnownBy.MESSAGE if self.has_message else symptom_of(self.outcome)

    @property
    def hangs(self) -> bool:
        return self.outcome.verdict is Verdict.TIMEOUT

    @property
    def corrupts_heap(self) -> bool:
        return shows_damaged_heap(self.failure.outcome) or shows_damaged_heap(self.outcome)

    @property
    def is_flaky(self) -> bool:
        return self.failures < self.runs

    @property
    def is_reduced(self) -> bool:
        return self.case is not self.failure.case

    @property
    def script_fails(self) -> bool:
        run = self.script_run
        return bool(run and run.code and re.search(rf"^(\w+Error: )?{MARKER}", run.output, re.M))

    @property
    def passes(self) -> tuple[str, ...]:
        return self.culprit.passes if self.culprit else ()

    @property
    def operators(self) -> tuple[str, ...]:
        kinds = self.pattern.kinds if self.pattern else ()
        return (*kinds, "view") if kinds and self.through_view else kinds

    @property
    def identity(self) -> Identity:
        backend, outcome = self.backend, self.outcome
        if self.has_message:
            # Two passes that each leave a graph broken get one message from its checker.
            return Identity(backend, outcome, cause=" + ".join(self.passes))
        if not self.identified:
            producer = self.case.graph.producer(outcome.wrong_result)
            nearby = (get_op(producer.op).kind,) if producer else ()
            return Identity(backend, outcome, nearby, "not yet examined")
        culprit = str(self.culprit) if self.culprit else "did not reproduce"
        # What a pass needs to crash differs from one model to the next, in memory above all.
        if outcome.verdict is Verdict.CRASH and (self.passes or self.culprit == HEAP_CORRUPTION):
            return Identity(backend, outcome, cause=culprit)
        # Neither a pass that returns its operand nor a missing guard depends on the operators.
        if self.passes and outcome.aspect is Aspect.ALIASING:
            return Identity(backend, outcome, cause=culprit)
        if Condition.CHANGING_FLOAT in self.conditions and outcome.verdict is Verdict.MISMATCH:
            return Identity(backend, outcome, cause=f"{Condition.CHANGING_FLOAT}, {culprit}")
        return Identity(backend, outcome, self.operators, ", ".join([culprit, *self.conditions]))

    @property
    def id(self) -> str:
        return self.identity.id

    def _call_names(self) -> list[str]:
        """Name the operators as the users of the model's format do."""
        graph, form = self.case.graph, get_format(self.spec.format)
        own = {get_op(node.op).kind: form.call_name(graph, node) for node in reversed(graph.nodes)}
        names = [own.get(kind) or kind for kind in self.operators]
        return list(dict.fromkeys(re.sub(r"^(core|python)\.", "", name) for name in names))

    @property
    def title(self) -> str:
        symptom = symptom_of(self.outcome)
        is_shape = symptom is KnownBy.WRONG_RESULT and self.outcome.aspect is Aspect.SHAPE
        text = "Wrong shape" if is_shape else symptom.capitalize()
        if names := self._call_names():
            text += f" from {' + '.join(names[:5])}"
        if self.conditions:
            text += f" with {' and '.join(self.conditions)}"
        if self.passes:
            text += f" under {self.culprit}"
        if self.has_message:
            line = headline(self.backend, self.outcome)
            is_long = len(line) > _LONGEST_HEADLINE
            text += f": {line[: _LONGEST_HEADLINE - 3]}..." if is_long else f": {line}"
        return text
