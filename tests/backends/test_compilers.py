import os
import subprocess
import sys

import onnx
import pytest

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.formats.onnx.writer import to_onnx
from neuri.oracles.compare import judge_outputs
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from neuri.report.known_bugs import KnownBug
from tests.helpers import case_of, run_on

CHAIN = case_of(
    "(float[2,2] x, float[2,2] w) => (float[2,2] y, float[2,2] z) "
    "{ a = Gemm(x, w) b = Relu(a) c = Tanh(b) y = Neg(c) z = Abs(w) }",
    x=[[1, -2], [3, 0.5]],
    w=[[0.25, 1], [-1, 2]],
)
MODEL = to_onnx(CHAIN.graph).SerializeToString()
LEVELS = [
    (name, lvl) for name in ("onnxruntime", "tvm") for lvl in create(BackendSpec(name)).levels
]


def compile_with(name, optmax):
    backend = create(BackendSpec(name, optmax))
    backend.load()
    backend.compile(MODEL, backend.level, lambda stage: None)


@pytest.mark.parametrize(("name", "level"), LEVELS)
def test_every_level_gives_the_right_answer(name, level):
    assert (
        judge_outputs(run_on(CHAIN, name, level), CHAIN.graph, evaluate(CHAIN)).verdict
        is Verdict.PASS
    )


@pytest.mark.parametrize("optmax", [False, True])
def test_onnxruntime_fuses_only_with_optmax(optmax, monkeypatch):
    import onnxruntime

    def saving(model, options, real=onnxruntime.InferenceSession, **rest):
        monkeypatch.setattr(options, "optimized_model_filepath", "optimised.onnx")
        return real(model, options, **rest)

    monkeypatch.setattr(onnxruntime, "InferenceSession", saving)
    compile_with("onnxruntime", optmax)
    types = [node.op_type for node in onnx.load("optimised.onnx").graph.node]
    assert ("FusedGemm" in types) is optmax


@pytest.mark.parametrize("optmax", [False, True])
def test_tvm_fuses_only_with_optmax(optmax, monkeypatch):
    create(BackendSpec("tvm")).load()
    import tvm

    built, real = [], tvm.compile
    monkeypatch.setattr(tvm, "compile", lambda *a, **k: built.append(real(*a, **k)) or built[-1])
    compile_with("tvm", optmax)
    assert ("fused_matmul_relu" in built[0].as_text()) is optmax


def test_importing_the_package_switches_telemetry_off_and_loads_no_compiler():
    script = (
        "import os, sys, neuri.cli.fuzz, neuri.cli.model_exec, neuri.backends.tvm;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'],"
        "{'onnxruntime', 'tvm', 'torch'} & set(sys.modules))"
    )
    environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == "1 set()"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (BackendSpec("onnxruntim"), "did you mean 'onnxruntime'"),
        (BackendSpec("tvm", target="gpu"), "unknown target"),
        (BackendSpec("onnxruntime", options={"thread": 2}), "did you mean 'threads'"),
        (BackendSpec("onnxruntime", options={"threads": "two"}), "must be of type int"),
        (BackendSpec("onnxruntime", options={"level": "basik"}), "did you mean 'basic'"),
        (BackendSpec("missing.py"), "no back-end file"),
    ],
)
def test_wrong_settings_are_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        create(spec)


def test_tvms_converters_that_meet_an_unknown_shape_fail_alike():
    gists = set()
    for last in ("Flatten(s)", "GlobalLpPool(s)"):
        case = case_of(
            "(float[1,2,3] x, int64[1] a, int64[1] b) => (float[?,?] y) "
            f"{{ s = Slice(x, a, b) y = {last} }}",
            x=[[[1, 2, 3], [4, 5, 6]]],
            a=[0],
            b=[1],
        )
        with pytest.raises(ValueError, match="NoneType") as raised:
            run_on(case, "tvm")
        gists.add(create(BackendSpec("tvm")).gist(str(raised.value)))
    assert gists == {"a converter fails on a tensor of unknown shape"}


def test_tflites_version_falls_in_a_known_bugs_range_of_tensorflows():
    version, converter = (
        create(BackendSpec(n, format="tensorflow")).load() for n in ("tflite", "xla")
    )
    for versions, holds in ((f">={converter}", True), (converter, True), (f"<{converter}", False)):
        assert KnownBug("tflite", "a signature", versions).holds_for(version) is holds
