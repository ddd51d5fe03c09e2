"""Operators whose operands' values decide a size."""

import numpy as np
import pytest

from neuri.abstract.graph import InvalidGraph
from neuri.abstract.outputs import RunResult
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.execution.job import Job
from neuri.execution.judge import judge
from neuri.formats.onnx.writer import to_onnx
from neuri.generators.values.model_inputs import variations
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from tests.helpers import case_of, reduced

NON_ZERO = "(float[2,4] x) => (int64[?,?] y) { r = Relu(x) n = NonZero(r) y = Neg(n) }"
X = [[1, -1, 2, 0], [-3, 4, 5, 6]]


def test_size_is_measured_and_never_declared():
    case = case_of(NON_ZERO, x=X)
    assert case.graph.types["y"].shape == (2, 5)
    (output,) = to_onnx(case.graph).graph.output
    assert [dim.HasField("dim_value") for dim in output.type.tensor_type.shape.dim] == [False] * 2


def test_size_that_rounding_decides_is_not_judged():
    text = "(float[1] x) => (int64[?,?] y) { s = Sin(x) d = Sub(s, s) y = NonZero(d) }"
    with pytest.raises(InvalidGraph):
        case_of(text, x=[1])


def test_reducer_measures_again_as_it_shrinks():
    def has_fault(graph):
        return any(node.op == "core.NonZero" for node in graph.nodes)

    small, _ = reduced(case_of(NON_ZERO, x=X), has_fault)
    assert [tensor.size for tensor in small.graph.types.values()] == [1, 1]


def test_other_inputs_keep_the_size():
    varied = list(variations(case_of(NON_ZERO, x=X), seed=0, count=40))
    assert 0 < len(varied) < 40
    assert {np.count_nonzero(each.case.inputs["x"] > 0) for each in varied} == {5}


@pytest.mark.parametrize(("limit", "verdict"), [(0.5, Verdict.MISMATCH), (3.0, Verdict.PASS)])
def test_wrong_size_is_excused_only_where_a_legal_rewrite_may_give_it(limit, verdict):
    """As it is written the result is exactly 3. Reassociated, it may be a little more."""
    text = f"(float[1] x) => (int64[?,?] y) <float d = {{7}}, float limit = {{{limit}}}>"
    nodes = "{ t = Add(x, d) q = Sub(t, d) g = Greater(q, limit) y = NonZero(g) }"
    case = case_of(text + nodes, x=[3])
    other = np.zeros((1, 1 - case.graph.types["y"].shape[1]), np.int64)
    job = Job.of(case, create(BackendSpec("onnxruntime")))
    assert judge(case, evaluate(case), job, RunResult({"y": other}), None).verdict is verdict
