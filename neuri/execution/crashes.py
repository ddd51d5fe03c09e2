"""Putting the death of a compiler's process in words."""

import signal

from neuri.oracles.verdict import Outcome, Verdict

# No compiler ends itself with these. They come from the user, or from a system short of memory.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A panic or a failed assertion says why in its first lines, and Python's stack comes last.
_FIRST_LINES, _LAST_LINES = 12, 40


def explain_exit(code: int) -> Outcome:
    """Say what an exit code means. A negative one is a signal."""
    if code >= 0:
        return Outcome(Verdict.CRASH, message=f"the process exited with code {code}")
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    if -code == signal.SIGPROF:
        return Outcome(Verdict.INVALID, message="it was given up for taking too much CPU time")
    if -code in _FROM_OUTSIDE:
        cause = f"the worker was ended from outside, by {name}; is the machine out of memory?"
        return Outcome(Verdict.INVALID, message=cause)
    return Outcome(Verdict.CRASH, message=f"the process was killed by {name}")


def both_ends(output: str) -> str:
    """Shorten what a process printed before it died to its first and last lines."""
    lines = output.strip().splitlines()
    if len(lines) > _FIRST_LINES + _LAST_LINES:
        lines = [*lines[:_FIRST_LINES], "...", *lines[-_LAST_LINES:]]
    return "\n".join(lines)
