"""Legal rewrites and stated numerics raise no alarm, and errors beside them still do."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import rewrites
from neuri.abstract.outputs import RunResult
from neuri.backends.base import BackendSpec
from neuri.backends.onnxruntime import OnnxRuntime
from neuri.errors import UsageError
from neuri.execution.job import Job
from neuri.execution.judge import judge
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Outcome, Stage, Verdict
from neuri.triage.reproducer import reproducers
from tests.helpers import case_of, examined, saved

INF, NAN = np.inf, np.nan
TO_SINGLE, TO_INT32 = {"float64": "float32"}, {"int64": "int32"}
QUANTISED = "<float s = {0.125}, uint8 z = {3}>"


def backend(format_name="onnx", **stated):
    return type("Stating", (OnnxRuntime,), stated)(BackendSpec("onnxruntime", format=format_name))


def outcome(case, answer, **stated):
    if not isinstance(answer, Outcome):
        answer = RunResult({"y": np.array(answer, case.graph.types["y"].dtype.numpy)})
    return judge(case, evaluate(case), Job.of(case, backend(**stated)), answer, None)


def scalars(nodes, result="float", kind="float", constants="", **inputs):
    declared = ", ".join(f"{kind} {name}" for name in inputs)
    return case_of(f"({declared}) => ({result} y) {constants} {{ {nodes} }}", **inputs)


CANCELS = "d = Sub(x, c) p = Mul(d, k) "
AT_ZERO = {"x": 0.3, "c": 0.3, "k": 0.7}
HARD_SWISH = "<float three = {3}, float lo = {0}, float hi = {6}>"
BRANCH = "g () => (float t) { d = Sub(x, c) t = Mul(d, k) }"
# Each has a graph, a result that a rewrite may give, and one that none does.
REWRITES = {
    "distribution": (scalars("d = Sub(x, c) y = Mul(d, k)", **AT_ZERO), 1.5e-8, 1e-6),
    "past a move": (scalars("d = Sub(x, c) n = Neg(d) y = Mul(n, k)", **AT_ZERO), 1.5e-8, 1e-6),
    "expanded square": (scalars("d = Sub(x, c) y = Mul(d, d)", x=3, c=3), -1e-6, 1e-4),
    "reassociation": (scalars("d = Sub(a, b) y = Add(d, c)", a=1e8, b=1e8, c=1), 0, 1000),
    "reciprocal": (scalars("q = Div(x, c) y = Floor(q)", x=41, c=41), 0, -5),
    "hard swish": (
        scalars("s = Add(x, three) c = Clip(s, lo, hi) y = Mul(x, c)", constants=HARD_SWISH, x=2),
        10.000001,
        10.0001,
    ),
    "then Floor": (scalars(CANCELS + "y = Floor(p)", **AT_ZERO), -1, -2),
    "then Sign": (scalars(CANCELS + "y = Sign(p)", **AT_ZERO), -1, 2),
    "then Cast": (
        scalars(CANCELS + "q = Add(p, n) y = Cast<to = 6>(q)", "int32", n=1, **AT_ZERO),
        0,
        2,
    ),
    "in a branch": (
        scalars(
            f"b = Less(c, k) y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(b)", **AT_ZERO
        ),
        1.5e-8,
        1e-6,
    ),
    "one formula": (
        scalars(
            "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", constants=QUANTISED, x=0.13
        ),
        0.125002,
        0.1251,
    ),
    "one step": (
        scalars(
            "f = DequantizeLinear(x, s, z) e = Exp(f) q = QuantizeLinear(e, s, z) "
            "y = DequantizeLinear(q, s, z)",
            kind="uint8",
            constants=QUANTISED,
            x=3,
        ),
        1.125,
        1.25,
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewritten_result_passes_and_a_wrong_one_does_not(name):
    case, legal, wrong = REWRITES[name]
    assert outcome(case, legal).verdict is Verdict.PASS
    assert outcome(case, wrong).verdict is Verdict.MISMATCH


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (scalars("s = Add(a, b) y = Floor(s)", a=1.5, b=0.5), 1),
        (scalars("y = Mul(a, b)", a=2, b=INF), NAN),
        (scalars("s = Add(a, b) y = Mul(s, b)", a=NAN, b=2), 1),
        (scalars("y = QuantizeLinear(x, s, z)", "uint8", constants=QUANTISED, x=1), 12),
        (
            scalars(
                "f = DequantizeLinear(x, s, z) r = Relu(f) y = QuantizeLinear(r, s, z)",
                "uint8",
                "uint8",
                QUANTISED,
                x=9,
            ),
            10,
        ),
        (scalars("q = Div(a, b) y = Mul(q, c)", "int32", "int32", a=1, b=2, c=4), 2),
        (scalars("y = Pow(a, b)", "int64", "int64", a=3, b=39), int(float(3**39))),
        (scalars("y = Shrink(x)", "double", "double", x=1.1), np.float32(1.1)),
    ],
)
def test_what_no_rewrite_changes_stays_exact(case, wrong):
    assert outcome(case, wrong).verdict is Verdict.MISMATCH


def test_sum_times_an_infinity_is_not_judged():
    text = "(float[2] x, float[2] w, float k) => (float y) { m = MatMul(x, w) y = Mul(m, k) }"
    assert outcome(case_of(text, x=[3, -1], w=[1, 1], k=INF), NAN).verdict is Verdict.PASS


def test_unsigned_overflow_must_wrap_in_pytorch_and_not_in_onnx():
    text = "(uint8[2] a, uint8[2] b) => (uint8[2] y) { y = Sub(a, b) }"
    case = case_of(text, a=[1, 5], b=[2, 2])
    assert [outcome(case, y).verdict.is_bug for y in ([255, 3], [0, 3], [0, 4])] == [0, 0, 1]
    assert outcome(case, [0, 3], format_name="torch").verdict is Verdict.MISMATCH


def test_run_error_is_excused_only_where_a_rewrite_may_trap():
    nodes, error = "d = Sub(a, b) y = Div(a, d)", Outcome(Verdict.ERROR, Stage.RUN, "by zero")
    assert outcome(scalars(nodes, "uint8", "uint8", a=1, b=2), error).verdict is Verdict.PASS
    assert outcome(scalars(nodes, "uint8", "uint8", a=3, b=2), error) is error


def test_fused_softmax_of_onnxruntime_raises_no_alarm():
    case = case_of(
        "(uint8[64,7] x) => (uint8[64,7] y) <float s = {0.03}, uint8 z = {3}> "
        "{ f = DequantizeLinear(x, s, z) e = Softmax(f) y = QuantizeLinear(e, s, z) }",
        x=np.random.default_rng(0).integers(0, 100, (64, 7)),
    )
    assert examined(case, "onnxruntime", "all").verdict is Verdict.PASS


@pytest.mark.parametrize(
    ("case", "stated", "legal", "wrong"),
    [
        (scalars("y = Neg(x)", "double", "double", x=0.1), TO_SINGLE, -np.float32(0.1), -0.10001),
        (scalars("y = Floor(x)", "double", "double", x=3 - 1e-12), TO_SINGLE, 3, 9),
        (scalars("y = Exp(x)", "double", "double", x=1), TO_SINGLE, np.float32(np.e), 2.7185),
        (scalars("y = Cast<to = 11>(x)", "double", "int32", x=2**24 + 1), TO_SINGLE, 2**24, 2**25),
        (
            case_of("(int64[2] x) => (int64[2] y) { y = Mul(x, x) }", x=[2**16, 3]),
            TO_INT32,
            [0, 9],
            [0, 8],
        ),
    ],
)
def test_stated_precision_is_honoured(case, stated, legal, wrong):
    assert outcome(case, legal).verdict is Verdict.MISMATCH
    assert outcome(case, legal, computes_in=stated).verdict is Verdict.PASS
    assert outcome(case, wrong, computes_in=stated).verdict is Verdict.MISMATCH


def test_stated_accuracy_is_honoured_for_its_operator_alone():
    case = scalars("t = Tanh(x) y = Mul(t, k)", x=20, k=100)
    assert outcome(case, 100.09, accuracy={"Tanh": (1e-3, 0)}).verdict is Verdict.PASS
    assert outcome(case, 100.2, accuracy={"Tanh": (1e-3, 0)}).verdict is Verdict.MISMATCH
    assert outcome(case, 100.09, accuracy={"Exp": (1e-3, 0)}).verdict is Verdict.MISMATCH


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"computes_in": {"float32": "int32"}}, "not a narrower"),
        ({"computes_in": {"flaot64": "float32"}}, "did you mean 'float64'"),
        ({"accuracy": {"Tannh": (0, 0)}}, "did you mean 'Tanh'"),
        ({"accuracy": {"Tanh": 1e-3}}, "relative, absolute"),
    ],
)
def test_wrongly_stated_numerics_are_an_error(stated, words):
    with pytest.raises(UsageError, match=words):
        outcome(scalars("y = Neg(x)", x=1), -1, **stated)


def test_model_exec_honours_stated_precision_node_by_node(cli):
    nodes = " ".join(f"v{at + 1} = Sin(v{at})" for at in range(13))
    path = saved("model", scalars(nodes + " y = Neg(v13)", "double", "double", v0=0.7))
    plugin = (
        "from neuri.backends.onnxruntime import OnnxRuntime\n"
        "class Single(OnnxRuntime):\n"
        "    name, computes_in = 'single', {}\n"
        "    def compile(self, *arguments):\n"
        "        run = super().compile(*arguments)\n"
        "        return lambda x: [y.astype('float32').astype(y.dtype) for y in run(x)]\n"
        "BACKEND = Single\n"
    )
    for name, stated, code in (("silent", {}, 1), ("stating", TO_SINGLE, 0)):
        Path(f"{name}.py").write_text(plugin.replace("{}", repr(stated)))
        assert cli("model_exec", f"backend.type={name}.py", path).code == code


def test_reproducer_passes_a_rewritten_result_and_fails_on_the_bug(tmp_path):
    case, legal, wrong = REWRITES["distribution"]
    expected, failure = {"y": evaluate(case)["y"]}, outcome(case, wrong)
    script = reproducers(backend(), case, failure, expected, "title", 60)[0]
    for answer, code in ((legal, 0), (wrong, 1)):
        text = script.replace("session.run(None, inputs)", f"[np.array({answer}, np.float32)]")
        (path := tmp_path / "repro.py").write_text(text)
        done = subprocess.run([sys.executable, path], capture_output=True, text=True)
        assert (done.returncode, "BUG:" in done.stderr) == (code, bool(code))


def test_rewriting_back_end_raises_no_alarm():
    counts = rewrites.alarms(range(400))
    assert counts[rewrites.ALARMS] == 0
    assert counts[rewrites.SPARED] > 0


def test_error_of_a_tenth_of_a_percent_is_still_caught():
    counts = rewrites.sharpness(range(400))
    assert counts[rewrites.CAUGHT] >= 0.95 * counts[rewrites.PLANTED]
