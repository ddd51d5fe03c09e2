"""Harvesting `op_db` in a sandbox, and its cache."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import methodcaller
from types import SimpleNamespace

import pytest

from neuri.abstract.expression import is_safe
from neuri.abstract.source import Source
from neuri.backends.base import BackendSpec
from neuri.backends.torch_calls.printing import evaluate
from neuri.backends.torch_calls.tensors import rebuilt
from neuri.errors import UsageError
from neuri.execution import tasks
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox
from neuri.generators.programs.database import load_database
from neuri.support import op_db
from neuri.support.cache import cache_folder

pytest.importorskip("torch")
pytest.importorskip("expecttest")
EAGER = BackendSpec("torch_eager", format="torch")
# It harvests two real entries that need no import of op_db, around those named in a file.
PLANTED = """
import os, pathlib, sys, time
from neuri.backends.torch_eager import TorchEager

class Planted(TorchEager):
    def op_db_names(self):
        faults = pathlib.Path({faults!r}).read_text().split()
        if "import" in faults:
            sys.modules["expecttest"] = None
            return super().op_db_names()
        return ["_foreach_abs", *faults, "_foreach_add_"]

    def op_db_entry(self, name):
        faults = dict(crash=os.abort, hang=lambda: time.sleep(99), error=lambda: 1 / 0)
        return faults[name]() if name in faults else super().op_db_entry(name)

BACKEND = Planted
"""
BOTH = ("_foreach_abs", "_foreach_add_")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    (folder / "planted.py").write_text(PLANTED.format(faults=str(folder / "faults")))
    spec = replace(EAGER, type=str(folder / "planted.py"))
    with Sandbox([spec], 60) as sandbox:
        yield SimpleNamespace(executor=Executor(sandbox), spec=spec, faults=folder / "faults")


@pytest.fixture
def planted(shared, tmp_path, monkeypatch):
    shared.faults.write_text("")
    monkeypatch.setattr(shared.executor.sandbox, "scratch", str(tmp_path))
    return shared


def is_imported(state, name):
    state.emit(name in sys.modules)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_most_of_op_db_is_harvested(planted):
    database = load_database(op_db.harvest(planted.executor, EAGER))
    assert sum(not name.startswith("_foreach_") for name in database.names) >= 600
    assert not {"empty_like", "randn", "nn.functional.dropout", "_chunk_cat"} & {*database.names}
    assert {"_foreach_add_", "nn.functional.scaled_dot_product_attention"} <= {*database.names}
    assert database.functions["nn.functional.pad.reflect"] == "torch.nn.functional.pad"
    add = database["add"]
    assert (add.in_place, add.has_out, "float32" in add.backward_dtypes) == ("add_", True, True)
    assert {sample.dtype for sample in add.samples} == {"float32", "int64", "bool", "complex64"}
    for name in database.names:
        sample = database[name].samples[0]
        assert is_safe(sample.expression)
        evaluate(sample.expression, [rebuilt(tensor) for tensor in sample.tensors])
    # Its import changes PyTorch's settings.
    later = planted.executor.sandbox.run(is_imported, "torch.testing._internal.common_utils")
    assert later.events == [False]


def test_entry_that_crashes_hangs_or_raises_is_skipped(planted, monkeypatch, caplog):
    planted.faults.write_text("crash hang error")
    monkeypatch.setattr(op_db, "_ENTRY_TIMEOUT", 3.0)
    assert load_database(op_db.harvest(planted.executor, planted.spec)).names == BOTH
    assert not caplog.records


def test_missing_package_is_named(planted):
    planted.faults.write_text("import")
    with pytest.raises(UsageError, match="pip install expecttest"):
        op_db.harvest(planted.executor, planted.spec)


def test_two_workers_harvest_once(planted, monkeypatch):
    harvests, entries = [], op_db._entries
    monkeypatch.setattr(op_db, "_entries", lambda *args: harvests.append(1) or entries(*args))
    planted.executor.version(planted.spec)
    with ThreadPoolExecutor() as pool:
        paths = set(pool.map(op_db.harvest, [planted.executor] * 2, [planted.spec] * 2))
    assert (len(paths), len(harvests)) == (1, 1)


def test_damaged_cache_is_made_again_the_same(planted, caplog):
    path = op_db.harvest(planted.executor, planted.spec)
    data = path.read_bytes()
    path.write_bytes(data[:500] + bytes([data[500] ^ 1]) + data[501:])
    assert op_db.harvest(planted.executor, planted.spec).read_bytes() == data
    assert "is damaged" in caplog.text


def test_unwritable_cache_is_done_without(planted, caplog):
    cache_folder().write_text("")
    path = op_db.harvest(planted.executor, planted.spec)
    assert load_database(path).names == BOTH
    assert op_db.harvest(planted.executor, planted.spec) == path
    assert caplog.text.count("cannot be cached") == 1


def test_another_environment_harvests_and_traces(planted, monkeypatch):
    remote = replace(planted.spec, python=sys.executable)
    monkeypatch.setattr(planted.executor, "version", lambda spec: "other")
    assert load_database(op_db.harvest(planted.executor, remote)).names == BOTH
    source = Source("import torch\nfn = torch.neg\ninputs = lambda: (torch.ones(2),)", {}, {})
    request = (remote, methodcaller("trace", source), "")
    (traced,) = planted.executor.sandbox.run(tasks.call_method, request).events
    assert [call.expression for call in traced.calls] == ["torch.neg(_0)"]
