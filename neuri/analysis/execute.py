"""Running one model on a back end, and on a second one if asked, and judging the answers."""

from collections.abc import Sequence
from typing import NamedTuple

from neuri.abstract.tensor import Arrays
from neuri.analysis.subject import Subject
from neuri.backends.base import BackendSpec
from neuri.backends.health import check_health
from neuri.backends.monitor import Monitor
from neuri.backends.registry import create
from neuri.backends.runner import Job, Runner
from neuri.backends.sandbox import Sandbox
from neuri.errors import UsageError
from neuri.oracles.compare import within_intervals, within_tolerance
from neuri.oracles.verdict import PASSED, Outcome, Verdict


class Judgement(NamedTuple):
    spec: BackendSpec
    outcome: Outcome
    # What the outputs were compared with, or None if there was nothing.
    against: str | None


def _run(monitor: Monitor, argument: tuple[BackendSpec, Job]) -> None:
    spec, job = argument
    monitor.emit(Runner(create(spec), monitor).run(job))


def _answer(sandbox: Sandbox, spec: BackendSpec, subject: Subject) -> Arrays | Outcome:
    events, death = sandbox.run(_run, (spec, subject.job))
    answer: Arrays | Outcome = death.outcome if death else events[0]
    if isinstance(answer, Outcome):
        if answer.verdict is Verdict.INVALID:
            raise UsageError(f"the run failed outside the compiler: {answer.message}")
        if death is None:
            check_health(sandbox, spec)
        guessed = subject.random_inputs and subject.graph is None
        if guessed and answer.verdict is Verdict.ERROR and answer.stage == "run":
            raise UsageError(
                f"the model failed on random inputs, which may not suit it; give real ones with "
                f"cmp.raw_input. {answer.message}"
            )
    return answer


def execute(subject: Subject, sandbox: Sandbox, specs: Sequence[BackendSpec]) -> list[Judgement]:
    """With nothing better to go by, the first back end is compared with the second."""
    answers = [_answer(sandbox, spec, subject) for spec in specs]
    judgements = []
    for index, (spec, answer) in enumerate(zip(specs, answers, strict=True)):
        against = None
        if isinstance(answer, Outcome):
            outcome = answer
        elif subject.intervals is not None:
            outcome, against = within_intervals(answer, subject.intervals), "the reference"
        elif subject.stored is not None:
            outcome, against = within_tolerance(answer, subject.stored), "the oracle file"
        elif index == 0 and len(specs) > 1 and isinstance(answers[1], dict):
            outcome, against = within_tolerance(answer, answers[1]), create(specs[1]).describe()
        else:
            outcome = PASSED
        judgements.append(Judgement(spec, outcome, against))
    return judgements
