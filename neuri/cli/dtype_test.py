"""Probe each operator and dtype on a back end, and print what it lacks and why."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import time

from neuri.backends.registry import create
from neuri.cli import options
from neuri.cli.backend_keys import backend_specs
from neuri.cli.console import say, warn
from neuri.cli.launch import OK, Command, launch
from neuri.cli.schema import Config
from neuri.cli.support_table import print_survey
from neuri.cli.workplace import workplace
from neuri.fuzzer.survey import survey

_PROGRESS_EVERY = 10.0


def run(config: Config) -> int:
    spec, last = backend_specs(config)[0], time.monotonic()
    root = None if config.fuzz.root is None else options.path(config.fuzz.root)

    def progress(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > _PROGRESS_EVERY:
            last = time.monotonic()
            warn(f"{done:,} of {total:,} probes")

    dtypes = options.dtypes(config.mgen, [spec])
    result = survey(spec, dtypes, root, workplace(config, [spec]), progress)
    backend = create(spec)
    say(backend.describe(result.version))
    print_survey(result)
    identity = {"backend": backend.name, "version": result.version, "level": backend.level}
    gaps = [gap.to_json() for gap in result.gaps]
    options.write_json_if_asked(config, {**identity, "table": result.rows, "gaps": gaps})
    return OK


COMMAND = Command("dtype_test", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
