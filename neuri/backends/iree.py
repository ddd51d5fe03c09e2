"""IREE, through its ONNX importer."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

from neuri.backends.base import Backend, Compiled, Script

_FLAGS = (
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-disable-threading",
)
_STATED_LIMITS = re.compile(
    r"failed to legalize operation 'torch\.|not (currently |yet )?(supported|implemented)"
    r"|unsupported|unimplemented|only .* support",
    re.IGNORECASE,
)
_SCRIPT = """\
info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
module = info.create_module().operation
onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
flags = [
{flags}]
binary = iree.compiler.compile_str(
    str(module), input_type="onnx", target_backends=["llvm-cpu"], extra_args=flags
)
config = iree.runtime.Config("local-sync")
loaded = iree.runtime.VmModule.copy_buffer(config.vm_instance, binary)
function = iree.runtime.load_vm_module(loaded, config)[model.graph.name]
{first_run}result = function(*inputs.values())
return [np.array(y) for y in (result if isinstance(result, tuple) else [result])]"""
_IMPORTS = (
    "import iree.compiler\nimport iree.runtime\nfrom iree.compiler.extras import onnx_importer"
)


@cache
def _config() -> Any:
    import iree.runtime

    return iree.runtime.Config("local-sync")


class Iree(Backend):
    name = "iree"
    install = "pip install 'neuri-fuzz[iree]' (in a checkout: make install)"
    levels = ("O0", "O1", "O2", "O3")
    input_sets = 4
    takes_dynamic = True

    def load(self) -> str:
        import os

        # It would choose the runtime with Tracy, which listens on the network.
        os.environ.pop("IREE_PY_RUNTIME", None)
        import iree.compiler.extras.onnx_importer
        import iree.compiler.version
        import iree.runtime

        return str(iree.compiler.version.VERSION)

    def compile(self, model: bytes, level: str, enter: Callable[[str], None]) -> Compiled:
        import iree.compiler
        import iree.runtime
        import numpy as np
        import onnx
        from iree.compiler.extras import onnx_importer

        enter("import")
        proto = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), data_prop=True)
        info = onnx_importer.ModelInfo(proto)
        module = info.create_module().operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        enter("compile")
        binary = iree.compiler.compile_str(
            str(module),
            input_type="onnx",
            target_backends=["llvm-cpu"],
            extra_args=[*_FLAGS, f"--iree-opt-level={level}"],
        )
        loaded = iree.runtime.VmModule.copy_buffer(_config().vm_instance, binary)
        function = iree.runtime.load_vm_module(loaded, _config())[proto.graph.name]

        def run(inputs: dict[str, Any]) -> list[Any]:
            result = function(*inputs.values())
            return [np.array(y) for y in (result if isinstance(result, tuple) else [result])]

        return run

    def script(self, operators: Collection[str]) -> Script:
        flags = "".join(f'    "{flag}",\n' for flag in (*_FLAGS, f"--iree-opt-level={self.level}"))
        first_run = "".join(f"{x}\n" for x in self.first_run_lines("function(*first.values())"))
        return Script(_IMPORTS, _SCRIPT.format(flags=flags, first_run=first_run))

    def signal_of(self, error: Exception) -> int:
        found = re.search(r"^Error code: -(\d+)$", str(error), re.M)
        return int(found[1]) if found else 0

    def unsupported(self, stage: str, error: Exception) -> bool:
        return bool(_STATED_LIMITS.search(self.gist(str(error))))

    def gist(self, message: str) -> str:
        found = re.search(r"\berror: (.*)", message)
        return found[1] if found else super().gist(message)

    def origin(self, stack: Sequence[str]) -> str:
        """Name a frame only of the importer. The others wrap the compiler or the runtime."""
        frame = super().origin(stack)
        return frame if frame.startswith("onnx_importer.py") else ""


BACKEND = Iree
