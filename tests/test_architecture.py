"""A format, an oracle or a back end is added in one place, and nothing else knows its name."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from neuri.backends.registry import BUILT_IN, find
from neuri.formats import registry
from tests.helpers import ROOT, findings, read

TOY = f"backend.type={ROOT / 'tests' / 'toy.py'}"
BRIEFLY = ("fuzz.seed=0", "fuzz.max_tests=30", "mgen.max_nodes=4", "fuzz.fail_on_finding=true")


@pytest.fixture(autouse=True)
def _forget_the_toy():
    yield
    registry.FORMATS.pop("toy", None)
    find.cache_clear()


def test_toy_format_and_oracle_go_through_every_stage(cli, monkeypatch):
    assert cli("fuzz", TOY, *BRIEFLY).code == 1
    (finding,) = findings()
    folder = Path("fuzz_report/findings", finding["id"])
    assert (finding["ops"], finding["script"]) == (["Sqrt"], "reproduces")
    assert read(folder / "graph.json")["oracle"] == "toy"
    assert read(folder / "model.toy")[1] == [["sqrt", ["x0"], "v0"]]
    assert "# Computed by the toy oracle." in (folder / "repro.py").read_text()
    assert cli("model_reduce", TOY, f"model.path={folder}").code == 0
    assert read("neuri_reduced/finding.json")["id"] == finding["id"]
    assert cli("recheck", TOY).out.startswith("live")

    # The intervals would still object to this error, and the toy oracle does not.
    monkeypatch.setenv("TOY_DIGITS", "3")
    assert cli("recheck", TOY).out.startswith("fixed")
    assert "agrees with the toy oracle" in cli("model_exec", TOY, f"model.path={folder}").out
    assert subprocess.run([sys.executable, folder / "repro.py"]).returncode == 0
    assert cli("fuzz", TOY, *BRIEFLY, "fuzz.root=other").code == 0


def test_toy_format_is_generated(cli):
    assert cli("model_gen", TOY, "model.type=toy", "mgen.seed=0").code == 0
    assert len(read("neuri_output/model.toy")[1]) == 5


@pytest.mark.parametrize("failure", ["TOY_CRASH", "TOY_WRONG"])
def test_invalid_model_is_no_compilers_bug_however_it_fails(cli, monkeypatch, failure):
    monkeypatch.setenv("TOY_INVALID", "1")
    monkeypatch.setenv(failure, "1")
    done = cli("fuzz", TOY, *BRIEFLY)
    assert (done.code, findings(), "the toy checker refuses it" in done.out) == (0, [], True)
    assert read("fuzz_report/summary.json")["verdicts"]["invalid"] > 0


def test_unknown_format_is_an_error(cli):
    text = (ROOT / "tests" / "toy.py").read_text().replace('("toy",)', '("jax",)')
    Path("other.py").write_text(text)
    done = cli("fuzz", "backend.type=other.py", *BRIEFLY)
    assert (done.code, "unknown model type of toy 'jax'" in done.err) == (2, True)


def test_no_code_compares_with_the_name_of_a_format_or_back_end():
    names, found = {*BUILT_IN, *registry.FORMATS}, []
    for path in ROOT.glob("neuri/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare):
                constants = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
                found += [f"{path.name}: {ast.unparse(node)}" for _ in constants & names]
    assert found == []
