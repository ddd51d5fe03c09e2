from dataclasses import replace

import numpy as np
import pytest

from neuri.oracles.gradients import judge_gradients
from neuri.oracles.reference import evaluate
from tests.helpers import case_of, result_of


@pytest.mark.parametrize(("function", "is_bug"), [("Sqrt", False), ("Tanh", True)])
def test_nan_is_a_right_gradient_only_behind_an_infinite_slope(function, is_bug):
    case = case_of(f"(float[2] x) => (float[2] y) {{ r = Relu(x) y = {function}(r) }}", x=[-1, 4])

    def eager(probe):
        return result_of(probe, "torch_eager", gradients=True)

    answer = {"x": eager(case).gradients["x"] + np.float32([np.nan, 0])}
    assert judge_gradients(answer, case, evaluate(case), eager).verdict.is_bug is is_bug


@pytest.mark.parametrize(("error", "is_bug"), [(0, False), (0.01, True)])
def test_gradient_through_a_mask_is_judged_on_xla(error, is_bug):
    text = "(float[4] x) => (float[?] y) <bool[4] keep = {1, 1, 0, 1}> "
    case = case_of(text + "{ t = Tanh(x) y = Compress<axis=0>(t, keep) }", x=[0.5, -1, 2, 0.25])
    masking = case.graph.nodes[1]._replace(op="core.Mask")
    case = case._replace(graph=replace(case.graph, nodes=(case.graph.nodes[0], masking)))

    def eager(probe):
        return result_of(probe, "tf_eager", gradients=True)

    (gradient,) = result_of(case, "xla", "all", gradients=True).gradients.values()
    assert np.flatnonzero(gradient).tolist() == [0, 1, 3]
    answer = {"x": gradient * np.float32(1 + error)}
    assert judge_gradients(answer, case, evaluate(case), eager).verdict.is_bug is is_bug
