"""The page's charts, as coordinates."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from neuri.report.finding import Finding
from neuri.report.summary import Sample, Summary, clock
from neuri.triage.grade import Grade

# The plot's edges within a picture of 480 by 150.
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 460, 10, 126
# Speed is averaged over about so many stretches of the run.
_STRETCHES = 30


class Chart(NamedTuple):
    title: str
    line: str
    # Each label with its position.
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


def _round_up(top: float) -> float:
    """Round up to a number whose half is round too."""
    scale = 10 ** math.floor(math.log10(top))
    return next(step * scale for step in (1, 2, 4, 6, 8, 10) if step * scale >= top)


def _chart(title: str, points: list[tuple[float, float]], end: float, least: float) -> Chart:
    top = _round_up(max([least, *[value for _, value in points]]))

    def x(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * min(seconds / end, 1), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / top, 1)

    return Chart(
        title,
        " ".join(f"{x(seconds)},{y(value)}" for seconds, value in points),
        [(x(end * share), clock(end * share)) for share in (0, 0.5, 1)],
        [(y(top * share), f"{top * share:,g}") for share in (0, 0.5, 1)],
    )


def over_time(summary: Summary, findings: Mapping[str, Finding]) -> list[Chart]:
    end = summary.seconds
    if not 0 < end < math.inf:
        return []
    times = [each.found_after or 0.0 for each in findings.values() if each.graded is Grade.BUG]
    steps: list[tuple[float, float]] = [(0, 0)]
    for count, seconds in enumerate(sorted(times)):
        steps += [(seconds, count), (seconds, count + 1)]
    samples = [Sample(0, 0, 0, 0), *summary.timeline]
    samples = [*samples[: -1 : math.ceil(len(samples) / _STRETCHES)], samples[-1]]
    speeds: list[tuple[float, float]] = []
    for before, after in pairwise(samples):
        if after.seconds > before.seconds:
            speed = (after.tests - before.tests) / (after.seconds - before.seconds)
            speeds += [(before.seconds, speed), (after.seconds, speed)]
    return [
        _chart("Findings over time", [*steps, (end, steps[-1][1])], end, 2),
        _chart("Tests per second", speeds, end, 0.01),
    ]
