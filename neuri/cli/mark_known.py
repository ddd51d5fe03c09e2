"""Mark findings, or all of a report, as known bugs, with a file for each in patches/."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import re

from msgspec.structs import asdict, replace

from neuri.cli.hydra_app import OK, Command, launch
from neuri.cli.output.console import say, warn
from neuri.config import settings
from neuri.config.schema import Config
from neuri.errors import UsageError
from neuri.report.atomic_dir import finding_folders, finding_named
from neuri.report.finding import FINDING, read_finding
from neuri.report.known_bugs import KnownBug, onwards_from, read_known
from neuri.report.publish import is_report, refresh_around


def _of_a_report(root: Path) -> list[Path]:
    """List a report's findings, without those that have no signature yet."""
    if not is_report(root):
        raise UsageError(f"{root} is not a report folder")
    folders = [folder.resolve() for folder in finding_folders(root)]
    unfinished = [folder for folder in folders if not read_finding(folder / FINDING).finished]
    for folder in unfinished:
        warn(f"warning: {folder.name} is not fully examined yet, and is left out")
    return [folder for folder in folders if folder not in unfinished]


def _folders(config: Config) -> list[Path]:
    root, given = settings.root(config), map(settings.path, settings.listed(config.model.path))
    if config.model.path is None and config.fuzz.root is not None:
        return _of_a_report(root)
    if not config.model.path:
        raise UsageError(
            "name a finding, as in model.path=fuzz_report/findings/ID, "
            "or a whole report, as in fuzz.root=fuzz_report"
        )
    groups = [_of_a_report(at) if is_report(at) else [finding_named(at, root)] for at in given]
    return [folder for group in groups for folder in group]


def _marked(config: Config, folder: Path) -> tuple[Path, KnownBug]:
    finding, keys = read_finding(folder / FINDING), config.known
    if not finding.finished or not finding.signature:
        raise UsageError(f"{folder} is not fully examined yet; run fuzz on its folder again")
    bug = KnownBug(
        finding.backend, finding.signature, onwards_from(finding.version), "", finding.title
    )
    bug.causes = finding.causes or []
    path = settings.path(keys.folder) / (re.sub(r"[^\w-]", "_", finding.id) + ".yaml")
    if path.exists():
        earlier = read_known(path)
        if [(other.backend, other.signature) for other in earlier] != [
            (bug.backend, bug.signature)
        ]:
            raise UsageError(f"{path} is about another bug; move it or choose another known.folder")
        bug = replace(earlier[0], causes=list(dict.fromkeys([*earlier[0].causes, *bug.causes])))
    stated = {"versions": keys.versions, "link": keys.link}
    changes = {key: value for key, value in stated.items() if value is not None}
    return path, KnownBug(**{**asdict(bug), **changes})


def run(config: Config) -> int:
    if not (folders := _folders(config)):
        say("The report has no finding to mark.")
    for path, bug in [_marked(config, folder) for folder in folders]:
        bug.save(path)
        say(f"Wrote {path}: known in {bug.backend} {bug.versions or 'at any version'}.")
    refresh_around(folders, settings.known_bugs(config))
    return OK


COMMAND = Command("mark_known", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
