"""What a campaign shows while it runs and when it ends."""

import contextlib
import shlex
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from neuri.cli.output.console import console, has_no_reader, invocation, plural, say, table, warn
from neuri.cli.output.findings import print_findings, tally
from neuri.cli.output.reach import conclude_reach, reach_line, reached
from neuri.formats.dot import INSTALL_HINT
from neuri.fuzzer.campaign import Campaign
from neuri.oracles.verdict import Verdict
from neuri.report.finding import Finding, ranked
from neuri.report.html import Page
from neuri.report.overview import overview
from neuri.report.summary import BackendCounts, Summary, clock
from neuri.triage.grade import Grade

_FIRST_LINE_AFTER, _LONGEST_PAUSE = 5.0, 60.0
_LIVE_FINDINGS = 8
# In a campaign over several back ends, so many bugs of each are listed at the end.
_LISTED_OF_EACH = 3


def _speed(summary: Summary) -> str:
    rate = summary.tests / max(summary.seconds, 1e-3)
    return f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.1f}/s"


def _verdicts(summary: Summary) -> str:
    counts = [(verdict, summary.verdicts[verdict]) for verdict in Verdict]
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counts if count) or "none yet"


def _has_several(campaign: Campaign) -> bool:
    return len(campaign.targets) > 1


def _title(campaign: Campaign) -> str:
    if _has_several(campaign):
        return f"{len(campaign.targets)} back ends"
    return " and ".join(
        backend.describe(version)
        for target in campaign.targets
        for backend, version in zip(target.backends, target.versions, strict=True)
    )


def _note(finding: Finding) -> str:
    if finding.graded is not Grade.BUG:
        return f" ({finding.graded})"
    return " (known)" if finding.known else ""


def _backend_table(campaign: Campaign) -> Table:
    numbers = ("tests", "unsupported", "CPU time", "passes", "bugs")
    rows = []
    for row in overview(campaign.summary, campaign.hit.values()):
        counts = f"{row.tests:,}", f"{row.unsupported_share:.0%}", clock(row.cpu_seconds)
        passes = reached(campaign.summary.backends.get(row.name, BackendCounts()))
        cells = *(counts if row.tests else [""] * 3), passes, row.bugs.total()
        rows.append((row.name, row.version, *cells))
    return table(("back end", "version", *numbers), rows, numbers)


def _panel(campaign: Campaign) -> Panel:
    summary, settings, hit = campaign.summary, campaign.settings, campaign.findings.hit
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True, min_width=9)
    grid.add_column()
    grid.add_row(
        "time",
        clock(summary.seconds) + (f" of {clock(settings.seconds)}" if settings.seconds else ""),
    )
    limit = f" of {settings.max_tests:,}" if settings.max_tests else ""
    workers = plural(len(campaign.workers), "worker")
    grid.add_row("tests", f"{summary.tests:,}{limit} at {_speed(summary)} on {workers}")
    grid.add_row("verdicts", _verdicts(summary))
    gaps = sum(len(target.support.gaps) for target in campaign.targets)
    grid.add_row(
        "operators",
        f"{len(summary.ops)} seen, {plural(gaps, 'known gap')} avoided",
    )
    for target in campaign.targets:
        if target.aim.names or (target.counts.passes and not _has_several(campaign)):
            grid.add_row("passes", Text(reach_line(target), no_wrap=True, overflow="ellipsis"))
    if campaign.last_find is None:
        grid.add_row("findings", "none yet")
    else:
        ago = clock(summary.seconds - campaign.last_find)
        text = f"{tally(campaign.hit.values())}, the last {ago} ago"
        has_bug = any(finding.is_new_bug for finding in campaign.hit.values())
        grid.add_row("findings", Text(text, "bold red" if has_bug else ""))
    content: Table | Group = grid
    if _has_several(campaign):
        grid.add_row("now on", Text(", ".join(campaign.running)))
        content = Group(grid, _backend_table(campaign))
    else:
        for name, finding in ranked(campaign.hit)[:_LIVE_FINDINGS]:
            grid.add_row("", Text(f"{hit[name]:>5} x {name}{_note(finding)}", no_wrap=True))
        if len(hit) > _LIVE_FINDINGS:
            grid.add_row("", f"and {len(hit) - _LIVE_FINDINGS} more")
    title = Text(f"neuri: {_title(campaign)}")
    return Panel(content, title=title, subtitle="Ctrl-C stops and saves")


class Screen:
    """A live panel on a terminal, and plain lines elsewhere."""

    def __init__(self) -> None:
        output = console()
        is_live = output.is_terminal and not output.is_dumb_terminal
        self._live = Live(console=output, auto_refresh=False, transient=True) if is_live else None
        self._next = -1.0
        self._announced: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, campaign: Campaign) -> None:
        """Show the campaign. A log on a full disk does not end it; a reader that has gone does."""
        with contextlib.suppress(OSError):
            self._show(campaign)
        if has_no_reader():
            raise BrokenPipeError

    def _show(self, campaign: Campaign) -> None:
        summary, settings = campaign.summary, campaign.settings
        if self._next < 0:
            say(f"Fuzzing {_title(campaign)} into {settings.root}, with fuzz.seed={settings.seed}")
            self._next = 0.0 if self._live else _FIRST_LINE_AFTER
        if self._live:
            if summary.seconds >= self._next:
                self._next = summary.seconds + 0.25
                self._live.start()
                self._live.update(_panel(campaign), refresh=True)
            return
        # With a baseline, what matters is known only at the end.
        for name in () if settings.has_baseline else sorted(campaign.hit.keys() - self._announced):
            self._announced.add(name)
            say(f"[{clock(summary.seconds)}] found {name}{_note(campaign.findings.all[name])}")
        if summary.seconds >= self._next:
            self._next += min(max(_FIRST_LINE_AFTER, summary.seconds / 10), _LONGEST_PAUSE)
            say(
                f"[{clock(summary.seconds)}] {plural(summary.tests, 'test')} "
                f"at {_speed(summary)}: {_verdicts(summary)}; "
                f"{tally(campaign.hit.values())}"
                + (
                    f"; {plural(len(campaign.workers), 'worker')}"
                    if campaign.workers.cluster
                    else ""
                )
            )


def _list_first_of_each(campaign: Campaign) -> None:
    hit = campaign.hit
    bugs = [(name, finding) for name, finding in ranked(hit) if finding.is_new_bug]
    for row in overview(campaign.summary, hit.values()):
        own = [(name, finding) for name, finding in bugs if finding.backend == row.name]
        print_findings(dict(own[:_LISTED_OF_EACH]), campaign.findings.hit)
        if own[_LISTED_OF_EACH:]:
            say(f"  and {len(own) - _LISTED_OF_EACH} more of {row.name}")
    say(f"The report has them all: {tally(hit.values())}.")


def _say_how_to_replay(campaign: Campaign, findings: dict[str, Finding]) -> None:
    first = shlex.quote(f"model.path={campaign.findings.folder / ranked(findings)[0][0]}")
    say(f"Replay one with: {invocation()} model_exec {first}")


def _list_regressions(campaign: Campaign) -> None:
    hit, folder = campaign.hit, campaign.findings.folder
    failing = {name: finding for name, finding in hit.items() if campaign.fails_a_job(finding)}
    if failing:
        say(f"{plural(len(failing), 'regression')} in {folder}:")
        print_findings(failing, campaign.findings.hit)
        _say_how_to_replay(campaign, failing)
    else:
        say("No regression was found.")
    if others := len(hit) - len(failing):
        say(f"{folder} also has {plural(others, 'other finding')}.")


def _list_findings(campaign: Campaign) -> None:
    findings, hit = campaign.findings, campaign.hit
    if hit:
        bugs = {name: finding for name, finding in hit.items() if finding.graded is Grade.BUG}
        new = sum(findings.is_new(name) and not finding.known for name, finding in bugs.items())
        known = sum(finding.known for finding in bugs.values())
        counts = f"{new} new, {known} known" if known else f"{new} new"
        if bugs:
            say(f"{plural(len(bugs), 'bug')} ({counts}) in {findings.folder}:")
        else:
            say(f"No bug was found. These are kept in {findings.folder}:")
        if _has_several(campaign):
            _list_first_of_each(campaign)
        else:
            has_two_builds = any(len(target.specs) > 1 for target in campaign.targets)
            print_findings(hit, findings.hit, has_two_builds)
        if not all(finding.finished for finding in hit.values()):
            say("The next run on this folder examines the unfinished ones first.")
        _say_how_to_replay(campaign, hit)
    elif failures := campaign.summary.failed - sum(t.beside_the_aim for t in campaign.targets):
        say(f"{plural(failures, 'test')} failed, but none could be saved.")
    else:
        say("No bug was found.")
    if earlier := len(findings.all) - len(hit):
        say(f"{findings.folder} also holds {plural(earlier, 'finding')} that this run did not hit.")


def conclude(campaign: Campaign) -> None:
    summary = campaign.summary
    say(
        f"\n{'Interrupted after' if campaign.interrupted else 'Ran'} "
        f"{plural(summary.tests, 'test')} in {summary.seconds:.1f} s ({_speed(summary)}): "
        f"{_verdicts(summary)}."
    )
    for backend in (backend for target in campaign.targets for backend in target.backends):
        if not backend.runs:
            say(f"{backend.name} only compiled the models: none was run, and no result was judged.")
    for reason, count in campaign.invalid_reasons.most_common(3):
        say(f"{plural(count, 'test')} could not be made or judged, by no fault of the compiler:")
        say(f"  {reason.strip().splitlines()[-1]}")
    for target in campaign.targets:
        conclude_reach(target, lists_unreached=not _has_several(campaign))
    was_compared = campaign.settings.has_baseline and not campaign.interrupted
    (_list_regressions if was_compared else _list_findings)(campaign)
    if _has_several(campaign):
        console().print(_backend_table(campaign))
    if campaign.skipped:
        say(f"Skipped, for the reasons above: {', '.join(campaign.skipped)}.")
    say(f"The report is {Page(campaign.settings.root).path}, and the counts are in summary.json.")
    if campaign.findings.drawn_as_source:
        warn(INSTALL_HINT)
