"""A real Dask scheduler and its workers, on loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.helpers import until

_DASK = str(Path(sys.executable).with_name("dask"))
_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Dask(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, file = Path(folder), Path(folder, "scheduler.json")
        self.scheduler = self._run(
            "scheduler", "scheduler", "--port", "0", "--scheduler-file", file
        )
        until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def _run(self, name, command, *arguments, **variables):
        (folder := self._folder / name).mkdir()
        log = self.enter_context((folder / "log").open("w"))
        process = subprocess.Popen(
            [_DASK, command, *_LOOPBACK, *arguments],
            cwd=folder,
            env=os.environ | {"XDG_CACHE_HOME": str(folder), "TMPDIR": str(folder)} | variables,
            stdout=log,
            stderr=log,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def worker(self, name, threads=1, **variables):
        arguments = self.address, "--no-nanny", "--nthreads", str(threads), "--name", name
        process = self._run(name, "worker", *arguments, **variables)
        until(lambda: "Registered to" in (self._folder / name / "log").read_text())
        return process
