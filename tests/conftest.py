import importlib
import os
import random
from typing import NamedTuple

import pytest

import neuri  # noqa: F401  Switches ONNX Runtime's telemetry off before anything imports it.
from tests.cluster import Dask


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Each test starts in an empty folder, with a cold cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def warm_cache(_private_folders, tmp_path_factory, monkeypatch):
    """Share a cache with other tests, since harvesting and precompiling take half a minute."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared / "warm"))


@pytest.fixture
def cli(capsys, monkeypatch, request):
    """Run a command in this process, with seeds that repeat. Compilers still run in workers."""
    seeds = random.Random(request.node.nodeid)
    monkeypatch.setattr("neuri.config.settings.SystemRandom", lambda: seeds)
    # Tests run side by side, so a second worker is only another start-up.
    monkeypatch.setattr("neuri.config.workers.cores", lambda: 1)

    def run(name, *arguments):
        module = importlib.import_module(f"neuri.cli.{name}")
        monkeypatch.setattr("sys.argv", [name])
        code = module.launch(module.COMMAND, list(map(str, arguments)))
        return Done(code, *capsys.readouterr())

    return run


@pytest.fixture
def dask(tmp_path_factory):
    with Dask(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster
