"""A test that failed, as triage gets it."""

import pickle
from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
from neuri.execution.attempt import Attempt
from neuri.oracles.base import Values
from neuri.oracles.verdict import Outcome


class Failure(NamedTuple):
    seed: int
    spec: BackendSpec
    case: Case
    outcome: Outcome
    # The oracle's values of the outputs, so that the supervisor can save them without asking it.
    expected: Values
    # Whether an earlier run left it in the report folder.
    is_stored: bool = False
    # The unfinished finding that it comes from, if any, and the hits that it stands for.
    resumes: str = ""
    hits: int = 1
    # What its process had run just before, as packed Attempts, the oldest first.
    history: tuple[bytes, ...] = ()

    def earlier_cases(self) -> list[Case]:
        """Return the models that the same back end had run before it."""
        attempts: list[Attempt] = [pickle.loads(packed) for packed in self.history]
        return [attempt.case for attempt in attempts if attempt.spec.type == self.spec.type]
