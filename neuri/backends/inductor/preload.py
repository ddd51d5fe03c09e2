"""Doing ahead, in a fork server, what Inductor would do in each child's first compile."""

import contextlib
import importlib
from functools import cache

_MODULES = (
    "torch._inductor.codegen.cpp",
    "torch._inductor.dtype_propagation",
)


@cache
def preload() -> None:
    """Import what a compile needs and register its patterns. This starts no thread."""
    import torch

    # Registering patterns asks about any GPU, and CUDA cannot be used in a fork after that.
    if torch.cuda.device_count():
        return
    for name in _MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # These are private. Whatever fails here is done, or reported, by the first compile.
    with contextlib.suppress(Exception):
        from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

        pre_grad.lazy_init()
        joint_graph.lazy_init(torch.device("cpu"))
        post_grad.lazy_init()
    with contextlib.suppress(Exception):
        from torch._inductor.codecache import torch_key

        torch_key()
