"""Models that neuri did not generate."""

import json
import pickle
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest

from neuri.analysis.onnx_import import imported
from neuri.formats.storage.graph_json import to_json
from neuri.oracles.compare import within_tolerance
from tests.helpers import CASES, arrays_in, case_of, parse, plant, read, run_script

TESTED = {"onnxruntime": ("onnxruntime", "1.32.0"), "tvm": ("apache-tvm", "0.27.0")}


def with_inputs(folders):
    """Each model beside an oracle file that has inputs and no outputs."""
    for folder in folders:
        Path(folder.name).mkdir()
        Path(folder.name, "model.onnxtxt").write_text((folder / "model.onnxtxt").read_text())
        oracle = {"input": arrays_in(folder / "inputs.json"), "output": None, "provider": "test"}
        Path(folder.name, "oracle.pkl").write_bytes(pickle.dumps(oracle))
    return f"model.path=[{','.join(f'{folder.name}/model.onnxtxt' for folder in folders)}]"


@pytest.mark.parametrize("folder", sorted((CASES / "bugs").iterdir()), ids=lambda path: path.name)
def test_reference_has_the_right_value(folder):
    model = onnx.parser.parse_model((folder / "model.onnxtxt").read_text())
    case, values = imported(model, arrays_in(folder / "inputs.json"))
    ours = {name: values[name].stored() for name in case.graph.outputs}
    assert within_tolerance(ours, arrays_in(folder / "expected.json")).verdict == "pass"
    assert all(values[name].judged().all() for name in ours)


@pytest.mark.parametrize("backend", TESTED)
def test_bugs_are_flagged_and_harmless_differences_are_not(cli, backend):
    bugs, benign = sorted(CASES.glob(f"bugs/{backend}-*")), sorted(CASES.glob("benign/*"))
    done = cli("model_exec", f"backend.type={backend}", with_inputs([*bugs, *benign]))
    passes = [
        ": pass" in line for line in done.out.splitlines() if line.startswith(f"  {backend} ")
    ]
    assert passes[len(bugs) :] == [True] * len(benign)
    assert "unsupported" not in done.out
    if version(TESTED[backend][0]).startswith(TESTED[backend][1]):
        assert passes[: len(bugs)] == [False] * len(bugs)


def test_old_opset_is_judged_by_its_own_rules(cli):
    text = """<ir_version: 4, opset_import: ["": 7]> old (float[2,3,1] x) => (float[2,3,1] y) {
        a = Clip<min = -0.5>(x)
        b = Pad<pads = [0,1,0,0,0,0], value = 2.0>(a)
        c = Slice<starts = [0], ends = [3], axes = [1]>(b)
        d = Dropout<ratio = 0.5>(c)
        y = Softmax(d) }"""
    Path("old.onnxtxt").write_text(text)
    done = cli("model_exec", "model.path=old.onnxtxt")
    assert (done.code, done.out.endswith("pass: agrees with the reference\n")) == (0, True)


WITH_DET = (
    "(float[N,2,2] x) => (float[N] y) <float k = {2}> "
    "{ a = Exp(x) b = Mul(a, k) d = Det(b) t = Tanh(d) n = Neg(t) y = Cos(n) }"
)


def test_opaque_node_is_named_in_the_verdict(cli):
    onnx.save(parse(WITH_DET), "mine.onnx")
    done = cli("model_exec", "model.path=mine.onnx")
    assert (done.code, "takes Det from unoptimised execution" in done.out) == (0, True)


@pytest.mark.parametrize(
    ("fault", "ops"), [("optimised", ["Tanh", "Neg"]), ("optimised Det", ["Det"])]
)
def test_model_with_an_opaque_node_is_reduced(cli, monkeypatch, fault, ops):
    plant(monkeypatch, fault)
    onnx.save(parse(WITH_DET.replace("Cos", "Sin")), "mine.onnx")
    assert cli("model_reduce", "model.path=mine.onnx").code == 0
    assert read("neuri_reduced/finding.json")["ops"] == ops
    script = Path("neuri_reduced/repro.py").read_text()
    assert ("without the compiler" in script, "= Det(" in script) == (
        "Det" not in ops,
        "Det" in ops,
    )
    assert run_script("neuri_reduced/repro.py").returncode == 1
    assert run_script("neuri_reduced/repro.py", PLANTED_FAULT="").returncode == 0
    assert cli("model_exec", "model.path=neuri_reduced").code == 1


@pytest.mark.parametrize("command", ["model_exec", "model_reduce", "model_debug"])
@pytest.mark.parametrize("name", ["mine.onnx", "graph.json"])
def test_model_with_no_outputs_is_refused(cli, command, name):
    model = parse(text := "(float[2] x) => (float[2] y) { y = Neg(x) }")
    del model.graph.output[:]
    onnx.save(model, "mine.onnx")
    document = to_json(case_of(text, x=[1, 2]).graph) | {"outputs": []}
    Path("graph.json").write_text(json.dumps(document))
    done = cli(command, f"model.path={name}")
    assert (done.code, f"{name} has no outputs" in done.err) == (2, True)


def test_model_that_no_graph_holds_is_compared_with_itself(cli):
    text = "(float[2] x) => (float[2] y) { u = Cast<to = 8>(x) y = Cast<to = 1>(u) }"
    onnx.save(parse(text), "mine.onnx")
    np.savez("x.npz", x=np.float32([1, 2]))
    done = cli("model_exec", "model.path=mine.onnx", "cmp.raw_input=x.npz")
    assert done.code == 0
    assert "unoptimised execution alone, since it has object tensors" in done.out


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("(seq(float[N]) y) <int64[2] sizes = {1, 2}> { y = SplitToSequence(x, sizes) }", 0),
        ("(bfloat16[3] y) { y = Cast<to=16>(x) }", 3),
    ],
    ids=["uneven sequence", "bfloat16"],
)
def test_output_that_numpy_cannot_hold_is_no_bug(cli, text, code):
    onnx.save(parse(f"(float[3] x) => {text}"), "model.onnx")
    assert cli("model_exec", "model.path=model.onnx").code == code
