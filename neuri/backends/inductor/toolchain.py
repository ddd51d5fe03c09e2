"""Compiling and linking C++ without optimisation, against a precompiled header."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from neuri.backends.inductor.headers import header_files
from neuri.backends.inductor.user_cache import build_key, lasting_folder

_CLANGS = ("clang++", *(f"clang++-{version}" for version in range(22, 13, -1)))
# Hidden, or a function that is not inlined could bind to PyTorch's copy for another processor.
_FLAGS = ("-O0", "-w", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector", "-pipe")
_CLANG_FLAGS = ("-fpch-instantiate-templates", "-fno-addrsig")
# A library with unique symbols cannot be unloaded.
_GCC_FLAGS = ("-fopenmp", "-fno-gnu-unique")
# Those of Inductor's flags that decide what the code means.
_KEPT_FLAGS = ("std=", "m", "DNDEBUG", "ffp-contract=", "fmath-errno", "fno-math-errno")
# clang gets no threaded kernels, so it needs no OpenMP headers.
_OMP_H = 'extern "C" { int omp_get_max_threads(); int omp_get_thread_num(); }\n'
_TRIAL = 'extern "C" float trial(float x) { return std::exp(x); }\n'
# A header takes up to 150 MB, and each upgrade of PyTorch or a compiler leaves some behind.
_HEADERS_KEPT = 8
_HOUR = 3600

BUILD_ERRORS = (OSError, subprocess.CalledProcessError)


@dataclass(frozen=True)
class Toolchain:
    """A compiler with its flags, and the folder of its precompiled header."""

    command: tuple[str, ...]
    folder: Path

    def compile(self, *arguments: str | Path, source: str = "") -> None:
        """Run the compiler, with this folder's headers ahead of PyTorch's."""
        compiler, *flags = self.command
        _run(compiler, "-I", self.folder, *flags, *arguments, source=source)

    def build(self, source: str, library: Path) -> None:
        """Write a shared library, and its object file beside it. Raises one of BUILD_ERRORS."""
        folder, compiled = self.folder, library.with_suffix(".o")
        include = ("-include", folder / "prefix.h")
        self.compile(*include, "-c", "-x", "c++", "-", "-o", compiled, source=source)
        parts = (folder / "crtbeginS.o", compiled, folder / "crtendS.o", folder / "torch.so")
        _run("ld", "-shared", "-Bsymbolic", "--eh-frame-hdr", "-o", library, *parts)


def find_toolchain(threaded: bool) -> Toolchain | None:
    """Return the quickest toolchain that works with Inductor's present settings, if any does.

    Threaded kernels go to g++, because clang's would need a second OpenMP runtime.
    """
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    isa = pick_vec_isa()
    for compiler in _installed(os.environ.get("PATH", ""), threaded):
        toolchain = _toolchain(compiler, _inductor_flags(isa), lasting_folder())
        if toolchain and not toolchain.folder.exists():
            _toolchain.cache_clear()
            toolchain = _toolchain(compiler, _inductor_flags(isa), lasting_folder())
        if toolchain:
            return toolchain
    return None


@cache
def _installed(path: str, threaded: bool) -> tuple[str, ...]:
    names = ("g++",) if threaded else (*_CLANGS, "g++")
    return tuple(filter(None, (shutil.which(name, path=path) for name in names)))


@cache
def _inductor_flags(isa: object) -> tuple[str, ...]:
    from torch._inductor.cpp_builder import CppTorchDeviceOptions

    options = CppTorchDeviceOptions(vec_isa=isa, device_type="cpu")
    return (
        *(f"-{flag}" for flag in options.get_cflags() if flag.startswith(_KEPT_FLAGS)),
        *(f"-D{name.strip()}" for name in options.get_definitions()),
        *(f"-I{folder}" for folder in options.get_include_dirs()),
        *" ".join(options.get_passthrough_args()).split(),
    )


@cache
def _toolchain(compiler: str, flags: tuple[str, ...], root: Path) -> Toolchain | None:
    import fcntl

    own = _CLANG_FLAGS if _is_clang(compiler) else _GCC_FLAGS
    command = (compiler, *_FLAGS, *own, *flags)
    with contextlib.suppress(*BUILD_ERRORS), open(root / "lock", "w") as lock:
        key = build_key(compiler, *command, _OMP_H, repr(header_files()))
        toolchain = Toolchain(command, root / key)
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The trial also fails if a system header has changed since, or a build was cut short.
        if not _works(toolchain):
            _remove_old(root)
            _precompile(toolchain)
            if not _works(toolchain):
                return None
        os.utime(toolchain.folder)
        return toolchain
    return None


def _is_clang(compiler: str) -> bool:
    return "clang" in os.path.basename(compiler)


def _works(toolchain: Toolchain) -> bool:
    if not (toolchain.folder / "prefix.h.gch").exists():
        return False
    with contextlib.suppress(*BUILD_ERRORS), tempfile.TemporaryDirectory() as folder:
        toolchain.build(_TRIAL, Path(folder, "trial.so"))
        return True
    return False


def _precompile(toolchain: Toolchain) -> None:
    """Fill the toolchain's folder. The precompiled header appears last, and all at once."""
    folder, compiler = toolchain.folder, toolchain.command[0]
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in header_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    if _is_clang(compiler):
        (folder / "omp.h").write_text(_OMP_H)
    for name in ("crtbeginS.o", "crtendS.o"):
        shutil.copy(_run(compiler, f"-print-file-name={name}").strip(), folder / name)
    # An empty library under PyTorch's name: it links at once, and the real one is already loaded.
    empty = ("-shared", "-nostdlib", "-Wl,-soname,libtorch_cpu.so", "-x", "c++", "-")
    _run(compiler, *empty, "-o", folder / "torch.so")
    partial = folder / "partial"
    toolchain.compile("-x", "c++-header", folder / "prefix.h", "-o", partial)
    partial.replace(folder / "prefix.h.gch")


def _remove_old(root: Path) -> None:
    """Delete the headers that were used longest ago, apart from any used in the last hour."""
    used = sorted((path.stat().st_mtime, path) for path in root.iterdir() if path.is_dir())
    for moment, folder in used[:-_HEADERS_KEPT]:
        if moment < time.time() - _HOUR:
            shutil.rmtree(folder, ignore_errors=True)


def _run(*command: str | Path, source: str = "") -> str:
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
