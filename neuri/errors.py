"""Errors that are the user's to fix."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage, bad input or a broken environment: one message and exit code 2."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(problem, advice)
        self.problem, self.advice = problem, advice

    def __str__(self) -> str:
        return f"{self.problem}; {self.advice}" if self.advice else self.problem


class NotInstalled(UsageError):
    pass


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name that `name` most resembles, whatever the letter case."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Build the error for a mistyped name, with the nearest right one or all of them."""
    choices = list(known)
    if match := closest(name, choices):
        return UsageError(f"unknown {kind} {name!r}; did you mean {match!r}?")
    return UsageError(f"unknown {kind} {name!r}; choose from: {', '.join(choices) or '(none)'}")
