"""Plug-ins written for release 0.1.0, and the files that that release made with them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import FIXTURES, findings, read

PLUGIN = FIXTURES / "plugin"
ONNX_BUG, TORCH_BUG = "shaky-mismatch-Tanh-724ea6", "shaky_torch-mismatch-Tanh-8a5899"
TANH = ("mgen.include=[Tanh,Neg]", "mgen.dtype_choices=[f32]", "mgen.max_nodes=2", "fuzz.seed=1")


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    for name in ("site", "report", "unfinished", "known", "cache"):
        shutil.copytree(PLUGIN / name, name)
    monkeypatch.syspath_prepend("site")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))


@pytest.mark.parametrize("name", [ONNX_BUG, TORCH_BUG])
def test_saved_script_fails_until_the_bug_is_fixed(monkeypatch, name):
    command = [sys.executable, f"report/findings/{name}/repro.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("BUG: ")) == (1, True)
    monkeypatch.setenv("SHAKY_FIXED", "1")
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_report_and_known_bugs_are_rechecked_as_before(cli):
    before, statuses = findings("report"), read("report/recheck.json")
    assert cli("recheck", "fuzz.root=report", "known.folder=known").code == 0
    assert (findings("report"), read("report/recheck.json")) == (before, statuses)


@pytest.mark.parametrize("backend", ["shaky", "site/shaky.py"])
def test_new_hits_count_for_the_old_finding(cli, backend):
    keys = (f"backend.type={backend}", "fuzz.root=report", "known.folder=known")
    assert cli("fuzz", *keys, *TANH, "fuzz.max_tests=10").code == 0
    hits = {finding["id"]: finding["hits"] for finding in findings("report")}
    assert hits == {ONNX_BUG: read("report/summary.json")["verdicts"]["mismatch"] - 1, TORCH_BUG: 1}
    assert hits[ONNX_BUG] > 4


def test_unfinished_finding_is_finished_under_the_old_id(cli):
    keys = ("backend.type=shaky", "fuzz.root=unfinished", *TANH, "mgen.include=[Neg]")
    assert cli("fuzz", *keys, "fuzz.max_tests=1").code == 0
    (finding,) = findings("unfinished")
    assert (finding["id"], finding["script"], finding["hits"]) == (ONNX_BUG, "reproduces", 1)


def test_cache_is_taken_over(cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    (old,) = Path("cache/neuri").glob("*.json")
    gaps = read(old)["gaps"]
    keys = ("backend.type=shaky", *TANH, "mgen.include=[Abs,Neg]", "fuzz.max_tests=20")
    assert cli("fuzz", *keys).code == 0
    assert read("fuzz_report/summary.json")["verdicts"]["pass"] == 20
    (new,) = Path("cache/neuri").glob("*.json")
    assert (read(new)["gaps"], new == old) == (gaps, False)


def test_keys_that_a_user_added_to_a_finding_stay(cli):
    path = Path("report/findings", TORCH_BUG, "finding.json")
    path.write_text(json.dumps(read(path) | {"owner": {"team": "kernels"}}))
    # With no known bugs, its label changes and the file is written again.
    assert cli("report", "fuzz.root=report").code == 0
    assert (read(path)["known"], read(path)["owner"]) == (False, {"team": "kernels"})
