"""From a failing case to all that a bug report needs: confirm, reduce, blame and reproduce."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from neuri.abstract.graph import Case
from neuri.abstract.outputs import GRADIENT
from neuri.abstract.usage import EMPTY
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import at_level, eager_of
from neuri.execution.executor import Executor, Stopped
from neuri.ops import get_op
from neuri.oracles.verdict import Outcome, Verdict
from neuri.reduction.reducer import Reducer, early_views
from neuri.triage import signature
from neuri.triage.diagnosis import NONFINITE, Diagnosis
from neuri.triage.pass_bisection import FRONT_ENDS, HEAP, find_culprit
from neuri.triage.pattern import Pattern, has_nonfinite
from neuri.triage.reproducer import reproducer, through_neuri

# A failure is tried in so many fresh processes, as far as they fit into so many seconds.
_CONFIRMATIONS, _CONFIRMING_SECONDS = 5, 0.5
# An exception is rarely flaky, and gets this share of those seconds.
_ERROR_SHARE = 0.2
# One that has not come back is tried so often, however long that takes.
_LEAST_TRIES = 3
# A flaky failure gets so many chances on each candidate.
_FLAKY_TRIES = 6
# While a hang is reduced, a candidate gets this share of the timeout, and at least so many seconds.
_HANG_SHARE, _HANG_LEAST = 0.05, 2.0


def _conditions(case: Case, pattern: Pattern) -> tuple[str, ...]:
    found = {
        NONFINITE: has_nonfinite(case),
        "dynamic shapes": case.graph.is_dynamic,
        "an empty tensor": any(EMPTY in piece.marks for piece in pattern.pieces),
    }
    return tuple(name for name, holds in found.items() if holds)


class _OutOfTime(Exception):
    pass


def same_failure(backend: Backend, failure: Outcome, other: Outcome) -> bool:
    """A wrong value is often the echo of a wrong shape or dtype, so it may turn into one."""
    if other.verdict is not failure.verdict:
        return False
    if failure.verdict is not Verdict.MISMATCH:
        return signature.message_signature(backend, other) == signature.message_signature(
            backend, failure
        )
    same_kind = other.output.startswith(GRADIENT) == failure.output.startswith(GRADIENT)
    return same_kind and (failure.aspect != "dtype" or other.aspect == "dtype")


def short_timeout(executor: Executor) -> float:
    whole = executor.sandbox.timeout
    return min(whole, max(whole * _HANG_SHARE, _HANG_LEAST))


class _Inquiry:
    def __init__(self, executor: Executor, found: Diagnosis, seconds: float) -> None:
        self._executor = executor
        self._found = found
        self._seconds = seconds
        self._hangs = found.outcome.verdict is Verdict.TIMEOUT
        # Such a case can bring down a later one in the same process, so each gets its own.
        self._corrupts = signature.shows_damaged_heap(found.outcome)
        self._tries = 1
        # The back ends on which the case passes, and so must every smaller one.
        self._controls: list[BackendSpec] = []
        self._deadline = float("inf")
        # What the candidates run on: the first level, which is quickest, if that fails too.
        self._quickest: BackendSpec | None = None

    def _examine(self, spec: BackendSpec, case: Case, fresh: bool = False) -> Outcome:
        timeout = short_timeout(self._executor) if self._hangs else None
        for _ in range(1 if fresh else self._tries):
            outcome = self._executor.examine(spec, case, fresh or self._corrupts, timeout)
            if outcome.verdict.is_bug:
                break
        return outcome

    def _acquit_compiler(self) -> None:
        """A worker does this for the failures that it survives."""
        found, eager = self._found, eager_of(self._found.backend)
        if found.outcome.verdict in (Verdict.CRASH, Verdict.TIMEOUT) and eager.spec != found.spec:
            outcome = self._executor.examine(eager.spec, found.case)
            if outcome.verdict.is_bug:
                found.spec, found.outcome = eager.spec, outcome
                self._hangs = outcome.verdict is Verdict.TIMEOUT

    def _count_failures(self) -> None:
        found, began = self._found, time.monotonic()
        runs = failures = 0
        share = _ERROR_SHARE if found.outcome.verdict is Verdict.ERROR else 1.0
        while runs < _CONFIRMATIONS:
            outcome = self._examine(found.spec, found.case, fresh=True)
            runs, failures = (
                runs + 1,
                failures + same_failure(found.backend, found.outcome, outcome),
            )
            is_late = time.monotonic() - began > share * _CONFIRMING_SECONDS
            if is_late and (failures or runs >= _LEAST_TRIES):
                break
        found.runs, found.failures = runs, failures

    def confirm(self) -> bool:
        found = self._found
        self._acquit_compiler()
        self._count_failures()
        if not found.failures:
            # It may have come from a later set of inputs than the first.
            other = replace(found.spec, other_example=True)
            if same_failure(found.backend, found.outcome, self._examine(other, found.case)):
                found.spec = other
                self._count_failures()
        self._tries = 1 if found.failures == found.runs else _FLAKY_TRIES
        return found.failures > 0

    def drop_settings(self) -> None:
        """Of the settings that a campaign varies, keep only those that the failure needs."""
        found = self._found
        for name in [name for name in found.spec.options if name in found.backend.varied]:
            options = {key: value for key, value in found.spec.options.items() if key != name}
            spec = replace(found.spec, options=options)
            if same_failure(
                found.backend, found.outcome, outcome := self._examine(spec, found.case)
            ):
                found.spec, found.outcome = spec, outcome
        self._quickest = self._quickest and at_level(found.spec, found.backend.levels[0])

    def _choose_controls(self, case: Case, outcome: Outcome) -> None:
        found, backend = self._found, self._found.backend
        specs, self._quickest = [eager_of(backend).spec], None
        first = at_level(found.spec, backend.levels[0])
        has_message = bool(signature.message_signature(backend, outcome))
        if first != found.spec and not (backend.one_level_per_process or self._corrupts):
            unoptimised = self._examine(first, case)
            if same_failure(backend, outcome, unoptimised):
                self._quickest = first
            # An error's message already keeps it apart from others.
            specs += [first] * (not has_message)
        self._controls = [
            spec
            for spec in specs
            if spec != found.spec and self._examine(spec, case).verdict is Verdict.PASS
        ]

    def _failing(
        self, case: Case, wanted: Callable[[Outcome], bool], stage: str = ""
    ) -> Outcome | None:
        """A failure in a front end's `stage` needs no compile to be seen."""
        if time.monotonic() > self._deadline:
            self._found.out_of_time = True
            raise _OutOfTime
        spec = self._quickest or self._found.spec
        if stage in FRONT_ENDS and self._tries == 1 and not self._hangs:
            outcome = self._executor.probe(spec, case, stage)
        else:
            outcome = self._examine(spec, case)
        verdicts = (self._examine(spec, case).verdict for spec in self._controls)
        return outcome if wanted(outcome) and all(v is Verdict.PASS for v in verdicts) else None

    def _misshapen(self, case: Case) -> Outcome | None:
        return self._failing(case, lambda outcome: outcome.aspect in ("shape", "dtype"))

    def reduce(self, wholly: bool) -> None:
        """Unless `wholly`, only as far as it takes to name the operators, and keep the case."""
        found, backend = self._found, self._found.backend
        self._choose_controls(found.case, found.outcome)

        def same(case: Case) -> Outcome | None:
            kept = reducer.outcome
            return self._failing(case, lambda other: same_failure(backend, kept, other), kept.stage)

        reducer = Reducer(found.case, found.outcome, same, found.spec.format)
        seconds = self._seconds * (3 if self._hangs else 1)
        self._deadline, wildcards = time.monotonic() + seconds, set[int]()
        before = found.case.graph
        try:
            with contextlib.suppress(_OutOfTime):
                reducer.cut()
                # An error is often the echo of a wrong shape further up, which says more.
                if reducer.outcome.verdict is Verdict.ERROR and reducer.trace_to(self._misshapen):
                    self._choose_controls(reducer.case, reducer.outcome)
                    reducer.cut()
                before = reducer.case.graph
                # A smaller size would turn a hang into a compile that is merely slow.
                shrinks = wholly and not self._hangs
                if shrinks:
                    reducer.simplify()
                wildcards = reducer.wildcards()
                if shrinks:
                    reducer.shrink()
        finally:
            graph = reducer.case.graph
            found.pattern = pattern = Pattern.of(graph, wildcards)
            found.through_view = not wildcards.isdisjoint(early_views(graph))
            found.conditions = _conditions(reducer.case, pattern)
            found.failing_types = [
                pattern.subject(nodes, seen)
                for seen in (graph, before)
                for nodes in list(pattern.matches(seen))[:1]
            ]
            if wholly or reducer.outcome.verdict is not found.outcome.verdict:
                found.case = reducer.case
                found.outcome = found.outcome if self._hangs else reducer.outcome

    def blame(self) -> None:
        found = self._found
        if self._corrupts or signature.shows_damaged_heap(found.outcome):
            found.blame = HEAP
            return
        if self._quickest and found.outcome.stage not in FRONT_ENDS:
            # The optimiser may do away with what is left of the model.
            again = self._examine(found.spec, found.case)
            found.spec = (
                found.spec if same_failure(found.backend, found.outcome, again) else self._quickest
            )
        found.blame = find_culprit(
            found.spec,
            found.outcome,
            lambda spec: self._examine(spec, found.case).verdict,
            lambda level: self._executor.passes(found.spec, level),
        )
        # The report then needs to switch no optimisation on.
        found.spec = self._quickest or found.spec

    def scripts(self, version: str) -> Iterator[str]:
        """A plug-in may have inherited a script that does not do what it does."""
        found, backend = self._found, self._found.backend
        title, timeout = f"{backend.name} {version}: {found.title}", self._executor.sandbox.timeout
        is_plug_in = not type(backend).__module__.startswith("neuri.")
        own = backend.script({get_op(node.op).kind for node in found.case.graph.nodes})
        for script in [*filter(None, [own]), *[through_neuri(backend)] * is_plug_in]:
            yield reproducer(backend, script, found.case, found.outcome, title, timeout)

    def reproduce(self, version: str) -> None:
        found, raises = self._found, self._found.outcome.verdict is Verdict.ERROR
        for script in self.scripts(version):
            for _ in range(self._tries):
                run = self._executor.run_script(found.spec, script, raises)
                found.script_run, found.script = run, script
                if found.script_fails:
                    return

    def carry_out(self, reduce: bool, is_saved: Callable[[str], bool], version: str) -> None:
        found, whole = self._found, self._found.case
        has_message = bool(signature.message_signature(found.backend, found.outcome))
        # Of an error that is saved already, only the pattern is wanted.
        is_repeat = has_message and is_saved(found.id)
        if is_repeat or self.confirm():
            if not is_repeat:
                self.drop_settings()
            if reduce or not has_message:
                self.reduce(reduce)
            found.identified = bool(signature.message_signature(found.backend, found.outcome))
            if not (found.identified and is_saved(found.id)):
                # In the whole model, another fault may have hidden this one without a setting.
                self.drop_settings()
                self.blame()
        elif self._corrupts and is_saved(replace(found, blame=HEAP, identified=True).id):
            # An earlier test in its process did the damage.
            found.blame = HEAP
        found.identified = True
        if is_saved(found.id):
            return
        if found.case is not whole:
            self._count_failures()
            self._tries = 1 if found.failures == found.runs else _FLAKY_TRIES
        self.reproduce(version)
        if self._hangs and not found.script_fails and found.case is not whole:
            found.case = whole
            self.reproduce(version)


def diagnose(
    executor: Executor,
    spec: BackendSpec,
    case: Case,
    outcome: Outcome,
    reduce: bool = True,
    seconds: float | None = None,
    is_saved: Callable[[str], bool] = lambda identifier: False,
) -> Diagnosis:
    """`seconds` limits the reduction. If the sandbox is stopped, return what is known by then."""
    found = Diagnosis(spec, case, outcome, len(case.graph.nodes))
    inquiry = _Inquiry(executor, found, seconds or max(30.0, found.backend.timeout / 2))
    version = executor.sandbox.version(spec)
    try:
        inquiry.carry_out(reduce, is_saved, version)
        found.finished = True
    except Stopped:
        found.identified |= bool(signature.message_signature(found.backend, found.outcome))
        if not is_saved(found.id):
            found.script, found.script_run = [*inquiry.scripts(version)][-1], None
    return found
