from pathlib import Path

import numpy as np
import onnx
import pytest

from neuri.formats.storage.graph_json import load_graph
from tests.helpers import parse

LAYER = """(float[2, 4] "input:0") => (float[2, 2] "class")
    <float[4, 2] half = {1,-8, 2,7, -3,6, 4,5}> {
    "a/b" = MatMul("input:0", half)
    "class" = Tanh("a/b")
}"""


@pytest.fixture
def layer():
    onnx.save(parse(LAYER), "model.onnx")
    return "model.path=model.onnx"


def test_model_goes_through_every_format_and_stays_the_same(cli, layer):
    steps = {
        "yaml": "graph.yaml",
        "torch": "model.py",
        "tensorflow": "",
        "json": "graph.json",
        "onnx": "",
    }
    for target, name in steps.items():
        done = cli("model_convert", layer, f"convert.to={target}", f"convert.save={target}")
        assert (done.code, "outputs agree" in done.out) == (0, True), done
        layer = f"model.path={target}/{name}"
    model = onnx.load("onnx/model.onnx")
    assert [node.op_type for node in model.graph.node] == ["MatMul", "Tanh"]
    assert onnx.numpy_helper.to_array(model.graph.initializer[0])[0].tolist() == [1, -8]


def test_names_that_python_lacks_run_on_a_framework(cli, layer):
    assert cli("model_exec", layer, "backend.type=torch_eager").code == 0


def test_tool_prunes_the_saved_weights(cli, layer):
    Path("tool.py").write_text("from neuri.instrument import Pruner\nTOOL = Pruner(0.5)")
    assert cli("model_convert", layer, "convert.to=onnx", "convert.tool=tool.py").code == 0
    weights = load_graph(Path("neuri_converted/graph.json")).constants["half"]
    assert np.array_equal(weights, [[0, -8], [0, 7], [0, 6], [0, 5]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TOOL = ErrorInjector('Tanh', 1, lambda y: y + 1)", "more than change weights"),
        ("TOOL = Pruner", "must set TOOL"),
        ("TOOL = Pruner(2)", "sparsity must be"),
    ],
)
def test_unfit_tool_writes_nothing(cli, layer, text, message):
    Path("tool.py").write_text(f"from neuri.instrument import *\n{text}")
    done = cli("model_convert", layer, "convert.to=onnx", "convert.tool=tool.py")
    assert (done.code, message in done.err, Path("neuri_converted").exists()) == (2, True, False)


def test_operator_that_the_framework_lacks_exits_with_3(cli):
    onnx.save(parse("(float[2, 2] x) => (float y) { y = Det(x) }"), "model.onnx")
    done = cli("model_convert", "model.path=model.onnx", "convert.to=torch")
    assert (done.code, "Det" in done.out) == (3, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ((), "name a format"),
        (("convert.to=onxx",), "did you mean"),
        (("convert.to=onnx", "convert.save=."), "holds the model"),
    ],
)
def test_bad_usage(cli, layer, keys, message):
    done = cli("model_convert", layer, *keys)
    assert (done.code, message in done.err) == (2, True)
