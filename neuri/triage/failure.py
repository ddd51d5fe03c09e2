"""A test that failed, as triage gets it."""

from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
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
