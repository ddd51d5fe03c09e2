"""Replaying findings on other builds of their compiler: a baseline, or several to bisect."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from neuri.api.replay import spec_for_recheck
from neuri.api.sandboxes import Sandboxes
from neuri.backends.base import BackendSpec
from neuri.config.backends import interpreter
from neuri.config.schema import Config
from neuri.errors import UsageError
from neuri.execution.smoke_test import smoke_test
from neuri.oracles.verdict import Verdict
from neuri.report.finding import FINDING, Finding, read_finding
from neuri.report.finding_dir import stored_backend, stored_sequence
from neuri.report.issue import with_builds
from neuri.report.recheck import Rechecked, Status, recheck

# A regression passes on the baseline in so many fresh processes, or in more if it is flaky.
_TRIES, _FLAKY_TRIES = 5, 20
# It fails in this share of as many on the build under test. A rarer one may pass by chance.
_LEAST_FAILING_SHARE = 0.4


class Baseline:
    """Tells regressions from the bugs that an earlier build has too."""

    def __init__(self, config: Config, specs: Iterable[BackendSpec], sandboxes: Sandboxes) -> None:
        """Raises UsageError unless the baseline has each of the compilers, and they work."""
        self._python, self._sandboxes = interpreter("`baseline=`", config.fuzz.baseline), sandboxes
        for spec in specs:
            sandboxes.close_all_but(spec.type)
            smoke_test(sandboxes.of((there := replace(spec, python=self._python),)), there)

    def _verdicts(self, spec: BackendSpec, folder: Path, count: int) -> Iterable[Verdict]:
        executor, cases = self._sandboxes.for_any_options(spec), stored_sequence(folder)
        return (executor.run_in_turn(spec, cases).verdict for _ in range(count))

    def compare(self, folder: Path, finding: Finding) -> None:
        """Record in the finding, and in its `issue.md`, whether it is a regression."""
        stored = stored_backend(folder)
        assert stored
        self._sandboxes.close_all_but(stored.type)
        before = replace(stored, python=self._python)
        # Both run behind a pipe, since a fault of memory may show in one kind of process alone.
        now = replace(stored, python=stored.python or sys.executable)
        count = _FLAKY_TRIES if finding.flaky else _TRIES
        passes = all(verdict is Verdict.PASS for verdict in self._verdicts(before, folder, count))
        failures = sum(v.is_bug for v in self._verdicts(now, folder, count if passes else 0))
        finding.regression = failures >= _LEAST_FAILING_SHARE * count
        finding.baseline = self._sandboxes.for_any_options(before).version(before)
        line = f"This is a regression: it passes on {finding.backend} {finding.baseline}."
        with_builds(folder, "Regression", [line] if finding.regression else [])


class Bisection(NamedTuple):
    # Each is a build as it was given, or None.
    first_bad: str | None
    last_good: str | None
    # By build, in the order in which they were tried.
    tried: dict[str, Rechecked]


def _search(builds: Sequence[str], attempt: Callable[[str], Rechecked]) -> Bisection:
    """Find where the builds turn from good to bad. One that cannot run the model is left out."""
    good, bad, left, tried = None, None, list(builds), {}
    while left:
        middle = len(left) // 2
        result = tried[left[middle]] = attempt(left[middle])
        if result.status is Status.UNSUPPORTED:
            del left[middle]
        elif result.status is Status.LIVE:
            bad, left = left[middle], left[:middle]
        else:
            good, left = left[middle], left[middle + 1 :]
    return Bisection(bad, good, tried)


def bisect(
    config: Config,
    folder: Path,
    builds: Sequence[str],
    on_result: Callable[[str, Rechecked], None],
) -> Bisection:
    """Find the first build, of some from oldest to newest, that has the folder's finding.

    The answer goes into its `issue.md` too.
    """
    finding = read_finding(folder / FINDING)
    pythons = {build: interpreter("`builds=`", build) for build in builds}
    if not builds:
        raise UsageError("name the builds from oldest to newest, as in `builds=[v1,v2,v3]`")
    if (spec := spec_for_recheck(config, folder, finding.backend)) is None:
        raise UsageError(f"{folder} is a finding of {finding.backend}, not {config.backend.type}")

    def attempt(build: str) -> Rechecked:
        there = replace(spec, python=pythons[build])
        with Sandboxes(config, timeout_factor=1) as sandboxes:
            on_result(build, result := recheck(sandboxes.of((there,)), there, folder, finding))
        return result

    found = _search(list(pythons), attempt)
    ends = (
        (f"The {'first' if found.last_good else 'oldest tried'} bad build", found.first_bad),
        (f"The {'last' if found.first_bad else 'newest tried'} good build", found.last_good),
    )
    lines = [
        f"{words} is {finding.backend} {found.tried[build].version}, number "
        f"{builds.index(build) + 1} of {len(builds)}."
        for words, build in ends
        if build
    ]
    with_builds(folder, "Builds", lines)
    return found
