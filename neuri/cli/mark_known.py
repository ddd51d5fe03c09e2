"""Mark findings as known bugs, with a file for each in patches/."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import re

from msgspec.structs import asdict, replace

from neuri.cli.config import settings
from neuri.cli.config.hydra_app import OK, Command, launch
from neuri.cli.config.schema import REPORT_ROOT, Config, FuzzKeys
from neuri.cli.output.console import say
from neuri.errors import UsageError, unknown
from neuri.report.atomic_dir import finding_folders
from neuri.report.finding import FINDING, read_finding
from neuri.report.known_bugs import KnownBug, onwards_from, read_known
from neuri.report.publish import is_report, refresh


def _folder(text: str, root: Path) -> Path:
    """Find a finding's folder from its path, a file in it, or its ID."""
    given = settings.path(text)
    for folder in (given, given.parent if given.is_file() else given, root / "findings" / text):
        if (folder / FINDING).is_file():
            return folder.resolve()
    if names := [folder.name for folder in finding_folders(root)]:
        raise unknown("finding", given.name, names)
    raise UsageError(f"there is no finding at {given}")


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
    root = settings.root(config)
    folders = [_folder(str(text), root) for text in settings.listed(config.model.path)]
    if not folders:
        raise UsageError("name a finding, as in model.path=fuzz_report/findings/ID")
    for path, bug in [_marked(config, folder) for folder in folders]:
        bug.save(path)
        say(f"Wrote {path}: known in {bug.backend} {bug.versions or 'at any version'}.")
    known = settings.known_bugs(config)
    for report in {folder.parents[1] for folder in folders if folder.parent.name == "findings"}:
        if is_report(report):
            refresh(report, known)
    return OK


COMMAND = Command("mark_known", run, Config(fuzz=FuzzKeys(root=REPORT_ROOT)), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
