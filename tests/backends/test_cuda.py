import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.execution.job import Job
from neuri.execution.judge import judge
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from tests.helpers import SAFE, case_of, findings, read

_TORCH = "import torch; print(bool(torch.version.cuda))"
# Each prints whether its build has CUDA.
HAS_CUDA = {
    "onnxruntime": "import onnxruntime as o; print('CUDA' in str(o.get_available_providers()))",
    "tvm": "import tvm; print(bool(tvm.get_global_func('target.build.cuda', True)))",
    "pt2": _TORCH,
    "torchjit": _TORCH,
    "xla": "import tensorflow as tf; print(tf.test.is_built_with_cuda())",
}
every_backend = pytest.mark.parametrize("name", HAS_CUDA)
# It runs on the CPU, and fails as CUDA does.
IMITATION = """\
import os
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create


class Imitation(Backend):
    name, targets, is_spoilt = "imitation", ("cpu", "cuda"), False

    def load(self):
        with open({log!r}, "a") as log:
            print(os.environ.get("CUDA_VISIBLE_DEVICES"), file=log)
        return create(BackendSpec("onnxruntime")).load()

    def compile(self, model, level, enter):
        Imitation.is_spoilt |= b"Tanh" in model
        if Imitation.is_spoilt:
            raise RuntimeError({message!r})
        return create(BackendSpec("onnxruntime")).compile(model, "none", enter)


BACKEND = Imitation
"""


def fuzz(cli, name):
    keys = (f"backend.type={name}", "backend.target=cuda", "fuzz.max_tests=3", "fuzz.jobs=1")
    return cli("fuzz", *keys, *SAFE, "mgen.max_nodes=4")


def fuzz_imitation(cli, message, *keys):
    path, log = Path("imitation.py").absolute(), Path("devices").absolute()
    path.write_text(IMITATION.format(message=message, log=str(log)))
    keys = "backend.target=cuda", "fuzz.max_tests=30", "mgen.max_nodes=2", *keys
    assert cli("fuzz", f"backend.type={path}", *SAFE, *keys).code == 0
    return read("fuzz_report/summary.json")["verdicts"]


@every_backend
def test_without_a_gpu_nothing_runs_on_the_cpu_instead(cli, monkeypatch, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = fuzz(cli, name)
    assert (done.code, "CUDA" in done.err) == (2, True)


@every_backend
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_gpu_gives_right_answers(cli, name):
    if subprocess.check_output([sys.executable, "-c", HAS_CUDA[name]]).split()[-1] == b"False":
        pytest.skip(f"this build of {name} has no CUDA")
    done = fuzz(cli, name)
    assert done.code == 0, done.err
    assert read("fuzz_report/summary.json")["verdicts"]["pass"] == 3


def test_an_error_on_cuda_spoils_no_later_test(cli):
    verdicts = fuzz_imitation(cli, "an illegal memory access was encountered", "fuzz.save_test=all")
    with_tanh = sum(b"Tanh" in path.read_bytes() for path in Path("all").glob("*/model.onnx"))
    assert (verdicts["error"], verdicts["pass"]) == (with_tanh, 30 - with_tanh)
    assert [finding["ops"] for finding in findings()] == [["Tanh"]]


def test_a_full_gpu_is_no_finding_and_workers_are_spread_over_gpus(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr("neuri.config.workers.cores", lambda: 64)
    assert fuzz_imitation(cli, "CUDA out of memory")["invalid"] > 0
    assert (findings(), sorted(Path("devices").read_text().split())) == ([], ["3", "3", "5", "5"])


@pytest.mark.parametrize(
    ("target", "error", "verdict"),
    [
        ("cuda", 1e-7, Verdict.PASS),
        ("cpu", 1e-7, Verdict.MISMATCH),
        ("cuda", 1e-3, Verdict.MISMATCH),
    ],
)
def test_convolution_of_zeros_may_have_the_error_of_an_fft_on_cuda(target, error, verdict):
    case = case_of(
        "(float[1,1,4] x, float[1,1,2] w) => (float[1,1,3] y) { y = Conv(x, w) }",
        x=[[[0, 0, 0, 1]]],
        w=[[[1, 1]]],
    )
    job = Job.of(case, create(BackendSpec("onnxruntime", target=target)))
    result = job.named([np.array([[[error, 0, 1]]], np.float32)])
    assert judge(case, evaluate(case), job, result, None).verdict is verdict


def test_tvm_has_fast_maths_off_in_the_sandbox_and_in_scripts(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (backend := create(BackendSpec("tvm", target="cuda"))).load()
    assert os.environ["TVM_CUDA_NVCC_NO_FAST_MATH"] == os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    assert 'os.environ["TVM_CUDA_NVCC_NO_FAST_MATH"] = "1"' in backend.script(()).imports
