"""Write a report folder's index.html afresh, and list its findings."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from neuri.cli.hydra_app import OK, USAGE, Command, launch
from neuri.cli.output.console import say, warn
from neuri.cli.output.findings import print_findings, tally
from neuri.config import settings
from neuri.config.schema import REPORT_ROOT, Config, FuzzKeys
from neuri.report.finding import ranked
from neuri.report.html import Page
from neuri.report.publish import refresh


def run(config: Config) -> int:
    root = settings.root(config)
    findings, problems = refresh(root, settings.known_bugs(config))
    say(f"{root} holds {tally(findings.values())}.")
    print_findings(findings, {name: finding.hits for name, finding in findings.items()})
    say(f"Open {Page(root).path}.")
    settings.write_json_if_asked(
        config, {"findings": [finding.to_json() for _, finding in ranked(findings)]}
    )
    for problem in problems:
        warn(f"error: {problem}")
    return USAGE if problems else OK


COMMAND = Command("report", run, Config(fuzz=FuzzKeys(root=REPORT_ROOT)), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
