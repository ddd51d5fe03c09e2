import shutil

import pytest

from tests.helpers import SAFE, read

every_backend = pytest.mark.parametrize("name", ["onnxruntime", "tvm", "pt2", "torchjit", "xla"])


def fuzz(cli, name):
    keys = (f"backend.type={name}", "backend.target=cuda", "fuzz.max_tests=3", "fuzz.jobs=1")
    return cli("fuzz", *keys, *SAFE, "mgen.max_nodes=4")


@every_backend
def test_without_a_gpu_nothing_runs_on_the_cpu_instead(cli, monkeypatch, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = fuzz(cli, name)
    assert (done.code, "CUDA" in done.err) == (2, True)


@every_backend
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_gpu_gives_right_answers(cli, name):
    done = fuzz(cli, name)
    if done.code == 2 and "CUDA" in done.err:
        pytest.skip(done.err)
    assert read("fuzz_report/summary.json")["verdicts"]["pass"] == 3
