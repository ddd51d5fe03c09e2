"""Judging a run, and deciding whose fault a failure is."""

from collections.abc import Callable

from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.outputs import OutputKind, RunResult
from neuri.backends.base import Backend
from neuri.backends.registry import create
from neuri.backends.specs import eager_of, unoptimised, without_shortcut
from neuri.execution.job import Job
from neuri.formats.registry import get_format
from neuri.oracles.base import Eager, Values
from neuri.oracles.registry import oracle_of
from neuri.oracles.verdict import PASSED, Aspect, Outcome, Stage, Verdict


def judge(
    case: Case, values: Values, job: Job, result: RunResult | Outcome, eager: Eager
) -> Outcome:
    """Ask the case's oracle about the result of running the job.

    Values that are wrong for the graph as written are judged again, allowing for legal rewrites
    and for the back end's numerics. An error or a wrong shape is excused if those may make the run
    trap, or change a size that values decide.
    """
    oracle = oracle_of(case.graph)
    if isinstance(result, Outcome):
        if result.verdict is Verdict.ERROR and oracle.expects_error(case, eager):
            return Outcome(Verdict.INVALID, Stage.ORACLE, "it fails in eager mode")
        is_run_error = result.verdict is Verdict.ERROR and result.stage == Stage.RUN
        return PASSED if is_run_error and oracle.may_trap(case, job.numerics) else result
    outcome = oracle.judge(case, values, result, job.writes, eager)
    if outcome.aspect is Aspect.SHAPE and oracle.may_trap(case, job.numerics):
        return PASSED
    if outcome.aspect is not Aspect.VALUES or outcome.output_kind is OutputKind.GRADIENT:
        return outcome
    wider = oracle.relaxed(case, values, job.numerics)
    return outcome if wider is values else oracle.judge(case, wider, result, job.writes, eager)


def check_valid(backend: Backend, job: Job) -> None:
    """Raise InvalidGraph if the job's model breaks its format's rules."""
    get_format(backend.spec.format).check(job.model)


def excuse_runtime(
    backend: Backend, outcome: Outcome, try_on: Callable[[Backend], Outcome]
) -> Outcome:
    """Make a failure `unsupported` if it is that of another project's runtime.

    It is if the runtime dies or hangs, or fails on the model as it was given too.
    """
    if not (backend.runtime and outcome.verdict.is_bug):
        return outcome
    has_died = outcome.stage == Stage.RUN and outcome.verdict in (Verdict.CRASH, Verdict.TIMEOUT)
    may_be_its_own = not has_died and backend.level != backend.levels[0]
    if may_be_its_own and try_on(create(unoptimised(backend.spec))).verdict is Verdict.PASS:
        return outcome
    reason = f"{backend.runtime} fails on this model, so {backend.name} cannot be judged on it"
    return Outcome(Verdict.UNSUPPORTED, outcome.stage, reason)


def if_invalid(backend: Backend, job: Job) -> Outcome | None:
    """Return the outcome of a model that is not valid, or None for one that is."""
    try:
        check_valid(backend, job)
    except InvalidGraph as error:
        return Outcome(Verdict.INVALID, Stage.WRITE, f"the model is not valid: {error}")
    return None


def attribute(
    backend: Backend, job: Job, outcome: Outcome, try_on: Callable[[Backend], Outcome]
) -> tuple[Backend, Outcome]:
    """Return the back end that a failure counts against, and how that one fails.

    Every failure passes through here before a compiler is accused: it is none if it needs a
    shortcut, `invalid` if the model is, and the framework's if the model fails in eager mode too.
    Nor is a fault of the runtime that runs its result the back end's. `try_on` runs the same
    test on another back end.
    """
    if outcome.verdict.is_bug and (usual := without_shortcut(backend.spec)) != backend.spec:
        outcome = try_on(backend := create(usual))
    if not outcome.verdict.is_bug:
        return backend, outcome
    if invalid := if_invalid(backend, job):
        return backend, invalid
    if (eager := eager_of(backend)) is backend:
        return backend, excuse_runtime(backend, outcome, try_on)
    uncompiled = try_on(eager)
    return (backend, outcome) if uncompiled.verdict is Verdict.PASS else (eager, uncompiled)
