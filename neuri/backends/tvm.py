"""Apache TVM, through the Relax front end for ONNX."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from neuri.abstract.source import Source
from neuri.backends._pytorch import instantiate
from neuri.backends.base import Backend, Compiled

_GRAPH_PASSES = (
    "DecomposeOpsForInference",
    "CanonicalizeBindings",
    "EliminateCommonSubexpr",
    "FoldConstant",
    "RemoveRedundantReshape",
    "ExpandMatmulOfSum",
    "ReorderPermuteDimsAfterConcat",
    "ReorderTakeAfterMatmul",
    "AdjustMatmulOrder",
    "CombineParallelMatmul",
    "DeadCodeElimination",
)
# TVM raises the same classes for a missing feature and for a bug, so the words decide.
_IMPORTER_LIMITS = re.compile(
    r"not (yet |currently )?supported|unsupported|only .*(supported|supports?)|unknown dtype"
    r"|requires the input tensor to have float dtype|is unknown at compile time",
    re.IGNORECASE,
)
_CODEGEN_LIMITS = re.compile(
    r"power only applies to float|unknown intrinsic|Unsupported coordinate_transformation_mode"
)
# Messages quote whole IR nodes, which bury the point and differ from one model to the next.
_VERBOSE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r'ir\.Op\(span=.*?name="([\w.]+)".*?support_level=\d+\)', r"\1"),
        (r"\.\s+However, (the expression )?(R\.\w+)\(.*", r", in \2"),
        (r"\.\s+However, the LHS .*", ""),
        (r"(LLVM module verification failed) with the following errors: \n", r"\1: "),
    )
]


def _from_onnx(model: bytes, enter: Callable[[str], None]) -> tuple[Any, list[str], bool]:
    """Return the module, its inputs' names, and whether it returns a tuple."""
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    enter("import")
    proto = onnx.load_from_string(model)
    constants = {tensor.name for tensor in proto.graph.initializer}
    names = [info.name for info in proto.graph.input if info.name not in constants]
    return from_onnx(proto), names, len(proto.graph.output) > 1


def _from_torch(source: Source, enter: Callable[[str], None]) -> tuple[Any, list[str], bool]:
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    enter("export")
    module, model = instantiate(source)
    program = torch.export.export(model, module.arguments(source.example))
    enter("import")
    return from_exported_program(program), list(source.example), True


class Tvm(Backend):
    name = "tvm"
    formats = ("onnx", "torch")
    targets = ("cpu", "cuda")
    input_sets = 4
    # TVM's default pipeline does not fuse on the CPU; its pipeline for the target does.
    levels = ("none", "default", "fused", "all")
    install = "pip install 'neuri-fuzz[tvm]' (in a checkout: make install)"

    def load(self) -> str:
        # TVM imports PyTorch if it can, which costs each worker 2 s and 200 MB.
        hide_torch = "torch" not in sys.modules and self.spec.format == "onnx"
        if hide_torch:
            sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tvm
            import tvm.relax.frontend.onnx
        finally:
            if hide_torch:
                del sys.modules["torch"]
        return str(tvm.__version__)

    def _place(self, level: str) -> tuple[Any, Any]:
        """The device, and the target to compile for."""
        import tvm

        host = tvm.target.Target({"kind": "llvm"} | ({"opt-level": 0} if level == "none" else {}))
        if self.spec.target == "cpu":
            return tvm.cpu(), host
        if not tvm.cuda().exist:
            raise RuntimeError("TVM sees no CUDA device, or was built without CUDA")
        return tvm.cuda(), tvm.target.Target(tvm.target.Target.from_device(tvm.cuda()), host)

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        import tvm
        from tvm import relax

        device, target = self._place(level)
        front_end = _from_onnx if self.spec.format == "onnx" else _from_torch
        module, names, returns_tuple = front_end(model, enter)

        enter("compile")
        # Only the target's pipeline binds loops to a GPU's threads.
        fuses = level in ("fused", "all") or self.spec.target == "cuda"
        pipeline = relax.get_default_pipeline(target) if fuses else "default"
        # BatchNorm has no kernel until it is decomposed.
        passes = _GRAPH_PASSES if level == "all" else _GRAPH_PASSES[:1]
        with tvm.transform.PassContext(opt_level=0 if level == "none" else 3):
            for name in passes:
                module = getattr(relax.transform, name)()(module)
            executable = tvm.compile(module, target, relax_pipeline=pipeline)
        machine = relax.VirtualMachine(executable, device)

        def run(inputs: dict[str, Any]) -> list[Any]:
            result = machine["main"](*[tvm.runtime.tensor(inputs[name], device) for name in names])
            results = result if returns_tuple else [result]
            return [item.numpy() if hasattr(item, "numpy") else np.array(item) for item in results]

        return run

    def unsupported(self, stage: str, error: Exception) -> bool:
        if isinstance(error, NotImplementedError):
            return True
        limits = _IMPORTER_LIMITS if stage == "import" else _CODEGEN_LIMITS
        return bool(limits.search(str(error)))

    def gist(self, message: str) -> str:
        for pattern, replacement in _VERBOSE:
            message = pattern.sub(replacement, message)
        return super().gist(message)


BACKEND = Tvm
