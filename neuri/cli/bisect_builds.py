"""Find the first of several builds of a compiler that has a finding, and the last that has not."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from neuri.api.builds import Bisection, bisect
from neuri.cli.hydra_app import OK, Command, launch
from neuri.cli.output.console import say, shorten
from neuri.config import settings
from neuri.config.schema import REPORT_ROOT, Config, FuzzKeys
from neuri.config.values import names
from neuri.errors import UsageError
from neuri.report.atomic_dir import finding_named
from neuri.report.publish import refresh_around
from neuri.report.recheck import Rechecked, Status

_WORDS = {Status.LIVE: "bad", Status.UNSUPPORTED: "skipped"}


def _show(build: str, result: Rechecked) -> None:
    word = _WORDS.get(result.status, "good")
    say(f"{word:<9}{build} ({result.backend} {result.version})")
    if word != "good":
        say(f"{'':<11}{shorten(result.detail, 200)}")


def _conclude(found: Bisection) -> None:
    def named(build: str) -> str:
        return f"{build} ({found.tried[build].version})"

    if found.first_bad and found.last_good:
        say(f"The first bad build is {named(found.first_bad)}.")
        say(f"The last good build is {named(found.last_good)}.")
    elif found.first_bad:
        say(f"It is there in {named(found.first_bad)}, the oldest build that can run the model.")
    elif found.last_good:
        say(
            f"It is not there in {named(found.last_good)}, the newest build that can run the model."
        )
    else:
        raise UsageError("none of the builds can run the model")


def run(config: Config) -> int:
    if len(given := names(config.model.path)) != 1:
        raise UsageError("name one finding, as in model.path=fuzz_report/findings/ID")
    folder = finding_named(settings.path(given[0]), settings.root(config))
    found = bisect(config, folder, names(config.bisect.builds), _show)
    tried = [
        {"build": build, "version": result.version, "result": _WORDS.get(result.status, "good")}
        for build, result in found.tried.items()
    ]
    answer = {"first_bad": found.first_bad, "last_good": found.last_good, "tried": tried}
    settings.write_json_if_asked(config, answer)
    refresh_around([folder], settings.known_bugs(config))
    _conclude(found)
    return OK


COMMAND = Command("bisect_builds", run, Config(fuzz=FuzzKeys(root=REPORT_ROOT)), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
