"""A mistake in a back end's own code is not its compiler's bug."""

import sys
from pathlib import Path

import pytest

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create, find
from neuri.backends.tvm.build_script import BuildScript
from neuri.execution.job import Job
from neuri.execution.runner import Runner
from neuri.execution.sandbox.shared_state import SharedState
from neuri.oracles.verdict import Verdict
from tests.helpers import SAFE, case_of, findings, saved

CASE = case_of("(float[2] x) => (float[2] y) { y = Tanh(x) }", x=[1, 2])
PLUG_IN = """\
import os, zlib
import numpy as np
from neuri.backends.onnxruntime import OnnxRuntime


class Mine(OnnxRuntime):
    name = "mine"

    def compile(self, model, level, enter):
        run = super().compile(model, level, enter)
        if b"Tanh" in model:
            {statement}
        return run

    {method}


BACKEND = Mine
"""


@pytest.fixture(autouse=True)
def _forget_plug_ins():
    yield
    find.cache_clear()


def plug_in(statement, method=""):
    path = Path("mine.py").absolute()
    path.write_text(PLUG_IN.format(statement=statement, method=method))
    return str(path)


def outcome_on(name, **spec):
    backend = create(BackendSpec(name, **spec))
    backend.load()
    return Runner(backend, SharedState()).run(Job.of(CASE, backend))


@pytest.mark.parametrize(
    ("statement", "line"),
    [
        ("modle", 12),
        ("self.optoins", 12),
        ("np.flaot32", 12),
        ("self.options['missing']", 12),
        ("os.environ['NO_SUCH_VARIABLE']", 12),
        ("int(level)", 12),
        ("super().compile(model)", 12),
        ("return lambda inputs: run(input_s)", 12),
        ("return lambda: run({})", 9),
        ("return lambda inputs: None", 9),
        ("return None", 9),
    ],
)
def test_mistake_is_the_plug_ins(statement, line):
    outcome = outcome_on(path := plug_in(statement))
    assert outcome.verdict is Verdict.INVALID
    assert f"plug-in mine is at fault, not its compiler: {path}, line {line}: " in outcome.message


@pytest.mark.parametrize(
    "statement",
    [
        "raise KeyError('from the compiler')",
        "raise TypeError('f() takes 1 positional argument')",
        "assert not run",
        "super().compile(b'damaged', level, enter)",
        "return lambda inputs: run({})",
        # These are native, so the plug-in's frame is the innermost.
        "zlib.decompress(model)",
        "np.zeros(2).reshape(3)",
        "exec(compile('[][0]', 'model.py', 'exec'))",
    ],
)
def test_failure_that_is_passed_on_is_the_compilers(statement):
    assert outcome_on(plug_in(statement)).verdict is Verdict.ERROR


@pytest.mark.parametrize(
    "method",
    [
        "def unsupported(self, stage, error): return error.code == 3",
        "def unsupported(self, error): return False",
        "def gist(self, message): return message.splitlines()[7]",
    ],
)
def test_mistake_in_reading_an_error_is_the_plug_ins(method):
    outcome = outcome_on(path := plug_in("raise RuntimeError('no')", method))
    assert (outcome.verdict, f"{path}, line 15: " in outcome.message) == (Verdict.INVALID, True)


def test_failed_look_up_may_state_a_gap():
    method = "def unsupported(self, stage, error): return isinstance(error, KeyError)"
    assert outcome_on(plug_in("{}['Tanh']", method)).verdict is Verdict.UNSUPPORTED


def test_mistake_in_the_lines_for_tvm_is_ours(monkeypatch):
    monkeypatch.setattr(BuildScript, "load_lines", lambda self: ["machine = relax.VirtualMashine"])
    outcome = outcome_on("tvm", optmax=False)
    assert (outcome.verdict, "neuri's code for tvm" in outcome.message) == (Verdict.INVALID, True)


def test_mistake_in_another_environment_is_no_bug(cli):
    keys = (f"backend.type={plug_in('modle')}", f"backend.python={sys.executable}")
    done = cli("model_exec", saved("model", CASE), *keys)
    assert (done.code, "mine.py, line 12: NameError" in done.err) == (2, True)


def test_campaign_files_no_finding(cli):
    keys = (*SAFE, "mgen.max_nodes=2", "fuzz.max_tests=12", "fuzz.fail_on_finding=true")
    done = cli("fuzz", f"backend.type={plug_in('modle')}", *keys, "fuzz.seed=0")
    assert (done.code, findings(), "mine.py, line 12" in done.out) == (0, [], True)
