import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from neuri.abstract.onnx_schema import OPSETS
from neuri.errors import UsageError
from neuri.formats import dot
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.storage.case_dir import save_test
from neuri.formats.storage.graph_json import load_graph
from neuri.formats.storage.oracle_file import load_oracle
from tests.helpers import generated, read

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


@pytest.fixture(scope="module")
def tests():
    return generated(2, max_nodes=10, opsets=OPSETS, dynamic_share=0.2)


def test_saved_oracle_holds_inputs_and_reference_outputs(tests):
    case, values, *_ = tests[0]
    save_test(Path("out"), case, values)
    oracle = load_oracle(Path("out/oracle.pkl"))
    np.testing.assert_equal(oracle.input, case.inputs)
    np.testing.assert_equal(oracle.output, {n: values[n].stored() for n in case.graph.outputs})


@needs_dot
def test_save_replaces_its_own_files_and_keeps_the_users(tests):
    save_test(Path("out"), *tests[0][:2], picture="svg")
    Path("out/notes.txt").write_text("mine")
    Path("out/graph.png").write_text("mine")
    save_test(Path("out"), *tests[1][:2])
    names = {path.name for path in Path("out").iterdir()}
    assert names == {"model.onnx", "graph.json", "oracle.pkl", "notes.txt", "graph.png"}
    assert load_graph(Path("out/graph.json")).nodes == tests[1].case.graph.nodes


def test_save_refuses_to_overwrite_a_strangers_model(tests):
    Path("model.onnx").write_text("mine")
    with pytest.raises(UsageError, match="not written by neuri"):
        save_test(Path(), *tests[0][:2])
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "upgrade neuri"),
        ({"format": None}, "no format number"),
        ({"inputs": []}, "used before it is defined"),
        ({"types": {}}, "not a whole graph|has no type"),
        ({"nodes": 3}, "not a valid graph"),
    ],
)
def test_damaged_graph_gets_a_clear_message(tests, change, message):
    save_test(Path(), *tests[0][:2])
    Path("graph.json").write_text(json.dumps(read("graph.json") | change))
    with pytest.raises(UsageError, match=message):
        load_graph(Path("graph.json"))


@needs_dot
def test_picture_shows_every_node_and_output(tests):
    graph = tests[0].case.graph
    assert dot.draw(graph, "png")[1].startswith(b"\x89PNG")
    picture = dot.draw(graph, "svg")[1].decode()
    assert all(f">{node.op_type}<" in picture for node in to_onnx(graph).graph.node)
    assert all(f"{name}: {graph.types[name]}" in picture for name in graph.outputs)
