"""Write a report folder's index.html afresh, and list its findings."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from neuri.cli import options
from neuri.cli.console import plural, say, warn
from neuri.cli.launch import OK, USAGE, Command, launch
from neuri.cli.listing import print_findings
from neuri.cli.schema import REPORT_ROOT, Config, FuzzKeys
from neuri.fuzzer.finding import ranked
from neuri.fuzzer.page import Page
from neuri.fuzzer.report import refresh


def run(config: Config) -> int:
    root = options.root(config)
    findings, problems = refresh(root, options.known_bugs(config))
    say(f"{root} holds {plural(len(findings), 'finding')}.")
    print_findings(findings, {name: finding["hits"] for name, finding in findings.items()})
    say(f"Open {Page(root).path}.")
    options.write_json_if_asked(config, {"findings": [finding for _, finding in ranked(findings)]})
    for problem in problems:
        warn(f"error: {problem}")
    return USAGE if problems else OK


COMMAND = Command("report", run, Config(fuzz=FuzzKeys(root=REPORT_ROOT)), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
