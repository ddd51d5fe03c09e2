"""Probe each operator and dtype on a back end, and print what it lacks and why."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import time

from neuri.backends.registry import create
from neuri.cli.hydra_app import OK, Command, launch
from neuri.cli.output.console import say, warn
from neuri.cli.output.support_table import print_survey
from neuri.config import settings
from neuri.config.backends import backend_specs
from neuri.config.schema import Config
from neuri.config.workers import pool_config, timeout_of
from neuri.fuzzer.dtype_survey import survey
from neuri.fuzzer.workers.protocol import SandboxConfig

_PROGRESS_EVERY = 10.0


def run(config: Config) -> int:
    spec, last = backend_specs(config)[0], time.monotonic()
    root = None if config.fuzz.root is None else settings.path(config.fuzz.root)

    def progress(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > _PROGRESS_EVERY:
            last = time.monotonic()
            warn(f"{done:,} of {total:,} probes")

    dtypes = settings.dtypes(config.mgen, [spec])
    sandbox = SandboxConfig((spec,), timeout_of(config, [spec]))
    result = survey(sandbox, dtypes, root, pool_config(config, [spec]), progress)
    backend = create(spec)
    say(backend.describe(result.version))
    print_survey(result)
    identity = {"backend": backend.name, "version": result.version, "level": backend.level}
    settings.write_json_if_asked(config, {**identity, "table": result.rows, "gaps": result.gaps})
    return OK


COMMAND = Command("dtype_test", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
