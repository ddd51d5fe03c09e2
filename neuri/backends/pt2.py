"""torch.compile."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from neuri.backends._pytorch import PyTorchBackend
from neuri.backends.base import Compiled, Script, scratch_folder

# Inductor's optimisations in the order in which they act, and the settings that switch each off.
_SWITCHES: dict[str, dict[str, Any]] = {
    "constant folding": {"joint_graph_constant_folding": False},
    "pattern matcher": {"pattern_matcher": False},
    "layout optimisation": {"layout_optimization": False},
    "buffer reuse": {"inplace_buffers": False, "allow_buffer_reuse": False},
    "fusion": {"max_fusion_size": 1},
    "vectorisation": {"cpp.simdlen": 1},
}


class Pt2(PyTorchBackend):
    name = "pt2"
    levels = ("eager", "aot_eager", "inductor")
    culprits: ClassVar = {"eager": "dynamo", "aot_eager": "aot_autograd", "inductor": "inductor"}
    pass_switch = "disabled_passes"
    # The rest are Inductor's own settings, with `__` for a dot.
    defaults: ClassVar[Mapping[str, Any]] = {
        "disabled_passes": (),
        "cpp__simdlen": 0,
        "cpp_wrapper": False,
        "freezing": False,
        "layout_optimization": True,
        "max_autotune": False,
        "max_fusion_size": 64,
        "pattern_matcher": True,
    }
    remedies: ClassVar = {
        "C++ compiler": "install one (apt install g++), or name it in CXX",
        "Python.h": "install Python's headers (apt install python3-dev)",
    }
    timeout = 180.0
    input_sets = 4
    nodes = 40

    def load(self) -> str:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(scratch_folder(), "inductor")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(scratch_folder(), "inductor", "triton")
        import torch._dynamo
        import torch._inductor.compile_fx  # noqa: F401

        return super().load()

    def _settings(self) -> dict[str, Any]:
        settings = {
            name.replace("__", "."): value
            for name, value in self.options.items()
            if name != self.pass_switch and value != Pt2.defaults.get(name, value)
        }
        for name in self.options[self.pass_switch]:
            settings |= _SWITCHES[name.removeprefix("inductor: ")]
        return settings

    def passes(self, level: str) -> list[str]:
        return [f"inductor: {name}" for name in _SWITCHES] if level == "inductor" else []

    def transform_lines(self, example: str) -> list[str]:
        return [
            *[f"torch._inductor.config.{key} = {value}" for key, value in self._settings().items()],
            f'compiled = torch.compile(model, backend="{self.level}", fullgraph=True)',
            *([f"compiled(*{example})"] if self.spec.other_example else []),
        ]

    def script(self, operators: Collection[str]) -> Script:
        imports = "import torch._inductor.config" if self._settings() else ""
        return super().script(operators)._replace(imports=imports)

    def transform(self, model: Any, example: Callable[[], Any], level: str) -> Any:
        import torch

        # Otherwise graphs that share a `forward` run eagerly after the eighth.
        torch._dynamo.reset()
        torch._dynamo.config.suppress_errors = False

        def witnessed(*arguments: Any) -> tuple[Any, bool]:
            return model(*arguments), torch.compiler.is_compiling()

        compiled = torch.compile(witnessed, backend=level, fullgraph=True, dynamic=False)

        def call(*arguments: Any) -> Any:
            outputs, was_compiled = compiled(*arguments)
            if not was_compiled:
                raise RuntimeError("torch.compile ran the model eagerly; is it switched off?")
            return outputs

        return call

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        import torch

        _trim_cache()
        run = super().compile(model, level, enter)
        # Compiling happens in the first call, and for gradients in the first backward pass.
        # The graph cache is off: no graph comes twice, and a replay must compile again.
        with torch._inductor.config.patch({"fx_graph_cache": False, **self._settings()}):
            run(model.example)
        return run

    def origin(self, stack: Sequence[str]) -> str:
        """Give Inductor's generated files one name, since each is named by a model's hash."""
        return re.sub(r"^c[a-z2-7]{40,}\.py:.*", "generated code", super().origin(stack))

    def gist(self, message: str) -> str:
        lines = [line for line in message.splitlines() if line.strip()]
        if "C++ compile error" in lines[0]:
            lines = [
                line.partition(": error: ")[2] for line in lines if ": error: " in line
            ] or lines
            return f"C++ compile error: {lines[0]}"
        return " ".join(lines[:2]) if lines[0].endswith("raised:") else lines[0]


_KERNEL_FOLDERS = 200


def _trim_cache() -> None:
    """Empty Inductor's cache when it is large. Each graph adds 0.4 MB, in two-letter folders."""
    from torch._inductor.utils import clear_caches

    folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]
    if os.path.isdir(folder) and len(os.listdir(folder)) > _KERNEL_FOLDERS:
        clear_caches()
        shutil.rmtree(folder, ignore_errors=True)


BACKEND = Pt2
