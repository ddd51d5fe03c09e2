"""One model given to one back end, as a child records it before it runs."""

from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec


class Attempt(NamedTuple):
    # The test's number in its campaign, or -1 outside one.
    test: int
    spec: BackendSpec
    case: Case
