"""A test that failed, as triage gets it."""

from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
from neuri.oracles.verdict import Outcome


class Failure(NamedTuple):
    seed: int
    spec: BackendSpec
    case: Case
    outcome: Outcome
    # An earlier run left it; if as an unfinished finding, that one and the hits it stands for.
    is_stored: bool = False
    resumes: str = ""
    hits: int = 1
