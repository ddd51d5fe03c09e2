import numpy as np
import onnx
import pytest

from neuri import api
from tests.helpers import PLANTED, parse

SAFE = {"include": ["Add", "Neg", "Tanh"], "dtype_choices": ["f32"]}
WRONG = {"options": {"fault": "wrong", "op": "Tanh"}}


def test_same_seed_gives_the_same_models():
    first, second = ([case.model for case in api.generate(3, seed=1, **SAFE)] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"max_node": 3}, "max_nodes"), ({"max_nodes": "a"}, "max_nodes="), ({"max_nodes": 0}, "1")],
)
def test_wrong_keyword_is_named_without_its_group(keys, message):
    with pytest.raises(api.UsageError, match=message) as caught:
        list(api.generate(1, **keys))
    assert "mgen" not in str(caught.value)


def test_function_is_judged_by_what_it_returns_or_raises():
    (case,) = api.generate(1, seed=0, **SAFE)
    right = list(case.expected.values())

    def raising(kind):
        def run(model, inputs):
            raise kind("no")

        return run

    functions = [
        *[lambda *_: right, lambda *_: [each + 1 for each in right]],
        *map(raising, (RuntimeError, NotImplementedError)),
    ]
    verdicts = [api.check(case, function).verdict for function in functions]
    assert verdicts == ["pass", "mismatch", "error", "unsupported"]
    with pytest.raises(AssertionError, match="nothing was checked"):
        api.assert_correct(functions[-1], 2, seed=0, **SAFE)


def test_users_model_is_loaded_checked_reduced_and_saved():
    onnx.save(parse("(float[3] x) => (float[3] y) { t = Tanh(x) y = Neg(t) }"), "model.onnx")
    case = api.load("model.onnx", {"x": (x := np.float32([1, 2, 3]))})
    np.testing.assert_allclose(*case.expected.values(), -np.tanh(x), rtol=1e-6)
    assert api.check(case, "onnxruntime").verdict == "pass"
    api.reduce(case, PLANTED, **WRONG).save("bug")
    assert api.load("bug").ops == ["Tanh"]


def test_campaign_returns_its_findings():
    (found,) = api.fuzz(str(PLANTED), max_tests=20, jobs=1, seed=0, **SAFE, **WRONG)
    assert (found.ops, found.symptom, found.regression) == (["Tanh"], "mismatch", None)
    assert (found.folder / "issue.md").exists()
