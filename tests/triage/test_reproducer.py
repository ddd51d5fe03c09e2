"""The scripts of real compilers, on a model that each gets right."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from neuri.abstract.dtypes import ALL, F32
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create, find
from neuri.backends.tvm.build_script import GRAPH_REWRITES
from neuri.execution.job import Job
from neuri.execution.runner import Runner
from neuri.execution.sandbox.shared_state import SharedState
from neuri.formats.onnx.to_python import onnx_source
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.python.literals import UNPACK, literal
from neuri.ops import op_types
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Aspect, Outcome, Verdict
from neuri.triage.reproducer import reproducers
from tests.helpers import case_of, generated, plant, run_script, saved

CASE = case_of(
    "(float[2] x) => (float[2] y, bool[2] z) <float[2] c = {2, 3}> "
    "{ t = Tanh(x) y = Mul(t, c) z = Less(x, c) }",
    x=[0.5, 4],
)
NEGATION = case_of("(float[2] x) => (float[2] y) { y = Neg(x) }", x=[1, 2])
FAULTY = case_of("(float[2] x) => (float[2] y) { t = Tanh(x) y = Neg(t) }", x=[1, 2])
# It fails for ever once it has run a Tanh, or with `keeps` gives its first result again.
PLUG_IN = """
from neuri.backends.base import Script
from neuri.backends.onnxruntime import OnnxRuntime


class Stateful(OnnxRuntime):
    name, is_spoilt = "stateful", False
    defaults = {**OnnxRuntime.defaults, "keeps": False}

    def compile(self, model, level, enter):
        was_spoilt, self.is_spoilt = self.is_spoilt, self.is_spoilt or b"Tanh" in model
        if was_spoilt or self.is_spoilt:
            raise RuntimeError("spoilt")
        run, results = super().compile(model, level, enter), []
        return lambda x: results.append(run(x)) or results[0 if self.options["keeps"] else -1]

    def script(self, operators):
        lines = "assert os.sep\\nreturn ReferenceEvaluator(model).run(None, inputs)"
        return Script("from onnx.reference import ReferenceEvaluator", lines)


BACKEND = Stateful
"""


@pytest.fixture
def plug_in():
    Path("stateful.py").write_text(PLUG_IN)
    yield str(Path("stateful.py").absolute())
    find.cache_clear()


def scripts(spec, case=CASE, outcome=Outcome(Verdict.MISMATCH), earlier=()):  # noqa: B008
    expected = {name: value for name, value in evaluate(case).items() if name in case.graph.outputs}
    return reproducers(create(spec), case, outcome, expected, "a\ntitle", 30, earlier)


def run(text):
    Path("repro.py").write_text(text)
    return subprocess.run([sys.executable, "repro.py"], capture_output=True, text=True)


def written(spec, case=CASE, verdict=Verdict.MISMATCH, earlier=()):
    (text,) = scripts(spec, case, Outcome(verdict), earlier)
    Path("repro.py").write_text(text)
    return text


@pytest.mark.parametrize(
    "spec",
    [
        BackendSpec("onnxruntime", format="torch"),
        BackendSpec("tvm", options={"schedule_seed": 1, "mcpu": "host", "layout": "NHWC"}),
        BackendSpec("tvm", format="torch", options={"disabled_passes": ["FuseOps"]}),
        BackendSpec("pt2", format="torch", gradients=True, options={"level": "aot_eager"}),
        BackendSpec("torchjit", format="torch", other_example=True),
        BackendSpec("xla", format="tensorflow", optmax=False),
        BackendSpec("tflite", format="tensorflow"),
    ],
    ids=lambda spec: f"{spec.type} {spec.format}",
)
def test_script_passes_where_the_compiler_is_right(spec):
    # An earlier model's exception is ignored, so this one's lines are run bare.
    text = written(spec, earlier=[NEGATION] if spec.type in ("torchjit", "xla") else ())
    Path("repro.py").write_text(text.replace("suppress(Exception)", "suppress()"))
    done = run_script("repro.py")
    assert (done.returncode, "actual z" in done.stdout) == (0, True), done


@pytest.mark.parametrize("verdict", [Verdict.MISMATCH, Verdict.CRASH])
def test_script_tells_a_small_error_from_rounding(verdict):
    text = written(BackendSpec("onnxruntime"), verdict=verdict)
    assert run_script("repro.py").returncode == 0
    Path("repro.py").write_text(text.replace("{2.0, 3.0}", "{2.001, 3.0}"))
    done = run_script("repro.py")
    assert (done.returncode, done.stderr) == (1, "BUG: y has wrong values\n")
    assert "expected y" in done.stdout and "actual y" in done.stdout


@pytest.mark.parametrize("name", ["If", "Loop", "ConstantOfShape"])
def test_script_builds_subgraphs_and_tensor_attributes(name):
    tests = generated(20, max_nodes=2, include=(name, "Neg"), dtype_choices=(F32,), dynamic_share=1)
    written(BackendSpec("onnxruntime"), next(t.case for t in tests if name in op_types(t.case)))
    assert run_script("repro.py").returncode == 0


def test_operand_beside_dequantised_weights_stays_a_float(cli):
    case = case_of(
        "(float[7] x) => (float[1] y) <uint8[7,1] q = {1, 2, 3, 4, 5, 6, 7}, float s = {1}> "
        "{ w = DequantizeLinear(q, s) y = MatMul(x, w) }",
        x=range(1, 8),
    )
    assert cli("model_exec", saved("model", case)).code == 0
    written(BackendSpec("onnxruntime"), case)
    assert run_script("repro.py").returncode == 0


def test_script_judges_nan():
    case = case_of("(float[2] x) => (float[2] y) { y = Exp(x) }", x=[np.nan, 0])
    text = written(BackendSpec("onnxruntime"), case)
    assert run_script("repro.py").returncode == 0
    Path("repro.py").write_text(text.replace("[np.nan, 0.0]", "[0.0, 0.0]"))
    assert run_script("repro.py").returncode == 1


def test_names_stay_text():
    name = "\"); raise SystemExit(9) # '\\\n"
    graph, inputs = case_of("(float[2] x) => (float[2] y) { y = Neg(x) }", x=[1, 2])
    node = graph.nodes[0]._replace(inputs=(name,))
    types = {name: graph.types["x"], "y": graph.types["y"]}
    graph = type(graph)((name,), {}, (node,), ("y",), types)
    written(BackendSpec("onnxruntime"), type(CASE)(graph, {name: inputs["x"]}))
    assert run_script("repro.py").returncode == 0


@pytest.mark.parametrize("name", ["onnxruntime", "tvm"])
@pytest.mark.parametrize(
    "outcome",
    [Outcome(Verdict.ERROR), Outcome(Verdict.MISMATCH, "", "", "y", Aspect.VALUES, distance=1)],
)
def test_script_of_two_nodes_is_short(name, outcome):
    options = {"disabled_passes": GRAPH_REWRITES} if name == "tvm" else {}
    (text,) = scripts(BackendSpec(name, options=options), FAULTY, outcome)
    lines = text.splitlines()
    assert (len(lines) <= 39, max(map(len, lines)) <= 104) == (True, True)
    assert "DeadCodeElimination" not in text


def test_model_as_text_is_the_same_model():
    as_text = 0
    for test in generated(60, max_nodes=4):
        imports, statements = onnx_source(graph := test.case.graph)
        exec(f"import base64, zlib, numpy as np\n{UNPACK}{imports}\n{statements}", names := {})
        made, written = names["model"].graph, to_onnx(graph).graph
        assert [node.op_type for node in made.node] == [node.op_type for node in written.node]
        to_array = names["onnx"].numpy_helper.to_array
        constants = [{x.name: to_array(x) for x in each.initializer} for each in (made, written)]
        np.testing.assert_equal(*constants)
        as_text += "parse_model" in statements
    assert as_text > 50


def test_plug_ins_script_runs_an_earlier_model_first(plug_in):
    spec, failed = BackendSpec(plug_in), Outcome(Verdict.ERROR)
    own, through_neuri = scripts(spec, NEGATION, failed, [CASE])
    assert (run(own).returncode, plug_in in own) == (0, False)
    done = run(through_neuri)
    assert (done.returncode, bool(re.search(r"^\w+Error: BUG:", done.stderr, re.M))) == (1, True)
    assert run(scripts(spec, NEGATION, failed, [NEGATION])[-1]).returncode == 0


def test_crash_that_needs_an_earlier_model_is_reproduced(monkeypatch):
    plant(monkeypatch, "heap")
    written(BackendSpec("onnxruntime"), NEGATION, Verdict.CRASH, [FAULTY])
    done = run_script("repro.py")
    assert (done.returncode, "\nBUG: the process died" in done.stderr) == (1, True)
    assert run_script("repro.py", PLANTED_FAULT="").returncode == 0


def test_first_of_two_runs_has_other_values(plug_in):
    spec = BackendSpec(plug_in, options={"keeps": True}, other_example=True)
    backend = create(spec)
    result = Runner(backend, SharedState()).run(Job.of(NEGATION, backend))
    assert result.outputs["y"].tolist() == [-0.5, -1]
    done = run(scripts(spec, NEGATION)[-1])
    assert (done.stderr, "[-0.5 -1. ]" in done.stdout) == ("BUG: y has wrong values\n", True)


@pytest.mark.parametrize("name", ["onnxruntime", "tvm"])
def test_built_in_script_runs_twice(name):
    text = written(BackendSpec(name, optmax=False, other_example=True), NEGATION)
    # With no exception ignored, both runs must work.
    exec(text.replace("suppress(Exception)", "suppress()"), names := {})
    assert (names["first"]["x"].tolist(), names["actual"].tolist()) == ([0.5, 1], [-1, -2])


@pytest.mark.parametrize("shape", [(), (3,), (2, 20), (30, 30)])
@pytest.mark.parametrize("dtype", ALL)
def test_literals_read_back_exactly(dtype, shape):
    scope = {}
    exec(f"import base64, zlib, numpy as np\n{UNPACK}", scope)
    noise = np.random.default_rng(0).random(shape) * 120
    counting = np.arange(np.prod(shape)).reshape(shape) % 9 + 1
    extreme = np.full(shape, np.nan if dtype.is_float else dtype.highest)
    for data in (dtype.cast(np.asarray(values)) for values in (noise, counting, extreme)):
        np.testing.assert_array_equal(eval(literal(data), scope), data, strict=True)
