"""What a plug-in can say about its compiler."""

import os
import sys
from pathlib import Path

import pytest

from tests.helpers import SAFE, case_of, findings, read, saved

CASE = case_of("(float[2] x) => (float[2] y) { y = Tanh(x) }", x=[1, 2])
PLUG_IN = """\
import subprocess, sys
from neuri.backends.base import Backend, Gap, SetupError
from beside import evaluator


class PanicException(BaseException):
    pass


class Mine(Backend):
    name, levels = "mine", ("plain", "fast")
    {member}

    def load(self):
        import onnx.reference

        return "1"

    def compile(self, model, level, enter):
        if b"Tanh" in model:
            {statement}
        return evaluator(model)


BACKEND = Mine
"""
BESIDE = """\
def evaluator(model):
    from onnx.reference import ReferenceEvaluator

    return lambda inputs: ReferenceEvaluator(model).run(None, inputs)
"""
CHILD = "import os, sys; print('Assertion `rank > 0` failed', file=sys.stderr); os.abort()"


@pytest.fixture
def plug_in(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(statement, member=""):
        (folder := Path("plug-in").absolute()).mkdir()
        (folder / "mine.py").write_text(PLUG_IN.format(statement=statement, member=member))
        (folder / "beside.py").write_text(BESIDE)
        return f"backend.type={folder / 'mine.py'}"

    yield write
    sys.modules.pop("beside", None)


def finding_of(cli, *keys):
    assert cli("model_exec", saved("case", CASE), *keys, "cmp.save=found").code == 1
    return read("found/finding.json")


@pytest.mark.parametrize("python", [(), (f"backend.python={sys.executable}",)])
def test_crash_of_a_child_compiler_is_a_crash(cli, plug_in, python):
    run = f"subprocess.run([sys.executable, '-c', {CHILD!r}], check=True, capture_output=True)"
    finding = finding_of(cli, plug_in(run), *python)
    assert (finding["symptom"], finding["script"]) == ("crash", "reproduces")
    assert "SIGABRT: Assertion `rank > 0` failed" in finding["title"]


def test_panic_is_an_error_with_its_first_line(cli, plug_in):
    finding = finding_of(cli, plug_in("raise PanicException('index out of bounds')"))
    assert (finding["script"], "index out of bounds" in finding["title"]) == ("reproduces", True)


def test_abort_keeps_the_first_line_of_a_long_panic(cli, plug_in):
    text = "panicked at src/fuse.rs:7:1:\\nno such axis\\n" + "frame\\n" * 200
    statement = f"import os; os.write(2, b'{text}'); os.abort()"
    assert "no such axis" in finding_of(cli, plug_in(statement))["title"]


@pytest.mark.parametrize(("member", "code"), [("", 1), ("refuses_when_optimised = True", 3)])
def test_refusal_above_the_first_level(cli, plug_in, member, code):
    backend = plug_in("if level == 'fast': raise NotImplementedError('no fast Tanh')", member)
    assert cli("model_exec", saved("case", CASE), backend).code == code


def test_stage_with_a_front_ends_name_still_gets_its_level(cli, plug_in):
    backend = plug_in("enter('convert'); assert level == 'plain', 'bad fusion'")
    assert finding_of(cli, backend)["levels"] == {"plain": "pass", "fast": "error"}


def test_missing_device_gives_exit_2(cli, plug_in):
    done = cli("fuzz", plug_in("raise SetupError('the board is off')"), *SAFE, "fuzz.max_tests=20")
    assert (done.code, "mine: the board is off" in done.err, findings()) == (2, True, [])


def test_declared_gap_is_never_drawn(cli, plug_in):
    member = "declared_gaps = lambda self, operators: [Gap('Tanh')]"
    assert cli("fuzz", plug_in("assert False", member), *SAFE, "fuzz.max_tests=30").code == 0
    assert read("fuzz_report/summary.json")["verdicts"]["pass"] == 30


@pytest.mark.parametrize(("keys", "opsets"), [((), {28, 29}), (("mgen.opset=13",), {13})])
def test_opset_older_than_the_oldest_is_drawn_only_when_named(cli, plug_in, keys, opsets):
    backend, saving = plug_in("pass", "oldest_opset = 28"), "fuzz.save_test=tests"
    cli("fuzz", backend, *SAFE, *keys, saving, "fuzz.max_tests=20", "fuzz.seed=1")
    assert {read(path)["opset"] for path in Path("tests").glob("*/graph.json")} == opsets


def test_quick_stage_finds_a_gap_before_a_test_meets_it(cli, plug_in):
    backend = plug_in("enter('parse'); raise NotImplementedError('Tanh')", "quick_stage = 'parse'")
    keys = "mgen.max_nodes=1", "fuzz.max_tests=1", "fuzz.seed=1"
    assert cli("fuzz", backend, *SAFE, *keys).code == 0
    assert read("fuzz_report/summary.json")["verdicts"]["pass"] == 1
    (cache,) = Path(os.environ["XDG_CACHE_HOME"]).glob("neuri/mine-*.json")
    assert [gap["op"] for gap in read(cache)["gaps"]] == ["core.Tanh"]


def test_slow_back_end_spends_its_tests_on_what_its_quick_stage_shows(cli, plug_in):
    """A fifth of the graphs have a Tanh. Two tests find its fault, and no more meet it."""
    members = "quick_stage, input_sets = 'parse', 2"
    backend = plug_in("enter('parse'); raise RuntimeError('bad Tanh')", members)
    keys = "mgen.max_nodes=1", "mgen.motifs=false", "fuzz.seed=1"
    for tests, errors in ((2, 2), (20, 4)):
        assert cli("fuzz", backend, *SAFE, *keys, f"fuzz.max_tests={tests}").code == 0
        assert read("fuzz_report/summary.json")["verdicts"]["error"] <= errors
        assert [finding["ops"] for finding in findings()] == [["Tanh"]]
