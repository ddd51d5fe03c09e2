"""Switching tools on."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from neuri.instrument.core import ACTIVE, Tool


@contextmanager
def apply(*tools: Tool) -> Iterator[None]:
    """Apply the tools, within the block, to `run_onnx` and the frameworks already imported."""
    for tool in tools:
        if not isinstance(tool, Tool):
            raise TypeError(f"apply() takes instances of Tool, not {tool!r}")
    count = len(ACTIVE)
    with ExitStack() as stack:
        if not count and sys.modules.get("torch"):
            from neuri.instrument.torch_hook import Dispatch

            stack.enter_context(Dispatch())
        if not count and sys.modules.get("tensorflow"):
            from neuri.instrument.tensorflow_hook import op_callback

            stack.enter_context(op_callback())
        ACTIVE.extend(tools or [Tool()])
        try:
            yield
        finally:
            del ACTIVE[count:]
