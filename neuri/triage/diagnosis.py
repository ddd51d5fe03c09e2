"""All that is known about one failure, and the names that follow from it."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from msgspec import structs

from neuri.abstract.graph import Case
from neuri.abstract.tensor import TensorType
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create
from neuri.execution.executor import Executor
from neuri.execution.tasks import ScriptRun
from neuri.formats.registry import get_format
from neuri.ops import get_op
from neuri.oracles.base import Values
from neuri.oracles.verdict import FRONT_ENDS, Aspect, Outcome, Verdict
from neuri.reduction.needs import Need, NeedKind
from neuri.triage.cause import Cause
from neuri.triage.culprit import Culprit, CulpritKind
from neuri.triage.failure import Failure
from neuri.triage.grade import Grade
from neuri.triage.pattern import Pattern
from neuri.triage.reproducer import MARKER
from neuri.triage.signature import (
    PANICKED,
    Identity,
    KnownBy,
    message_of,
    message_signature,
    symptom_of,
)


class Example(NamedTuple):
    """A model that a finding holds beside its own, with the right outputs."""

    case: Case
    expected: Values

    @classmethod
    def of(cls, executor: Executor, spec: BackendSpec, case: Case) -> "Example":
        return cls(case, executor.expected(spec, case))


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
    # For a timeout that does end, after how long.
    slow_seconds: float = 0.0
    # The models that the process must run before the case, and the one that then fails after it.
    earlier: tuple[Example, ...] = ()
    later: Example | None = None

    # Whether each node that is left is known to be needed.
    is_cut: bool = False
    # The reduced case at its original sizes.
    unshrunk: Case | None = None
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
    needs: tuple[Need, ...] = ()
    # Without one of these it fails in another way, which may or may not be the same bug.
    message_needs: tuple[Need, ...] = ()
    least_rank: int = 0
    # The need that has no effect on the wrong result, and whether that is simply the operand.
    ignored: Need | None = None
    returns_input: bool = False
    # The nearest model that passes, and each change that cures the failure, that one's first.
    passing: Example | None = None
    cures: tuple[str, ...] = ()
    # Those from before the culprit or the case gave way to the one at fault.
    kept_signatures: frozenset[str] = frozenset()

    backtrace: str = ""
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
    def is_slow(self) -> bool:
        return self.slow_seconds > 0

    def in_turn(self, case: Case) -> list[Case]:
        """List the models that one process must run, with `case` in the place of its own."""
        later = [self.later.case] if self.later else []
        return [*[example.case for example in self.earlier], case, *later]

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
    def _is_unoptimised(self) -> bool:
        return self.culprit is not None and self.culprit.kind is CulpritKind.UNOPTIMISED

    @property
    def _lacks_feature(self) -> bool:
        """Whether a front end or an unoptimised build refuses something that it never had."""
        is_optimised = self.culprit is not None and self.culprit.needs_optimisation
        is_early = self.outcome.stage in FRONT_ENDS and not is_optimised
        if self.outcome.verdict is not Verdict.ERROR or not (is_early or self._is_unoptimised):
            return False
        kinds = {need.kind for need in self.needs} | set(self.conditions)
        earlier = self.case.graph.nodes[:-1] if self.is_cut else ()
        is_dynamic = Condition.DYNAMIC in kinds or any(get_op(n.op).has_open_size for n in earlier)
        lacks_constants = is_early and (is_dynamic or kinds == {NeedKind.RUN_TIME})
        # A compiler for fixed shapes knows only an upper bound of a size that values decide.
        has_counts = any(get_op(node.op).counted_axis for node in earlier)
        lacks_constants |= has_counts and not self.backend.takes_dynamic
        gist = self.backend.gist(self.outcome.message)
        is_refusal = re.search(self.backend.missing_features, gist, re.IGNORECASE)
        return not self.later and bool(lacks_constants or is_refusal)

    @property
    def grade(self) -> Grade:
        """The grade, before a file in `patches/` has its say."""
        if not self.failures and (self.runs or not self.identified):
            return Grade.UNCONFIRMED
        if self.is_slow:
            return Grade.UNSPECIFIED
        return Grade.MISSING_FEATURE if self._lacks_feature else Grade.BUG

    @property
    def _is_message_enough(self) -> bool:
        """Whether a culprit or a framework's own frames narrow the message down to one place."""
        is_narrow = not self._is_unoptimised or bool(get_format(self.spec.format).eager)
        return self.has_message and (is_narrow or self._lacks_feature or not self.is_cut)

    @property
    def _for_any_operator(self) -> str:
        """Name the kind of fault, if the operators only happen to show it."""
        # A lone call that returns its operand is that operator's own fault.
        if self.outcome.aspect is Aspect.ALIASING and (self.passes or self.case.graph.nodes[1:]):
            return KnownBy.WRONG_ALIASING
        if self.outcome.aspect is Aspect.DTYPE and Condition.EMPTY in self.conditions:
            return Condition.EMPTY
        is_stale = Condition.CHANGING_FLOAT in self.conditions
        return (
            Condition.CHANGING_FLOAT
            if is_stale and self.outcome.verdict is Verdict.MISMATCH
            else ""
        )

    @property
    def causes(self) -> tuple[Cause, ...]:
        """What it is compared with other failures by. Any one that agrees makes them one bug."""
        if not self.culprit or self.is_slow:
            return ()
        backend, symptom = self.backend, symptom_of(self.outcome)
        passes = tuple(dict.fromkeys(map(backend.plain_pass, self.passes)))
        component = "" if self._is_unoptimised else self.culprit.name
        if self._for_any_operator:
            return (Cause(symptom, passes, component, needs=(self._for_any_operator,)),)
        message, origin = message_of(backend, self.outcome) or ("", "")
        needs = tuple(sorted({*[need.name for need in self.needs], *map(str, self.conditions)}))
        # Two refusals in one operator are two features.
        operators = () if self._lacks_feature else tuple(sorted(self.operators))
        cause = Cause(
            symptom,
            passes,
            component,
            operators,
            needs,
            self.least_rank,
            message,
            origin,
            self._is_message_enough,
            self.ignored.name if self.ignored else "",
        )
        if self.returns_input and self.needs:
            return cause, Cause(symptom, passes, component, operators, ("returning its input",))
        if self.message_needs and not cause.is_message_enough:
            wider = {*needs, *[need.name for need in self.message_needs]}
            return cause, structs.replace(cause, needs=tuple(sorted(wider)))
        return (cause,)

    @property
    def identity(self) -> Identity:
        backend, outcome = self.backend, self.outcome
        needs = tuple(need.name for need in self.needs)
        needs += (f"rank {self.least_rank}",) if self.least_rank else ()
        if self.has_message:
            details = () if self._is_message_enough else (*sorted(self.operators), *needs)
            # Two passes that each leave a graph broken get one message from its checker.
            return Identity(backend, outcome, (), " + ".join(self.passes), details)
        if not self.identified:
            producer = self.case.graph.producer(outcome.wrong_result)
            nearby = (get_op(producer.op).kind,) if producer else ()
            return Identity(backend, outcome, nearby, "not yet examined")
        if self.is_slow:
            return Identity(backend, outcome, cause=f"slow {outcome.stage}")
        if not self.culprit:
            return Identity(backend, outcome, cause="did not reproduce")
        culprit = str(self.culprit)
        # What a pass needs to crash differs from one model to the next, in memory above all.
        if self.passes and (outcome.verdict is Verdict.CRASH or outcome.aspect is Aspect.ALIASING):
            return Identity(backend, outcome, cause=culprit)
        if self._for_any_operator == Condition.CHANGING_FLOAT:
            return Identity(backend, outcome, cause=f"{Condition.CHANGING_FLOAT}, {culprit}")
        cause = ", ".join([culprit, *self.conditions])
        return Identity(backend, outcome, self.operators, cause, needs)

    @property
    def id(self) -> str:
        return self.identity.id

    @property
    def former_signatures(self) -> frozenset[str]:
        """The signatures by which the findings and known bugs of earlier releases match it."""
        found = self.kept_signatures | self.identity.former_signatures
        if self.outcome.verdict is Verdict.CRASH and PANICKED in self.outcome.message:
            # They knew a panic by its operators, and not by its message.
            outcome = self.outcome._replace(message=self.outcome.message.replace(PANICKED, ""))
            return found | replace(self, outcome=outcome).identity.former_signatures
        return found

    def keeping_signatures(self) -> "Diagnosis":
        """Remember the signatures that it has now, for when its culprit or its case changes."""
        return replace(self, kept_signatures=replace(self, identified=True).former_signatures)
