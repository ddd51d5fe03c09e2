"""Replay a report folder on today's compiler, and say which findings are fixed and which live."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import contextlib
from collections import Counter

from neuri.api.replay import spec_for_recheck
from neuri.api.sandboxes import Sandboxes
from neuri.cli.hydra_app import BUG, OK, USAGE, Command, launch
from neuri.cli.output.console import plural, say, shorten, warn
from neuri.config import settings
from neuri.config.schema import REPORT_ROOT, Config, FuzzKeys
from neuri.errors import UsageError
from neuri.report.atomic_dir import finding_folders
from neuri.report.finding import FINDING, read_finding
from neuri.report.junit import of_a_recheck, write_junit
from neuri.report.known_bugs import KnownBugs
from neuri.report.publish import is_report, refresh
from neuri.report.recheck import RECHECK, Rechecked, RecheckFile, Status, recheck
from neuri.util.atomic_write import write_json


def _one(config: Config, folder: Path, sandboxes: Sandboxes, known: KnownBugs) -> Rechecked | None:
    backend = ""
    try:
        finding = read_finding(folder / FINDING)
        backend = finding.backend
        if (spec := spec_for_recheck(config, folder, backend)) is None:
            return None
        sandboxes.close_all_but(spec.type)
        executor = sandboxes.of((spec,))
        known.label(finding, executor.version(spec))
        return recheck(executor, spec, folder, finding)
    except UsageError as error:
        return Rechecked(folder.name, backend, Status.UNCHECKED, detail=str(error))


def _record(config: Config, root: Path, results: list[Rechecked], known: KnownBugs) -> None:
    settings.write_json_if_asked(config, {"findings": results})
    if config.out.junit is not None:
        cases = list(map(of_a_recheck, results))
        write_junit(settings.path(config.out.junit), "neuri recheck", cases)
    if is_report(root):
        try:
            write_json(root / RECHECK, RecheckFile(findings=results))
            with contextlib.suppress(UsageError):
                refresh(root, known)
        except OSError as error:
            warn(f"warning: the page in {root} is left as it was: {error.strerror}")


def run(config: Config) -> int:
    root, known = settings.root(config), settings.known_bugs(config)
    folders, results = finding_folders(root), []
    if not folders and not is_report(root):
        raise UsageError(f"{root} is not a report folder; name one with fuzz.root")
    with Sandboxes(config, timeout_factor=1) as sandboxes:
        for folder in folders:
            if result := _one(config, folder, sandboxes, known):
                results.append(result)
                note = "known" if result.known else result.grade
                say(f"{result.status:<12}{result.id}{f' ({note})' if note else ''}")
                if result.detail:
                    say(f"{'':<14}{shorten(result.detail, 200)}")
    if folders and not results:
        raise UsageError(f"{root} has no finding of {config.backend.type}")
    counts = Counter(result.status for result in results)
    builds = sorted({f"{result.backend} {result.version}" for result in results if result.version})
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    on = f" on {' and '.join(builds)}" if builds else ""
    say(f"Rechecked {plural(len(results), 'finding')}{on}{f': {tally}' if results else ''}.")
    _record(config, root, results, known)
    if counts[Status.UNCHECKED]:
        reason = next(result.detail for result in results if result.status == Status.UNCHECKED)
        warn(f"error: {plural(counts[Status.UNCHECKED], 'finding')} could not be checked: {reason}")
    lives = any(result.fails_a_job for result in results)
    if lives and config.fuzz.fail_on_finding:
        return BUG
    return USAGE if counts[Status.UNCHECKED] else OK


COMMAND = Command("recheck", run, Config(fuzz=FuzzKeys(root=REPORT_ROOT)), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
