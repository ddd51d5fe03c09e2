import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from neuri.backends.base import SCRATCH_VARIABLE, BackendSpec
from neuri.backends.inductor import caches, fast_build, headers, toolchain
from neuri.backends.registry import create
from tests.helpers import case_of, run_on

pytestmark = pytest.mark.usefixtures("warm_cache")
CASE = case_of("(float[64] x) => (float[64] y) { y = Neg(x) }", x=range(64))


@pytest.fixture(autouse=True)
def _empty_kernel_cache(monkeypatch, tmp_path):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(caches, "_KERNEL_FOLDERS", 0)


def kernels(**options):
    """Run the case, and return the source of each kernel that Inductor built by itself."""
    assert run_on(CASE, "pt2", "inductor", options=options)["y"][5] == -5
    sources = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.main.cpp")
    return [path.read_text() for path in sources]


def test_options_reach_the_kernel_and_a_full_cache_is_emptied():
    assert ["Vectorized" in text for text in kernels(cpp__simdlen=1)] == [False]
    assert ["Vectorized" in text for text in kernels()] == [True]


def test_fast_build_takes_over_with_the_quickest_compiler():
    assert kernels(fast_build=True) == []
    compiler = toolchain.find_toolchain(threaded=False).command[0]
    assert ("clang" in compiler) == any(map(shutil.which, toolchain._CLANGS))


def test_headers_that_are_left_out_exist_in_this_pytorch():
    include = Path(pytest.importorskip("torch").__file__).parent / "include"
    replacements = {name: text for name, text in headers.header_files().items() if "/" in name}
    assert len(replacements) == 5
    for name, text in replacements.items():
        assert len(text) < len((include / name).read_text())
        assert "mm_get_thread_blocking" not in text


def test_fast_build_runs_threaded_kernels_with_gcc():
    assert kernels(fast_build=True, threads=2) == []
    assert toolchain.find_toolchain(threaded=True).command[0].endswith("g++")


@pytest.mark.parametrize(
    ("name", "replacement"), [("is_available", lambda: False), ("build_unit", lambda _: None)]
)
def test_inductor_builds_what_the_fast_build_cannot(monkeypatch, name, replacement):
    monkeypatch.setattr(fast_build, name, replacement)
    assert len(kernels(fast_build=True)) == 1


def test_patterns_that_a_compile_applies_are_named():
    text = """(float[4,4] a, float[4,4] b, float[4] c) => (float[4,4] y) {
        m = MatMul(a, b) y = Add(m, c) }"""
    case = case_of(text, a=np.eye(4), b=np.eye(4), c=range(4))
    backend = create(BackendSpec("pt2", format="torch"))
    run_on(case, "pt2", "inductor", options={"fast_build": True})
    assert backend.fired(None) == ["addmm"]
    assert {"addmm", "sfdp_pattern_1"} < set(backend.watched_passes())
