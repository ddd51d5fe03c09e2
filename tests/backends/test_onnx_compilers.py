"""OpenVINO, IREE, OpenCV and the ONNX optimisers."""

import ast
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from neuri.backends import base, onnx_optimiser
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.oracles.compare import judge_outputs
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from tests.helpers import ROOT, case_of, findings, parse, read, run_on, run_script

NAMES = ("openvino", "iree", "opencv", "onnxscript", "onnxslim", "onnxsim")
LAYER = case_of(
    "(float[2,2] x, uint8[2] n) => (float[2,2] y, uint8[2] m) <float[2,2] w = {1, 2, -3, 4}> "
    "{ a = MatMul(x, w) y = Relu(a) m = Add(n, n) }",
    x=[[1, -2], [3, 0.5]],
    n=[1, 100],
)
# A bug of each, with its symptom and its culprit.
BUGS = {
    "openvino": (
        "(float[2] x) => (float[2] y) { y = HardSigmoid<beta = 0.0>(x) }",
        "mismatch",
        "no optimisation",
    ),
    "iree": (
        "(float x) => (float y) <int64[0] axes = {}> { y = ReduceLogSumExp(x, axes) }",
        "crash",
        "no optimisation",
    ),
    "opencv": ("(float[4,1] x) => (float[4,1] y) { y = Trilu(x) }", "mismatch", "no optimisation"),
    "onnxscript": (
        "(float[1] x) => (float[1,1] y, float[1,1] z) { y = Flatten(x) z = Flatten(x) }",
        "error",
        "Flatten2Reshape",
    ),
    "onnxslim": (
        "(float[3] x) => (float[1] z) { y, z = Split<num_outputs = 2>(x) }",
        "error",
        "shape_inference",
    ),
    "onnxsim": (
        "(float[1,1] x, float[1,1] w) => (float[1,1] y) { t = Transpose(x) y = Gemm(t, w) }",
        "error",
        "fuse_transpose_into_gemm",
    ),
}
# A use that each says it lacks.
GAPS = {
    "openvino": '(float[2] x) => (float[3] y) <int64[2] p={0,1}> { y = Pad<mode="wrap">(x, p) }',
    "iree": "(float[2] x) => (float[2] y) { y = Softsign(x) }",
    "opencv": "(int32[2] x) => (int32[2] y) { y = Relu(x) }",
    "onnxslim": "(int64[2] x) => (int64[2] y) { y = Relu(x) }",
}
OPTIMISER = """\
import onnx
from neuri.backends.onnx_optimiser import OnnxOptimiser


class Mine(OnnxOptimiser):
    name = "mine"

    def load_optimiser(self):
        return "1"

    def optimise(self, model, disabled):
        graph = model.graph
        if graph.node[0].op_type == "Exp":
            {change}
        return model


BACKEND = Mine
"""


@pytest.mark.parametrize("name", NAMES)
def test_first_and_last_level_give_the_right_answer(name):
    levels = create(BackendSpec(name)).levels
    for level in {levels[0], levels[-1]}:
        outcome = judge_outputs(run_on(LAYER, name, level), LAYER.graph, evaluate(LAYER))
        assert outcome.verdict is Verdict.PASS, outcome


@pytest.mark.parametrize("name", NAMES)
def test_real_bug_gets_a_culprit_and_a_script_of_its_own(cli, monkeypatch, name):
    text, symptom, culprit = BUGS[name]
    onnx.save(parse(text), "model.onnx")
    # If OpenVINO's telemetry is imported, here or by the script, this package tells.
    Path("openvino_telemetry.py").write_text(f"open({os.path.abspath('sent')!r}, 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    done = cli("model_exec", "model.path=model.onnx", f"backend.type={name}", "cmp.save=found")
    finding = read("found/finding.json")
    assert (done.code, finding["grade"], finding["symptom"]) == (1, "bug", symptom)
    assert finding["culprit"].startswith(culprit)
    assert "BUG:" in run_script("found/repro.py", PYTHONPATH=os.getcwd()).stderr
    assert not Path("sent").exists()


@pytest.mark.parametrize("name", GAPS)
def test_stated_limit_is_unsupported(cli, name):
    onnx.save(parse(GAPS[name]), "model.onnx")
    assert cli("model_exec", "model.path=model.onnx", f"backend.type={name}").code == 3


def test_iree_is_not_blamed_for_broadcasting_along_an_open_dimension():
    (backend := create(BackendSpec("iree"))).load()
    model = parse("(float[N] x) => (float[2] y) <float[2] c = {1, 2}> { y = Add(x, c) }")
    run = backend.compile(model.SerializeToString(), "O0", lambda stage: None)
    assert run({"x": np.ones(2, np.float32)})[0].tolist() == [2, 3]
    with pytest.raises(NotImplementedError) as raised:
        run({"x": np.ones(1, np.float32)})
    assert backend.unsupported("run", raised.value)


def test_output_that_opencv_has_fused_away_is_missed_by_its_script_too(cli):
    text = "(float[1] x) => (float[1] s, float[1] y) { s = Sigmoid(x) y = Mul(x, s) }"
    onnx.save(parse(text), "model.onnx")
    assert cli("model_reduce", "model.path=model.onnx", "backend.type=opencv").code == 0
    finding = read("neuri_reduced/finding.json")
    assert (finding["script"], "returns None" in finding["title"]) == ("reproduces", True)


def test_empty_results_of_the_wrong_dtype_are_one_bug_whatever_the_operator(cli):
    keys = "mgen.include=[Log,Sqrt,Sin,Elu]", "mgen.dtype_choices=[f16]", "mgen.max_nodes=1"
    assert cli("fuzz", "backend.type=opencv", *keys, "fuzz.max_tests=400").code == 0
    empty = [finding for finding in findings() if "an empty tensor" in finding["conditions"]]
    assert (len(empty), empty[0]["hits"] > 1) == (1, True)


def optimised_by(cli, change, text):
    (path := Path("mine.py").absolute()).write_text(OPTIMISER.format(change=change))
    onnx.save(parse(text), "model.onnx")
    return cli("model_exec", "model.path=model.onnx", f"backend.type={path}")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("graph.node[0].op_type = 'Abs'", "mismatch"),
        ("graph.node[0].attribute.append(onnx.helper.make_attribute('k', 1))", "attribute: k"),
        ("graph.node[0].output[0] = graph.output[0].name = 'other'", "other names"),
        (
            "for x in (*graph.input, *graph.output): x.type.tensor_type.shape.dim[0].dim_value = 1",
            "another shape",
        ),
    ],
)
def test_optimisers_result_must_be_valid_and_keep_the_interface(cli, change, words):
    done = optimised_by(cli, change, "(float[N] x) => (float[N] y) { y = Exp(x) }")
    assert (done.code, words in done.out) == (1, True), done


def test_fault_of_the_runtime_is_not_the_optimisers(cli):
    # ONNX Runtime's own kernel computes this in float32.
    text = "(double[8] x) => (double[8] y) { y = Shrink<bias = 0.1, lambd = 0.0>(x) }"
    assert optimised_by(cli, "pass", text).code == 3
    assert cli("model_exec", "model.path=model.onnx", "backend.optmax=false").code == 1


def test_input_that_the_runtime_overwrites_is_not_held_against_the_optimiser():
    case = case_of(
        "(float[1,1] x, float[1] m) => (float[1] z) <float[1] c = {1}, float[1] v = {1}> "
        "{ y, mean, var = BatchNormalization<training_mode = 1>(x, c, c, m, v) z = Neg(mean) }",
        x=[[1]],
        m=[3],
    )
    assert run_on(case, "onnxslim", "all")["z"] == pytest.approx([-2.8])


def test_valid_result_that_the_runtime_refuses_is_no_bug(cli):
    text = (
        "(float[1,1,1] x) => (float[1,1,2] y) <int64[6] p = {0, 0, 0, 0, 0, 1}> "
        "{ a = Pad(x, p) y = AveragePool<kernel_shape = [1]>(a) }"
    )
    onnx.save(parse(text), "model.onnx")
    assert cli("model_exec", "model.path=model.onnx", "backend.type=onnxsim").code in (0, 3)


@pytest.mark.parametrize("name", NAMES)
def test_back_end_needs_nothing_private(name):
    public = {module.__name__: module.__all__ for module in (base, onnx_optimiser)}
    tree = ast.parse((ROOT / "neuri" / "backends" / f"{name}.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = [(n.module, each.name) for n in imports if "neuri" in n.module for each in n.names]
    assert ours
    assert [pair for pair in ours if pair[1] not in public.get(pair[0], ())] == []
