"""The reducer against made-up faults. Each is a condition on the graph."""

from collections import Counter
from dataclasses import replace

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import Case, Idiom
from neuri.analysis.onnx_import import Decided, imported
from neuri.formats.storage.graph_json import to_json
from neuri.ops import op_types
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Verdict
from neuri.reduction.reducer import Reducer
from tests.helpers import case_of, generated, parse, reduced


def feeds(graph, first, second):
    made = {name for node in graph.nodes if first in node.op for name in node.outputs}
    return any(second in node.op and made.intersection(node.inputs) for node in graph.nodes)


CONV = case_of(
    "(float16[3,4,9,7,8] x, float16[6,2,3,2,2] w, float16[6] b) => (float16[3,6,5,6,7] y) {"
    " y = Conv<group = 2, strides = [2,1,1], pads = [1,0,0,1,0,0]>(x, w, b) }",
    x=np.full((3, 4, 9, 7, 8), 0.3),
    w=np.full((6, 2, 3, 2, 2), 0.7),
    b=np.ones(6),
)


def test_all_that_the_fault_does_not_need_goes():
    small, _ = reduced(CONV, lambda graph: graph.nodes[0].attrs.get("group", 1) > 1)
    graph, (node,) = small.graph, small.graph.nodes
    assert (node.op, node.attrs, graph.inputs) == ("core.Conv1d", {"group": 2}, ("x0",))
    assert [graph.types[name] for name in node.inputs] == [(F32, (1, 2, 1)), (F32, (2, 1, 1))]
    assert small.inputs["x0"].ravel().tolist() == [1, 2]


def test_size_that_the_fault_needs_stays():
    small, _ = reduced(CONV, lambda graph: max(graph.types["x0"].shape) >= 9)
    assert sorted(small.inputs["x0"].shape) == [1, 1, 9]


CHAIN = case_of(
    "(float[2] x) => (float[2] y, float[2] z) "
    "{ z = Abs(x) a = Exp(x) b = Tanh(a) c = Add(b, x) d = Cos(c) y = Sin(d) }",
    x=[1, 2],
)


def test_nodes_in_between_are_bypassed():
    def has_fault(graph):
        sines = [node.outputs for node in graph.nodes if node.op == "core.Sin"]
        return sines and "Exp" in [n.op[5:] for n in graph.computing(sines[0]).nodes]

    assert op_types(reduced(CHAIN, has_fault)[0]) == ("Exp", "Sin")


def test_node_of_any_kind_is_a_wildcard():
    small, wildcards = reduced(CHAIN, lambda graph: feeds(graph, "Tanh", ""))
    assert (op_types(small), wildcards) == (("Tanh", "Neg"), {1})


def test_exposed_intermediate_stays_if_the_fault_needs_it():
    def has_fault(graph):
        exposed = [graph.producer(name).op for name in graph.outputs]
        return feeds(graph, "Tanh", "Add") and "core.Tanh" in exposed

    small, _ = reduced(CHAIN.computing(["b", "y", "z"]), has_fault)
    assert (op_types(small), len(small.graph.outputs)) == (("Tanh", "Add"), 2)


def test_indices_follow_the_axis_that_shrinks():
    text = "(float[40,3] x, int64[2] i) => (float[2,3] y) { y = Gather(x, i) }"
    small, _ = reduced(case_of(text, x=np.ones((40, 3)), i=[39, -40]), lambda graph: True)
    assert small.inputs["x0"].size == 1


def test_any_view_of_a_later_write_is_a_wildcard():
    text = "(float[2,3] x) => (float[3,2] y) { a = Neg(x) b = Transpose(a) y = Exp(b) }"
    graph, inputs = case_of(text, x=np.ones((2, 3)))
    case = Case(replace(graph, idioms={"a": Idiom.IN_PLACE, "b": Idiom.EARLY}), inputs)

    def has_fault(graph):
        return len(graph.idioms) == 2 and feeds(graph, "Transpose", "Exp")

    small, wildcards = reduced(case, has_fault)
    assert [op_types(small)[index] for index in wildcards] == ["Transpose"]


def test_operands_of_an_opaque_node_stay_as_they_were_observed():
    model = parse("(float[3,3] x) => (float y) { y = Det(x) }")
    # Rounded to a 64th, these move too little to show in a checksum, and change the determinant.
    inputs = {"x": np.float32(np.arange(1, 10).reshape(3, 3) * 9 + np.eye(3) / 256)}
    decided = Decided((np.array(np.linalg.det(inputs["x"])),))
    case, _ = imported(model, inputs, lambda *node: decided)
    failure = Outcome(Verdict.ERROR)
    reducer = Reducer(case, failure, lambda candidate: failure, "onnx", evaluate)
    reducer.cut(), reducer.simplify(), reducer.shrink()
    np.testing.assert_array_equal(*reducer.case.inputs.values(), inputs["x"])


def test_each_candidate_is_evaluated_once():
    (test,) = generated(1, max_nodes=12, include=("Add", "Neg", "Tanh"))
    fails, seen = Outcome(Verdict.ERROR, "run", "no"), Counter()

    def counting(case):
        seen[repr(to_json(case.graph)), *[x.tobytes() for x in case.inputs.values()]] += 1
        return evaluate(case)

    def still_fails(case):
        return fails if {"Add", "Tanh"} <= set(op_types(case)) else None

    reducer = Reducer(test.case, fails, still_fails, "onnx", counting)
    reducer.cut()
    reducer.simplify()
    reducer.shrink()
    assert len(reducer.case.graph.nodes) == 2
    assert (len(seen) > 10, max(seen.values())) == (True, 1)
