"""Timing a test in a way that load, swap and a stopped process do not affect."""

import time

import psutil

# Looking at a process and its descendants takes a millisecond or more, so it is done this rarely.
_SAMPLE_SECONDS = 0.1
# A longer gap between two samples means that the machine slept, or that this process was stopped.
_LONGEST_GAP = 0.5
_AT_REST = (psutil.STATUS_SLEEPING, psutil.STATUS_IDLE, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def cpu_seconds(process: psutil.Process) -> float:
    """Return a process's CPU time, with that of the subprocesses that it has reaped."""
    try:
        times = process.cpu_times()
    except psutil.Error:
        return 0.0
    return float(times.user + times.system + times.children_user + times.children_system)


def _is_asleep(process: psutil.Process) -> bool:
    """Whether no thread of the process waits for a core or the disk, or is stopped."""
    try:
        return all(psutil.Process(thread.id).status() in _AT_REST for thread in process.threads())
    except psutil.Error:
        return False


class Stopwatch:
    """Counts the seconds in which this process's descendants compute, or all sleep."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.seconds = 0.0
        self._sampled = time.monotonic()
        self._cpu: float | None = None

    def advance(self) -> None:
        now = time.monotonic()
        if (gap := now - self._sampled) < _SAMPLE_SECONDS:
            return
        processes = psutil.Process().children(recursive=True)
        cpu = sum(map(cpu_seconds, processes))
        if all(map(_is_asleep, processes)):
            self.seconds += min(gap, _LONGEST_GAP)
        elif self._cpu is not None:
            # Threads that compute side by side count once.
            self.seconds += min(max(cpu - self._cpu, 0.0), gap)
        self._sampled, self._cpu = now, cpu
