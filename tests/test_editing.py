import numpy as np
import pytest

from neuri.editing import EditError, Editor

X = np.array([[1, -2], [-3, 4]], np.float32)


@pytest.fixture
def graph():
    graph = Editor()
    negated = graph.add("Neg", graph.input(X, "x"))
    graph.outputs = graph.add("Reshape", graph.add("Relu", negated), shape=[4])
    return graph


def kinds(graph):
    return [node.kind for node in graph.nodes]


def test_node_is_inserted_and_removed(graph):
    doubled = graph.add("Mul", "v0", graph.constant(np.float32(2)))
    graph.rewire("v0", doubled)
    assert kinds(graph) == ["Neg", "Mul", "Relu", "Reshape"]
    assert graph.value("v2").tolist() == [0, 4, 6, 0]
    graph.remove("v0")
    assert graph.value("v2").tolist() == [2, 0, 0, 8]


def test_saved_graph_runs_and_loads_again(graph, cli):
    graph.add("Abs", "x")
    graph.outputs = graph.add("Cast", "v2", to=np.int32)
    graph.save("out")
    assert cli("model_exec", "model.path=out").code == 0
    again = Editor.load("out/model.onnx")
    assert kinds(again) == ["Neg", "Relu", "Reshape", "Cast"]
    assert again.value(again.outputs[0]).tolist() == [0, 2, 3, 0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda graph: graph.add("Reul", "x"), "did you mean"),
        (lambda graph: graph.add("Add", "x", "v2"), "does not take"),
        (lambda graph: graph.add("Neg", "y"), "no tensor 'y'"),
        (lambda graph: graph.add("Softmax", "x", dim=1), "no attribute 'dim'"),
        (lambda graph: graph.rewire("x", "v1", ["v0"]), "its own result"),
        (lambda graph: graph.rewire("v1", "c0"), "does not take"),
        (lambda graph: graph.remove("x"), "no node"),
        (lambda graph: graph.constant(1.0, "x"), "already"),
        (lambda graph: graph.constant("text"), "cannot hold"),
        (lambda graph: setattr(graph, "outputs", ["z"]), "no tensor 'z'"),
    ],
)
def test_invalid_edit_changes_nothing(graph, edit, message):
    before = graph.nodes, graph.outputs
    with pytest.raises(EditError, match=message):
        edit(graph)
    assert (graph.nodes, graph.outputs) == before
