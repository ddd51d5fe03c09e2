"""The headers that the fast build precompiles: Inductor's, less the parts that kernels rarely use.

g++ instantiates a precompiled header's templates anew for each unit, used or not. The parts left
out take over a quarter of that time. A kernel that needs one fails here, and Inductor builds it.
"""

import re
from functools import cache
from pathlib import Path

_PREFIX_PATH = "torch/csrc/inductor/cpp_prefix.h"
PREFIX = f"#include <{_PREFIX_PATH}>"
# Only the matrix products of `max_autotune` call these.
_GEMM_BLOCKING = re.compile(r"^inline [^\n]* _get_factors\(.*?(?=^struct amx_tilecfg)", re.M | re.S)
# Inductor generates no kernels for complex numbers.
_COMPLEX_VECTORS = [
    f"ATen/cpu/vec/vec{bits}/vec{bits}_complex_{kind}.h"
    for bits in (256, 512)
    for kind in ("float", "double")
]


@cache
def header_files() -> dict[str, str]:
    """Return `prefix.h` and the files that hide PyTorch's own, as text by relative path."""
    import torch

    original = Path(torch.__file__).parent / "include" / _PREFIX_PATH
    return {
        "prefix.h": f"{PREFIX}\n",
        _PREFIX_PATH: _GEMM_BLOCKING.sub("", original.read_text(encoding="utf-8")),
        **dict.fromkeys(_COMPLEX_VECTORS, ""),
    }
