"""Inductor's own caches: which are emptied before a compile, and which are kept."""

import contextlib
import os
import shutil
import sys
from functools import cache
from pathlib import Path
from typing import Any

from neuri.backends.base import scratch_folder
from neuri.backends.inductor.user_cache import build_key, lasting_folder

# These are in the scratch folder.
_CACHE = "inductor"
_SCRIPT_TMPDIR = "inductor-scripts"
_CHECK_PASSED = "inductor-vector-check-passed"
_CHECK_FAILED = "inductor-vector-check-failed"
# These are in Inductor's cache.
_GRAPH_CACHES = ("fxgraph", "aotautograd", "dynamo")
# Each graph adds 0.4 MB, in two-letter folders.
_KERNEL_FOLDERS = 200


def use_scratch_folder() -> None:
    """Have Inductor keep its graphs and kernels in the scratch folder."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(scratch_folder(), _CACHE)
    os.environ["TRITON_CACHE_DIR"] = os.path.join(scratch_folder(), _CACHE, "triton")


def keep_headers() -> None:
    """Make Inductor's precompiled headers outlast this process, and let scripts find them.

    Inductor keeps them under the temporary folder that it saw on import. In a fork server that is
    the user's, and they stay there. In a child's subprocess it is deleted with the child.
    """
    codecache: Any = sys.modules["torch._inductor.codecache"]
    if not hasattr(codecache, "_HEADER_DIR"):
        return
    headers = Path(codecache._HEADER_DIR)
    link = Path(scratch_folder(), _SCRIPT_TMPDIR, *headers.parts[-2:])
    if headers.is_relative_to(scratch_folder()):
        codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = str(link), str(link / "locks")
        return
    with contextlib.suppress(OSError):
        headers.mkdir(parents=True, exist_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(headers)


@cache
def remember_vector_checks() -> None:
    """Have Inductor skip each trial build of vector code that has passed before."""
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler
        from torch._inductor.cpu_vec_isa import VecISA

        check_build = VecISA.check_build
    except (ImportError, AttributeError):
        return

    def check_once(self: Any, code: str) -> bool:
        key = build_key(get_cpp_compiler(), code, self.build_arch_flags(), *self.build_macro())
        record = lasting_folder() / f"{key}.passed"
        passed = record.exists() or check_build(self, code)
        with contextlib.suppress(OSError):
            if passed:
                record.touch()
            Path(scratch_folder(), _CHECK_PASSED if passed else _CHECK_FAILED).touch()
        return passed

    VecISA.check_build = check_once


def forget_graphs() -> None:
    """Empty the caches of compiled graphs, and that of kernels when it is large."""
    import torch
    from torch._inductor import utils

    # Otherwise graphs that share a `forward` run eagerly after the eighth.
    torch._dynamo.reset()
    forget_modules()
    folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]
    _remove_graphs(folder)
    if os.path.isdir(folder) and len(os.listdir(folder)) > _KERNEL_FOLDERS:
        # Up to PyTorch 2.7 it has only the second name.
        (getattr(utils, "clear_caches", None) or utils.clear_inductor_caches)()
        shutil.rmtree(folder, ignore_errors=True)


def forget_modules() -> None:
    """Drop Inductor's generated modules, which hold their kernels however those were built."""
    from torch._inductor.codecache import PyCodeCache

    for module in getattr(PyCodeCache, "modules", ()):
        sys.modules.pop(module.__name__, None)
    PyCodeCache.cache_clear()


def _remove_graphs(folder: str) -> None:
    for name in _GRAPH_CACHES:
        shutil.rmtree(os.path.join(folder, name), ignore_errors=True)


def script_environment(scratch: str) -> dict[str, str]:
    """Empty a sandbox's graph caches, and return the variables that lend a script the others."""
    folder, temporary = os.path.join(scratch, _CACHE), os.path.join(scratch, _SCRIPT_TMPDIR)
    _remove_graphs(folder)
    os.makedirs(temporary, exist_ok=True)
    variables = {
        "TMPDIR": temporary,
        "TORCHINDUCTOR_CACHE_DIR": folder,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    if Path(scratch, _CHECK_PASSED).exists() and not Path(scratch, _CHECK_FAILED).exists():
        variables["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    return variables
