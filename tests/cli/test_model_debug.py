from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.networks import light_network
from tests.helpers import CASES, PLANTED, arrays_in, parse, planted, read

CHAIN = """(float[N, 4] x) => (float[N, 4] y)
    <float[4, 4] w = {1,0,0,0, 0,2,0,0, 0,0,3,0, 0,0,0,4}> {
    [product] a = Gemm(x, w)
    [rectifier] b = Relu(a)
    [squash] c = Tanh(b)
    [last] y = Neg(c)
}"""
# The Conv of fire7/squeeze1x1, the 39th of 66 nodes, loses its bias.
DEEP_FAULT = (
    *planted("bias", "Conv"),
    "backend.options.weights=['48','384','1','1']",
    "mgen.seed=0",
)


@pytest.fixture
def chain():
    onnx.save(parse(CHAIN), "model.onnx")
    return "model.path=model.onnx"


@pytest.fixture
def squeezenet():
    model = light_network("squeezenet")
    onnx.save(model, "model.onnx")
    return next(node for node in model.graph.node if "fire7/squeeze1x1_w_0" in node.input)


@pytest.mark.parametrize(
    ("keys", "operators"),
    [
        ((), ["FusedGemm", "Tanh", "Neg"]),
        (("debug.by=node",), ["Gemm", "Relu", "Tanh", "Neg"]),
        (("backend.type=tvm",), ["matmul_relu_tir_tanh_tir_negative"]),
    ],
)
def test_timings_and_trace(cli, chain, keys, operators):
    done = cli("model_debug", chain, "debug.repeat=3", "model.sizes={N:5}", *keys)
    report = read("neuri_debug/debug.json")
    assert (done.code, "No node diverges" in done.out, report["runs"]) == (0, True, 3), done
    assert [row["operator"] for row in report["timings"]] == operators
    assert all(row["shape"] == [5, 4] for row in report["timings"])
    assert sum(row["share"] for row in report["timings"]) == pytest.approx(1)
    events = read("neuri_debug/trace.json")["traceEvents"]
    assert len(events) == 3 * (1 + len(operators)) and {event["ph"] for event in events} == {"X"}


def test_minimum_time_adds_runs(cli, chain):
    cli("model_debug", chain, "debug.by=node", "debug.repeat=1", "debug.min_time=0.02")
    events = read("neuri_debug/trace.json")["traceEvents"]
    assert sum(event["dur"] for event in events if event["cat"] != "run") >= 20_000


def test_one_node_or_all_tensors_are_fetched(cli, chain):
    np.savez("inputs.npz", x=np.array([[1, -1, 1, 1]], np.float32))
    keys = "cmp.raw_input=inputs.npz", "debug.save=out"
    done = cli("model_debug", chain, *keys, "debug.node=rectifier", "debug.dump=true")
    assert np.load("out/node.npz")["b"].tolist() == [[1, 0, 3, 4]] and "[[1. 0. 3. 4.]]" in done.out
    assert list(np.load("out/tensors.npz")) == ["x", "a", "b", "c", "y"]
    Path("out/mine.txt").touch()
    cli("model_debug", chain, *keys)
    assert {path.name for path in Path("out").iterdir()} == {"debug.json", "trace.json", "mine.txt"}
    done = cli("model_debug", chain, "debug.node=rectifer")
    assert (done.code, "did you mean 'rectifier'" in done.err) == (2, True)


@pytest.mark.parametrize(
    "keys",
    [
        planted("wrong"),
        planted("segfault"),
        (f"cmp.with.type={PLANTED}", "cmp.with.options.fault=wrong"),
    ],
    ids=["wrong", "crash", "second back end"],
)
def test_first_diverging_node_is_named_and_marked(cli, chain, keys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = cli("model_debug", chain, *keys, "mgen.seed=0", "debug.viz=true")
    assert (done.code, "squash (Tanh)" in done.out) == (1, True), done
    assert "Tanh\\nfirst to diverge" in Path("neuri_debug/graph.dot").read_text()


def test_fault_that_exposing_hides_is_still_found(cli):
    case = CASES / "bugs" / "onnxruntime-transpose-matvec"
    np.savez("inputs.npz", **arrays_in(case / "inputs.json"))
    done = cli("model_debug", f"model.path={case / 'model.onnxtxt'}", "cmp.raw_input=inputs.npz")
    assert (done.code, "(MatMul)" in done.out) == (1, True)
    assert read("neuri_debug/debug.json")["divergence"]["hidden_when_exposed"]


def test_deep_network_raises_no_alarm(cli, squeezenet):
    done = cli("model_exec", "model.path=model.onnx", "mgen.seed=0")
    assert (done.code, "node by node" in done.out) == (0, True), done


def test_fault_deep_in_squeezenet_is_named(cli, squeezenet):
    assert cli("model_debug", "model.path=model.onnx", *DEEP_FAULT).code == 1
    assert read("neuri_debug/debug.json")["divergence"]["outputs"] == list(squeezenet.output)


def test_fault_deep_in_squeezenet_is_reduced(cli, squeezenet):
    done = cli("model_reduce", "model.path=model.onnx", *DEEP_FAULT)
    assert (done.code, "1 of 66: Conv" in done.out) == (0, True), done
    assert read("neuri_reduced/finding.json")["script"] == "reproduces"
