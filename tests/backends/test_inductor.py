import os
from pathlib import Path

from neuri.backends import pt2
from neuri.backends.base import SCRATCH_VARIABLE
from tests.helpers import case_of, run_on

CASE = case_of("(float[64] x) => (float[64] y) { y = Neg(x) }", x=range(64))


def kernels(**options):
    assert run_on(CASE, "pt2", "inductor", options=options)["y"][5] == -5
    sources = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.main.cpp")
    return [path.read_text() for path in sources]


def test_options_reach_the_kernel_and_a_full_cache_is_emptied(monkeypatch, tmp_path):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(pt2, "_KERNEL_FOLDERS", 0)
    assert ["Vectorized" in text for text in kernels(cpp__simdlen=1)] == [False]
    assert ["Vectorized" in text for text in kernels()] == [True]
