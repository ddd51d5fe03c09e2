"""neuri from Python. The names in `__all__` are public, and docs/api.md describes them."""

from neuri.api.cases import Case, Finding, Result
from neuri.api.public import assert_correct, check, fuzz, generate, load, reduce
from neuri.errors import UsageError

__all__ = [
    "Case",
    "Finding",
    "Result",
    "UsageError",
    "assert_correct",
    "check",
    "fuzz",
    "generate",
    "load",
    "reduce",
]
