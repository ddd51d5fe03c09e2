"""PyTorch and TensorFlow models, from the command line."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from neuri.abstract.graph import Case, Idiom
from neuri.analysis.onnx_import import imported
from neuri.formats.storage.oracle_file import load_oracle
from tests.helpers import SAFE, case_of, findings, parse, planted_torch, read, saved

SUMMARY = "fuzz_report/summary.json"
COMMON = {"graph.json", "model.py", "oracle.pkl", "weights.npz"}
FEW = (*SAFE, "mgen.max_nodes=4", "fuzz.seed=0", "fuzz.jobs=1")


@pytest.mark.parametrize(
    ("model_type", "native", "backend"),
    [("torch", "model.pth", "torchjit"), ("tensorflow", "saved_model", "xla")],
)
def test_whatever_model_gen_wrote_can_be_run(cli, model_type, native, backend):
    assert cli("model_gen", f"model.type={model_type}", "mgen.seed=0", "mgen.save=out").code == 0
    assert set(os.listdir("out")) == {*COMMON, native}
    paths = f"model.path=[out,out/model.py,out/{native},out/graph.json]"
    done = cli("model_exec", paths, f"backend.type={backend}")
    assert (done.code, done.out.count("agrees with the reference")) == (0, 4)
    subprocess.run([sys.executable, "out/model.py"], check=True, capture_output=True)
    cli("model_gen", "mgen.save=out")
    assert set(os.listdir("out")) == {"graph.json", "model.onnx", "oracle.pkl"}


def test_named_source_takes_the_weights_beside_it(cli):
    text = "(float[2] x) => (float[2] y) <float[2] c = {2, 3}> { y = Mul(x, c) }"
    saved("out", case_of(text, x=[1, 2]), "torch_eager")
    np.savez("out/weights.npz", c=np.float32([5, 7]))
    source = Path("out/model.py")
    source.write_text(source.read_text().replace("x * self.c", "x * torch.tensor([5.0, 7.0])"))
    done = cli("model_exec", f"model.path={source}", "backend.type=torch_eager")
    assert (done.code, "other weights" in done.out) == (0, True)


class Touches:
    def __reduce__(self):
        return open, (os.path.abspath("touched"), "w")


def test_model_pth_runs_no_code(cli):
    import torch

    cli("model_gen", "model.type=torch", "mgen.save=out")
    torch.save({"c0": Touches()}, "out/model.pth")
    done = cli("model_exec", "model.path=out/model.pth", "backend.type=torchjit")
    assert (done.code, "plain tensors" in done.err) == (2, True)
    assert not Path("touched").exists()


def test_fault_in_the_framework_is_not_blamed_on_its_compiler(cli):
    cli("model_gen", "model.type=torch", "mgen.include=[Tanh]", "mgen.save=out", "mgen.seed=1")
    source = Path("out/model.py")
    source.write_text(source.read_text().replace("tanh", "sin"))
    done = cli("model_exec", f"model.path={source}", "backend.type=torchjit")
    assert done.code == 1
    assert "torchjit is not at fault" in done.out
    assert "torch_eager" in done.out


@pytest.mark.parametrize(
    "keys",
    [
        ("backend.type=pt2",),
        ("backend.type=pt2", "backend.options.level=aot_eager", "mgen.grad_check=true"),
        ("backend.type=torchjit",),
        ("backend.type=xla", "cmp.with={type:onnxruntime}"),
        ("backend.type=xla", "cmp.with={type:xla,optmax:false}"),
        ("backend.type=tflite",),
        ("model.type=torch", "backend.type=onnxruntime"),
        ("model.type=torch", "backend.type=tvm"),
        ("model.type=tensorflow", "backend.type=tvm"),
    ],
    ids=" ".join,
)
def test_each_route_gives_right_answers_on_a_simple_model(cli, warm_cache, keys):
    assert cli("fuzz", *keys, *FEW, "fuzz.max_tests=2").code == 0
    assert read(SUMMARY)["verdicts"]["pass"] == 2


@pytest.mark.parametrize(
    ("backend", "variable", "value"),
    [("pt2", "TORCHDYNAMO_DISABLE", "1"), ("torchjit", "PYTORCH_JIT", "0")],
)
def test_compiler_that_is_switched_off_is_noticed(cli, monkeypatch, backend, variable, value):
    monkeypatch.setenv(variable, value)
    done = cli("fuzz", f"backend.type={backend}", *FEW, "fuzz.max_tests=2")
    assert (done.code, "switched off" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("fault", "keys", "message"),
    [
        ("gradient", ["mgen.grad_check=true"], "grad_"),
        ("input", [], "x0 after the call"),
        ("stale", [], "output"),
    ],
)
def test_planted_fault_is_caught_and_replays(cli, warm_cache, fault, keys, message):
    cli("fuzz", *planted_torch(fault), *keys, *FEW, "fuzz.max_tests=6")
    found = findings()
    assert {(finding["backend"], finding["symptom"]) for finding in found} == {
        ("planted", "mismatch")
    }
    assert any(message in finding["message"] for finding in found)
    finding = found[0]
    assert (finding["script"], finding["flaky"], len(finding["ops"])) == ("reproduces", False, 1)
    path = f"model.path=fuzz_report/findings/{finding['id']}"
    assert cli("model_exec", path, *planted_torch(fault)).code == 1
    assert cli("model_exec", path, "backend.type=torchjit").code == 0


def test_tflite_may_subtract_one_from_exp_for_expm1(cli):
    model = parse("(float[4] x) => (float[4] y, float[4] z) { y = Expm1(x) z = Log1p(x) }")
    model.opset_import[0].version, model.ir_version = 29, onnx.IR_VERSION
    case, _ = imported(model, {"x": np.float32([0.015625, 1e-4, -3e-6, 0.5])})
    assert cli("model_exec", saved("model", case, "tflite"), "backend.type=tflite").code == 0


def test_another_subgradient_at_a_kink_raises_no_alarm(cli):
    keys = ("mgen.include=[Relu,Add,Mul,MaxPool,ReduceMax]", "mgen.grad_check=true")
    cli("fuzz", *planted_torch("kink"), *keys, "fuzz.seed=0", "fuzz.max_tests=40")
    assert read(SUMMARY)["verdicts"]["pass"] == 40


def test_stored_gradients_are_checked(cli):
    cli("model_gen", "model.type=torch", *SAFE, "mgen.grad_check=true", "mgen.seed=1")
    run = ("model_exec", "model.path=neuri_output", "backend.type=torchjit", "mgen.grad_check=true")
    assert cli(*run).code == 0
    oracle = load_oracle(Path("neuri_output/oracle.pkl"))
    oracle.output["grad_x0"] += 1
    Path("neuri_output/oracle.pkl").write_bytes(pickle.dumps(oracle._asdict()))
    assert cli(*run).code == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("backend.type=tflite", "mgen.grad_check=true"), "mgen.grad_check"),
        (("backend.type=pt2", "model.type=onnx"), "takes torch models"),
        (("backend.type=tflite", "backend.target=cuda"), "runs on cpu only"),
        (("backend.type=opencv", "mgen.dtype_choices=[bf16]"), "bfloat16"),
        (("backend.python=nowhere/python",), "not a program"),
    ],
)
def test_impossible_combination_exits_with_2(cli, keys, message):
    done = cli("fuzz", *keys, "fuzz.max_tests=1")
    assert (done.code, message in done.err) == (2, True)


def test_write_to_a_shape_does_not_outlast_a_traced_call(cli):
    graph, inputs = case_of("(float[2] x) => (int64[1] y) { s = Shape(x) y = Neg(s) }", x=[1, 2])
    key = saved("shape", Case(replace(graph, idioms={"y": Idiom.IN_PLACE}), inputs), "torchjit")
    assert ".neg_()" in Path("shape/model.py").read_text()
    assert cli("model_exec", key, "backend.type=torchjit").code == 0
