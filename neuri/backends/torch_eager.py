"""PyTorch with no compiler: what a compiler's wrong answer is checked against."""

import io
from collections.abc import Callable
from typing import Any

from neuri.abstract.samples import Entry, Trace
from neuri.abstract.source import Source
from neuri.backends._pytorch import PyTorchBackend, as_array, exported, instantiate
from neuri.backends.base import Compiled, Script
from neuri.backends.torch_calls import harvest, trace


class TorchEager(PyTorchBackend):
    name = "torch_eager"
    timeout = 20.0
    takes_programs = True
    recorded_share = 0.5

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        if model.variant is not None:
            return self.compile_program(model, lambda fn: fn)
        return super().compile(model, level, enter)

    def program_script(self) -> Script:
        """Eager mode is at fault where it disagrees with itself on contiguous arguments."""
        lines = [
            "def compiled(*args):  # Not compiled at all: the arguments are only made contiguous.",
            "    return fn(*[x.contiguous() if torch.is_tensor(x) else x for x in args])",
            "",
        ]
        return Script("", "\n".join(lines))

    def native(self, model: Any) -> dict[str, bytes]:
        import torch

        buffer = io.BytesIO()
        torch.save(instantiate(model)[1].state_dict(), buffer)
        return {"model.pth": buffer.getvalue()}

    def as_onnx(self, model: Any) -> bytes:
        return exported(model)

    def native_weights(self, path: str) -> dict[str, Any] | None:
        import torch

        state = torch.load(path, "cpu", weights_only=True)
        return {name: as_array(tensor) for name, tensor in state.items()}

    def op_db_names(self) -> list[str]:
        return harvest.names()

    def op_db_entry(self, name: str) -> Entry | None:
        return harvest.entry(name)

    def trace(self, source: Source) -> Trace:
        """Record the calls that the source's `fn` makes on its `inputs()`."""
        module = source.module()
        if missing := [name for name in ("fn", "inputs") if not hasattr(module, name)]:
            raise ValueError(f"it does not define {' or '.join(missing)}")
        return trace(module.fn, module.inputs)


BACKEND = TorchEager
