"""Check that each back end works here and that a planted fault is caught, and say what to fix."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import dataclasses
import importlib.metadata
import platform
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from neuri import __version__
from neuri.backends.registry import BUILT_IN, compilers, find
from neuri.cli.hydra_app import OK, USAGE, Command, launch
from neuri.cli.output.console import print_table, say, warn
from neuri.config import settings
from neuri.config.backends import backend_specs
from neuri.config.schema import Config
from neuri.config.workers import cores, sandbox_for
from neuri.errors import UsageError
from neuri.support import self_test
from neuri.support.cache import cache_folder
from neuri.support.self_test import SelfTest, run_self_test


class _Extra(NamedTuple):
    name: str
    purpose: str
    # Its version or place, or empty if it is missing.
    found: str
    fix: str


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _writable(folder: Path) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"neuri")
    except OSError:
        return ""
    return str(folder)


def _extras() -> list[_Extra]:
    folder, dask = cache_folder(), _version_of("distributed")
    fix = f"make {folder} writable, or set XDG_CACHE_HOME"
    return [
        _Extra("Graphviz", "debug.viz", shutil.which("dot") or "", "apt install graphviz"),
        _Extra("Dask", "fuzz.cluster", dask, "pip install 'neuri-fuzz[cluster]'"),
        _Extra("cache", "learnt gaps", _writable(folder), fix),
    ]


def _checked(config: Config, name: str) -> SelfTest | None:
    """Run the self-test. Return None for a back end that lacks the target and was not named."""
    keys = dataclasses.replace(config.backend, type=name)
    try:
        if not config.backend.type and keys.target == "cuda" and "cuda" not in find(name).targets:
            return None
        spec = backend_specs(dataclasses.replace(config, backend=keys))[0]
    except UsageError as error:
        if config.backend.type or name in BUILT_IN:
            raise
        return SelfTest(name, problem=str(error), fix="repair or uninstall the plug-in")
    return run_self_test(spec, lambda one: sandbox_for(config, [one]))


def _print(results: list[SelfTest], extras: list[_Extra]) -> None:
    ran, caught = {True: "yes", False: "NO", None: ""}, {True: "caught", False: "MISSED", None: ""}
    rows = []
    for c in results:
        faults = caught[c.catches_wrong_result], caught[c.catches_crash]
        rows.append((c.backend, c.status, c.version, ran[c.runs], *faults))
    headings = ("back end", "status", "version", "runs a model", "planted error", "planted crash")
    print_table(headings, rows)
    found = [(e.name, e.purpose, e.found or "missing") for e in extras]
    print_table(("also", "for", "found"), found)
    problems = [(c.backend, c.problem, c.fix) for c in results if c.status != self_test.OK]
    problems += [(e.name, "missing", e.fix) for e in extras if not e.found]
    for name, problem, fix in problems:
        say(f"{name}: {problem.removeprefix(f'{name} ')}")
        if fix:
            say(f"  fix: {fix}")


def run(config: Config) -> int:
    names = [config.backend.type] if config.backend.type else compilers()
    if config.backend.options and not config.backend.type:
        raise UsageError("backend.options needs a backend.type")
    say(f"neuri {__version__} on Python {platform.python_version()}, with {cores()} cores")
    with ThreadPoolExecutor(settings.positive("fuzz.jobs", config.fuzz.jobs) or cores()) as threads:
        results = list(filter(None, threads.map(lambda name: _checked(config, name), names)))
    _print(results, extras := _extras())
    document = {"backends": list(map(dataclasses.asdict, results))}
    settings.write_json_if_asked(config, document | {"extras": [e._asdict() for e in extras]})
    working = [c.backend for c in results if c.status == self_test.OK]
    if broken := [c.backend for c in results if c.status == self_test.BROKEN or not working]:
        warn(f"error: {', '.join(broken)} cannot be fuzzed here")
        return USAGE
    say(f"Ready to fuzz {', '.join(working)}.")
    return OK


COMMAND = Command("doctor", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
