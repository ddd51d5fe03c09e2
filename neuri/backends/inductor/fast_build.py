"""Taking over Inductor's C++ builds, so that all kernels of a graph are built at once."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from neuri.backends.inductor.caches import forget_modules
from neuri.backends.inductor.patching import replaced
from neuri.backends.inductor.shortcuts import shortcuts
from neuri.backends.inductor.unit import KernelSource, build_unit


@cache
def is_available() -> bool:
    """Whether this system and this version of PyTorch have all that the fast build relies on."""
    try:
        from torch._inductor.async_compile import AsyncCompile
        from torch._inductor.codecache import CppPythonBindingsCodeCache
        from torch._inductor.cpp_builder import CppTorchDeviceOptions as Options
        from torch._inductor.cpu_vec_isa import pick_vec_isa  # noqa: F401

        hooks = [vars(AsyncCompile)[name] for name in ("cpp_pybinding", "wait")]
    except (ImportError, KeyError):
        return False
    getters = ("get_cflags", "get_definitions", "get_include_dirs", "get_passthrough_args")
    return (
        sys.platform == "linux"
        and [len(inspect.signature(hook).parameters) for hook in hooks] == [3, 2]
        and {"vec_isa", "device_type"} <= set(inspect.signature(Options).parameters)
        and all(hasattr(Options, name) for name in getters)
        and hasattr(CppPythonBindingsCodeCache, "load_pybinding")
    )


class _Kernel:
    """A kernel that is built with the others of its module, once they are all known."""

    function: Callable[..., None] | None = None

    def __init__(self, source: KernelSource) -> None:
        self.source = source

    def __call__(self, *arguments: Any) -> None:
        self.function = self.function or _build_plainly(self.source)
        self.function(*arguments)


def _build_plainly(source: KernelSource) -> Any:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return CppPythonBindingsCodeCache.load_pybinding(source.argtypes, source.text)


def _defer(compiler: Any, argtypes: Sequence[str], source_code: str) -> _Kernel:
    return _Kernel(KernelSource(argtypes, source_code))


def _build_all(scope: dict[str, Any]) -> None:
    """Build a module's kernels. If that fails Inductor builds them, and reports any error."""
    kernels = [value for value in scope.values() if isinstance(value, _Kernel)]
    if sources := [kernel.source for kernel in kernels]:
        functions = build_unit(sources) or list(map(_build_plainly, sources))
        for kernel, function in zip(kernels, functions, strict=True):
            kernel.function = function


@contextmanager
def fast_build(keeps_caches: bool = False) -> Iterator[None]:
    """Build each graph as one unoptimised unit, and skip work that does not change its code.

    The caches of compiled graphs are worth their cost only for a function that is compiled again.
    """
    from torch._inductor.async_compile import AsyncCompile

    wait = AsyncCompile.wait

    # Each generated module calls this after its last kernel.
    def build_and_wait(compiler: Any, scope: dict[str, Any]) -> None:
        _build_all(scope)
        wait(compiler, scope)

    with ExitStack() as stack:
        stack.callback(forget_modules)
        stack.enter_context(replaced(AsyncCompile, "cpp_pybinding", _defer))
        stack.enter_context(replaced(AsyncCompile, "wait", build_and_wait))
        stack.enter_context(shortcuts(keeps_caches))
        yield
