"""Joining a graph's kernels into one translation unit, and calling them through ctypes."""

import _ctypes
import ctypes
import itertools
import re
import struct
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neuri.backends.inductor.headers import PREFIX
from neuri.backends.inductor.toolchain import BUILD_ERRORS, find_toolchain

_ENTRY = re.compile(r'extern "C"\s+void\s+kernel\(')
# Each argument takes eight bytes, packed as `struct` spells it. A pointer is "Q".
_SCALARS = {"int64_t": "q", "uintptr_t": "Q", "float": "f4x"}
_HEAD = """
static const char* keep(const char* text) {
    static char message[4096];
    return __builtin_strncpy(message, text, sizeof message - 1);
}
"""
# Kernels throw on an index out of range, and on an integer division by zero.
_KERNEL = """
namespace unit{number} {{
{source}
}}
extern "C" __attribute__((visibility("default"))) const char* call{number}(int64_t* slots) {{
    try {{ unit{number}::kernel({arguments}); }}
    catch (const std::exception& error) {{ return keep(error.what()); }}
    catch (...) {{ return "unhandled error"; }}
    return nullptr;
}}
"""
# The loader knows a library by its path, so no two may share one.
_serial_numbers = itertools.count()


class KernelSource(NamedTuple):
    """What Inductor asks to have built."""

    argtypes: Sequence[str]
    text: str


def build_unit(kernels: Sequence[KernelSource]) -> list[Callable[..., None]] | None:
    """Return a function for each kernel, or None if they cannot be built together."""
    if not all(map(_fits, kernels)):
        return None
    toolchain = find_toolchain(any("#pragma omp parallel" in kernel.text for kernel in kernels))
    if toolchain is None:
        return None
    source = _HEAD + "".join(itertools.starmap(_in_namespace, enumerate(kernels)))
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"unit{next(_serial_numbers)}.so")
            toolchain.build(source, path)
            library = ctypes.CDLL(str(path))
    except BUILD_ERRORS:
        return None
    # Each function refers to the library, which is unloaded after the last of them.
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return [_bind(library[f"call{n}"], kernel.argtypes) for n, kernel in enumerate(kernels)]


def _packing(argtype: str) -> str:
    return "Q" if argtype.endswith("*") else _SCALARS.get(argtype.removeprefix("const "), "")


def _fits(kernel: KernelSource) -> bool:
    has_includes = "#include" in kernel.text.replace(PREFIX, "")
    has_one_entry = len(_ENTRY.findall(kernel.text)) == 1
    return has_one_entry and not has_includes and all(map(_packing, kernel.argtypes))


def _in_namespace(number: int, kernel: KernelSource) -> str:
    source = _ENTRY.sub("static void kernel(", kernel.text.replace(PREFIX, ""))
    arguments = ", ".join(f"*({kind}*)(slots + {n})" for n, kind in enumerate(kernel.argtypes))
    return _KERNEL.format(number=number, source=source, arguments=arguments)


def _bind(function: Any, argtypes: Sequence[str]) -> Callable[..., None]:
    function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_char_p
    slots = struct.Struct("=" + "".join(map(_packing, argtypes)))
    converters = [_converter(kind) for kind in argtypes]

    def call(*arguments: Any) -> None:
        values = [convert(each) for convert, each in zip(converters, arguments, strict=True)]
        if (error := function(slots.pack(*values))) is not None:
            raise RuntimeError(error.decode(errors="replace"))

    return call


def _converter(argtype: str) -> Callable[[Any], Any]:
    if argtype.endswith("*"):
        return lambda tensor: tensor.data_ptr()
    if argtype.endswith("float"):
        # `struct` refuses a number that C would round to infinity.
        return lambda number: ctypes.c_float(number).value
    return lambda number: number
