"""Saving one model's failure as a finding, and saying what it is."""

from pathlib import Path

from neuri.analysis.run_model import Judgement
from neuri.api.replay import Replayed, examined
from neuri.cli.output.console import plural, say, warn
from neuri.config import settings
from neuri.config.schema import Config
from neuri.errors import UsageError
from neuri.formats.dot import INSTALL_HINT
from neuri.report.finding import ISSUE, SCRIPT
from neuri.report.finding_dir import write_finding
from neuri.triage.grade import Grade


def save_finding(config: Config, replayed: Replayed, failed: Judgement, folder: Path) -> None:
    picture = settings.picture(config)
    if folder.resolve() == replayed.loaded.file.folder.resolve():
        raise UsageError(f"cmp.save={folder} would replace the model; choose another folder")
    diagnosis, finding, note = examined(config, replayed, failed)
    if note:
        say(f"note: {note}")
    written = write_finding(folder, diagnosis, finding, picture)
    count, runs = len(finding.ops), finding.reproduced
    say(finding.title)
    say(f"  nodes:      {count} of {diagnosis.nodes_before}: {', '.join(finding.ops[:12])}")
    say(f"  failure:    {finding.summary}")
    say(f"  culprit:    {finding.culprit or 'unknown'}")
    say(f"  reproduced: {runs.failures} of {plural(runs.runs, 'time')}")
    if finding.graded is not Grade.BUG:
        say(f"  grade:      {finding.graded} {finding.link}".rstrip())
    if finding.known:
        say(f"  known:      {finding.link or 'yes'}")
    if diagnosis.out_of_time:
        say("The reduction ran out of time; `reduce_time=` gives it more.")
    say(f"Wrote {folder}: {SCRIPT} {finding.script}, and {ISSUE} is the report to file.")
    if "graph.dot" in written:
        warn(INSTALL_HINT)
