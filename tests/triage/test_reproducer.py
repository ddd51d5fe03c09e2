"""The scripts of real compilers, on a model that each gets right."""

from pathlib import Path

import numpy as np
import pytest

from neuri.abstract.dtypes import ALL, F32
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.formats.python.literals import UNPACK, literal
from neuri.ops import op_types
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Verdict
from neuri.triage.reproducer import reproducers
from tests.helpers import case_of, generated, run_script, saved

CASE = case_of(
    "(float[2] x) => (float[2] y, bool[2] z) <float[2] c = {2, 3}> "
    "{ t = Tanh(x) y = Mul(t, c) z = Less(x, c) }",
    x=[0.5, 4],
)


def written(spec, case=CASE, verdict=Verdict.ERROR):
    backend = create(spec)
    expected = {name: value for name, value in evaluate(case).items() if name in case.graph.outputs}
    (text,) = reproducers(backend, case, Outcome(verdict), expected, "a\ntitle", 30)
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
    written(spec)
    done = run_script("repro.py")
    assert (done.returncode, "The results are right" in done.stdout) == (0, True), done


@pytest.mark.parametrize("verdict", [Verdict.MISMATCH, Verdict.CRASH])
def test_script_tells_a_small_error_from_rounding(verdict):
    text = written(BackendSpec("onnxruntime"), verdict=verdict)
    assert run_script("repro.py").returncode == 0
    Path("repro.py").write_text(text.replace("[2.0, 3.0]", "[2.001, 3.0]"))
    done = run_script("repro.py")
    assert (done.returncode, done.stderr) == (1, "BUG: 1 of the 2 elements of y are wrong\n")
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
