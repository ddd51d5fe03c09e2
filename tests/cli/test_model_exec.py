import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import PLANTED, SAFE, parse, planted

X = np.float32([0.5, -1, 2])


@pytest.fixture
def foreign():
    """A model that this project did not generate."""
    onnx.save(parse("(float[3] x) => (float[3] y) { y = Tanh(x) }"), "model.onnx")
    return "model.path=model.onnx"


def write_oracle(path, inputs, outputs):
    Path(path).write_bytes(pickle.dumps({"input": inputs, "output": outputs, "provider": "test"}))


@pytest.mark.parametrize("path", ["out", "out/graph.json", "out/model.onnx"])
def test_generated_model_is_judged_by_intervals_on_any_inputs(cli, path):
    cli("model_gen", "mgen.include=[Tanh]", SAFE[1], "mgen.save=out", "mgen.seed=1")
    for oracle in ("cmp.oracle=auto", "cmp.oracle=null"):
        assert cli("model_exec", f"model.path={path}", oracle).code == 0
        done = cli("model_exec", f"model.path={path}", oracle, *planted("wrong"))
        assert (done.code, "allowed interval" in done.out) == (1, True)


@pytest.mark.parametrize(("factor", "code"), [(1.0001, 0), (1.01, 1)])
def test_foreign_model_is_compared_with_its_oracle(cli, foreign, factor, code):
    write_oracle("oracle.pkl", {"x": X}, {"y": np.tanh(X) * np.float32(factor)})
    assert cli("model_exec", foreign).code == code
    Path("oracle.pkl").rename("other.pkl")
    assert cli("model_exec", foreign, "cmp.oracle=other.pkl").code == code


@pytest.mark.parametrize(("fault", "code"), [("none", 0), ("wrong", 1)])
def test_foreign_model_is_compared_with_a_second_back_end(cli, foreign, fault, code):
    np.savez("inputs.npz", x=X)
    second = (f"cmp.with.type={PLANTED}", f"cmp.with.options.fault={fault}")
    assert cli("model_exec", foreign, "cmp.raw_input=inputs.npz", *second).code == code


def test_run_with_nothing_to_compare_says_so(cli):
    strings = "(float[3] x) => (string[3] y) { y = Cast<to=8>(x) }"
    onnx.save(parse(strings), "model.onnx")
    done = cli("model_exec", "model.path=model.onnx", "backend.optmax=false")
    assert (done.code, "no oracle file and no cmp.with" in done.out) == (0, True)


def test_unsupported_model_exits_with_3(cli, foreign):
    assert cli("model_exec", foreign, *planted("unsupported")).code == 3
    onnx.save(parse("(double[3] x) => (double[3] y) { y = Celu(x) }"), "invalid.onnx")
    assert cli("model_exec", "model.path=invalid.onnx").code == 2


def test_every_model_of_a_list_is_run_and_the_gravest_code_wins(cli, foreign):
    onnx.save(parse("(float[3] x) => (float[3] y) { y = Neg(x) }"), "fine.onnx")
    done = cli("model_exec", "model.path=[model.onnx,nothing.onnx,fine.onnx]", *planted("segfault"))
    assert done.code == 1
    assert ("crash" in done.out, "pass" in done.out, "nothing.onnx" in done.err) == (True,) * 3


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"X": X}, "did you mean 'x'"),
        ({}, "no value for the model's input x"),
        ({"x": X[:2]}, "the model takes float32 [3]"),
        ({"x": X.astype(float)}, "input x is float64"),
    ],
)
def test_wrong_inputs_are_the_users_fault_and_not_a_bug(cli, foreign, inputs, message):
    write_oracle("oracle.pkl", inputs, None)
    done = cli("model_exec", foreign)
    assert (done.code, message in done.err) == (2, True)


@pytest.mark.parametrize("keep", [0, 30])
def test_truncated_model_exits_with_2(cli, foreign, keep):
    Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:keep])
    done = cli("model_exec", foreign)
    assert (done.code, "not a valid ONNX model" in done.err) == (2, True)
