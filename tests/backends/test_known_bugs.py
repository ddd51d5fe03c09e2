"""Bugs of torch.compile and TFLite, as Graphs. Each is flagged for as long as it lives."""

from dataclasses import replace

import numpy as np
import pytest

from neuri.abstract.dtypes import F32, I64, U8
from neuri.abstract.graph import Case, Graph, Idiom, Node
from neuri.abstract.tensor import TensorType
from neuri.oracles.reference import evaluate
from tests.helpers import case_of, saved

TESTED_VERSIONS = {"pt2": "2.13.0", "tflite": "2.22.0"}


def built(inputs, nodes, outputs, types):
    nodes = [Node(f"core.{op}", tuple(ins.split()), (out,), attrs) for out, op, ins, attrs in nodes]
    types = {name: TensorType(*tensor) for names, tensor in types.items() for name in names.split()}
    return Case(Graph(tuple(inputs), {}, tuple(nodes), tuple(outputs.split()), types), inputs)


def scatter_then_fill():
    graph, inputs = built(
        {"p": np.arange(6, dtype="float32").reshape(2, 3), "q": -np.ones(3, "float32")},
        [("y", "ViewUpdate", "p q", {"axis": 0, "start": 1}), ("z", "Fill", "p", {"value": 7})],
        "y",
        {"p y z": (F32, (2, 3)), "q": (F32, (3,))},
    )
    return Case(replace(graph, idioms={"z": Idiom.IN_PLACE}), inputs)


def abs_neg():
    return built(
        {"p": np.uint8([9, 150, 3])},
        [
            ("a", "Abs", "p", {}),
            ("n", "Neg", "a", {}),
            ("c", "Concat", "n n", {"axis": 0}),
            ("w", "Cast", "c", {"to": I64}),
            ("y", "ReduceSum", "w", {"keepdims": 0}),
        ],
        "y",
        {"p a n": (U8, (3,)), "c": (U8, (6,)), "w": (I64, (6,)), "y": (I64, ())},
    )


def amin():
    text = "(uint8[20] p) => (uint8 y) { y = ReduceMin<keepdims = 0>(p) }"
    return case_of(text, p=range(3, 23))


def biased(values):
    return case_of(
        "(float[1,3] x) => (float[1,1,3] y) <float[3,1] w = {1, 2, 3}, "
        f"float[1,1,3] b = {{{values}}}> {{ m = MatMul(x, w) y = Add(m, b) }}",
        x=[[1, 2, 3]],
    )


CASES = {
    "pt2": {
        "scatter": (scatter_then_fill(), [[0, 1, 2], [-1, -1, -1]]),
        "neg": (abs_neg(), 2 * (247 + 106 + 253)),
        "amin": (amin(), 3),
    },
    "tflite": {
        "rank": (biased("1, 2, 4"), [[[15, 16, 18]]]),
        "uniform": (biased("1, 1, 1"), [[[15, 15, 15]]]),
    },
}


@pytest.mark.parametrize("name", CASES)
def test_bugs_are_flagged_and_blamed_on_the_compiler(cli, warm_cache, name):
    for folder, (case, right) in CASES[name].items():
        assert evaluate(case)["y"].ref.tolist() == right
        saved(folder, case, name)
    done = cli("model_exec", f"backend.type={name}", f"model.path=[{','.join(CASES[name])}]")
    verdicts = [line for line in done.out.splitlines() if line.startswith(f"  {name} ")]
    assert len(verdicts) == len(CASES[name])
    if TESTED_VERSIONS[name] in verdicts[0]:
        assert [line for line in verdicts if ": pass" in line] == []
