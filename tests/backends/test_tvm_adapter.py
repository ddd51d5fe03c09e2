"""Models that TVM gets right only if it is called, and its results are read, in the right way."""

import numpy as np
import pytest

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.formats.onnx.writer import to_onnx
from neuri.ops import op_types
from neuri.oracles.reference import evaluate
from tests.helpers import case_of, run_on

STATISTICS = "float[1] s = {1}, float[1] b = {0}, float[1] m = {0}, float[1] v = {1}"
TRAINING = "y, mean, variance = BatchNormalization<training_mode = 1>(x, s, b, m, v)"
MODELS = {
    "both modes of batch norm": f"(float[2,1] x) => (float[2,1] y, float[2,1] z) <{STATISTICS}> "
    f"{{ {TRAINING} z = BatchNormalization(x, s, b, m, v) }}",
    "an empty shape": "(float[2,1] x) => (int64[0] y) "
    "{ t = ReduceSum<keepdims = 0>(x) y = Shape(t) }",
    "plain numbers": "(float[N,1] x) => (int32 y, float z) <int64 i = {0}> "
    "{ s = Shape(x) n = Gather(s, i) y = Cast<to = 6>(n) z = Cast<to = 1>(n) }",
}


def by_script(case):
    backend = create(BackendSpec("tvm", optmax=False))
    script = backend.script(set(op_types(case)))
    names = {"np": np, "model": to_onnx(case.graph), "inputs": case.inputs}
    exec(f"{script.imports}\ndef run():\n    " + script.run.replace("\n", "\n    "), names)
    return dict(zip(case.graph.outputs, names["run"](), strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_compile_and_script_give_the_right_values(name):
    case = case_of(MODELS[name], x=[[2], [4]])
    for results in (run_on(case, "tvm"), by_script(case)):
        for output in case.graph.outputs:
            expected = evaluate(case)[output].stored()
            np.testing.assert_allclose(results[output], expected, rtol=1e-5, strict=True)
