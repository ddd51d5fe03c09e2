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
