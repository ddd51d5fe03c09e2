"""Infinities and NaN are judged only where NumPy, onnx.reference and ONNX Runtime all agree."""

import warnings
from itertools import islice

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from neuri.abstract.dtypes import F16, F32, F64
from neuri.abstract.graph import Case
from neuri.abstract.intervals import Undefined
from neuri.abstract.nonfinite import NonFiniteSupport
from neuri.abstract.usage import Usage
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.formats.onnx.writer import to_onnx
from neuri.generators.single_op import probes
from neuri.ops import CATALOGUE
from neuri.oracles.compare import judge_outputs
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from tests.helpers import case_of, run_on
from tests.ops.test_records import BEYOND_ONNXRUNTIME

OPS = [op for op in CATALOGUE.values() if op.takes and op.onnx and F32 in op.dtypes]


def spiked(op, dtype, rng):
    edges = [np.inf, -np.inf, np.nan][: 2 + (op.takes is NonFiniteSupport.NAN)]
    for rank in op.ranks[1:4] or op.ranks:
        for (graph, inputs), *_ in islice(probes(Usage(op.name, dtype, rank), 0.5, rank), 8):
            floats = {n: x for n, x in inputs.items() if x.dtype.kind == "f"}
            for name, data in floats.items():
                chosen = rng.random(data.shape) < rng.choice([0.2, 0.6, 1])
                floats[name] = np.where(chosen, rng.choice(edges, data.shape), data).astype(
                    data.dtype
                )
            yield Case(graph, inputs | floats)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_three_implementations_agree(op):
    rng, backend, judged = np.random.default_rng(0), create(BackendSpec("onnxruntime")), 0
    for case in (case for dtype in (F16, F32, F64) for case in spiked(op, dtype, rng)):
        try:
            values = evaluate(case)
            answers = [] if op in BEYOND_ONNXRUNTIME else [run_on(case)]
        except Exception as error:
            assert isinstance(error, Undefined) or backend.unsupported("compile", error)
            continue
        with warnings.catch_warnings(action="ignore"):
            official = ReferenceEvaluator(to_onnx(case.graph)).run(None, case.inputs)
        answers.append(dict(zip(case.graph.outputs, map(np.asarray, official), strict=True)))
        for number, answer in enumerate(answers):
            outcome = judge_outputs(answer, case.graph, values)
            assert outcome.aspect != "values", (number, case.graph.types, outcome.message)
        judged += values[case.graph.outputs[0]].judged().all()
    assert judged


@pytest.mark.parametrize(
    ("node", "answer", "verdict"),
    [
        ("y = Max(a, b)", [np.nan, np.inf, 2], Verdict.PASS),
        ("y = Max(a, b)", [1, np.inf, 2], Verdict.MISMATCH),
        ("t = Neg(a) y = Add(t, b)", [np.nan, np.inf, -2], Verdict.MISMATCH),
        # The sign of a zero is undetermined, and so is that of an infinity divided by it.
        ("z = Sub(b, b) y = Div(a, z)", [np.nan, -np.inf, 7], Verdict.PASS),
        ("y = CumSum(a, zero)", [0, 0, 0], Verdict.PASS),
    ],
)
def test_defined_result_is_judged(node, answer, verdict):
    text = f"(float[3] a, float[3] b) => (float[3] y) <int64 zero = {{0}}> {{ {node} }}"
    case = case_of(text, a=[np.nan, np.inf, 2], b=[1, 1, 0])
    assert judge_outputs({"y": np.float32(answer)}, case.graph, evaluate(case)).verdict is verdict


@pytest.mark.parametrize(
    ("op", "limit"),
    [("Mish", 0), ("Gelu", 0), ("HardSwish", 0), ("Softsign", -1), ("LeakyRelu<alpha=0.0>", 0)],
)
def test_activation_may_give_its_limit_where_its_formula_gives_nan(op, limit):
    case = case_of(f"(float[1] x) => (float[1] y) {{ y = {op}(x) }}", x=[-np.inf])
    for answer in (limit, np.nan):
        outcome = judge_outputs({"y": np.float32([answer])}, case.graph, evaluate(case))
        assert outcome.verdict is Verdict.PASS


@pytest.mark.parametrize(
    ("nodes", "base", "exponent", "is_judged"),
    [
        ("y = Pow(a, b)", -np.inf, 0.5, False),
        ("y = Pow(a, b)", -np.inf, 3, True),
        ("y = Pow(a, b)", np.inf, 0.5, True),
        # Each of these rounds to a whole number, at which the power jumps.
        ("s = Sigmoid(b) y = Pow(a, s)", -np.inf, 26, False),
        ("s = Cos(b) y = Pow(a, s)", -np.inf, 0, False),
        ("s = Sigmoid(a) y = Pow(s, b)", 26, np.nan, False),
        ("s = Sigmoid(a) y = Pow(s, b)", 1, np.nan, True),
    ],
)
def test_power_is_judged_only_where_rounding_cannot_make_it_jump(nodes, base, exponent, is_judged):
    text = f"(float[8] a, float b) => (float[8] y) {{ {nodes} }}"
    values = evaluate(case := case_of(text, a=[base] * 8, b=exponent))
    assert values["y"].judged().all() == is_judged
    assert judge_outputs(run_on(case), case.graph, values).verdict is Verdict.PASS


@pytest.mark.parametrize(
    "node", ["y = ArgMin(s)", "n = Neg(s) y = ArgMax(n)", "v, y = TopK<largest = 0>(s, one)"]
)
@pytest.mark.parametrize(("first", "is_judged"), [("Celu<alpha = 0.5>", False), ("Identity", True)])
def test_position_beside_an_infinity_is_judged_only_where_nothing_ties(node, first, is_judged):
    """Celu takes -9 and -11 to one float32."""
    text = f"(float[3] a) => (int64[1] y) <int64[1] one = {{1}}> {{ s = {first}(a) {node} }}"
    values = evaluate(case := case_of(text, a=[np.inf, -9, -11]))
    assert (values["y"].lo == values["y"].hi).all() == is_judged
    assert judge_outputs(run_on(case), case.graph, values).verdict is Verdict.PASS
