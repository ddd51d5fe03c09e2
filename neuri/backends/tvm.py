"""Apache TVM, through the Relax front end for ONNX."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from neuri.abstract.tensor import Array, Arrays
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


class Tvm(Backend):
    name = "tvm"
    # TVM's default pipeline does not fuse on the CPU; its pipeline for the target does.
    levels = ("none", "default", "fused", "all")
    defaults: ClassVar[Mapping[str, Any]] = {}
    install = "pip install 'neuri-fuzz[tvm]' (in a checkout: make install)"

    def load(self) -> str:
        # TVM imports PyTorch if it can, which costs each worker 2 s and 200 MB.
        hide_torch = "torch" not in sys.modules
        if hide_torch:
            sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tvm
            import tvm.relax.frontend.onnx
        finally:
            if hide_torch:
                del sys.modules["torch"]
        return str(tvm.__version__)

    def compile(self, model: bytes, level: str, enter: Callable[[str], None]) -> Compiled:
        import onnx
        import tvm
        from tvm import relax
        from tvm.relax.frontend.onnx import from_onnx

        enter("import")
        proto = onnx.load_from_string(model)
        constants = {tensor.name for tensor in proto.graph.initializer}
        names = [info.name for info in proto.graph.input if info.name not in constants]
        module = from_onnx(proto)

        enter("compile")
        target = tvm.target.Target({"kind": "llvm"} | ({"opt-level": 0} if level == "none" else {}))
        pipeline = relax.get_default_pipeline(target) if level in ("fused", "all") else "default"
        # BatchNorm has no kernel until it is decomposed.
        passes = _GRAPH_PASSES if level == "all" else _GRAPH_PASSES[:1]
        with tvm.transform.PassContext(opt_level=0 if level == "none" else 3):
            for name in passes:
                module = getattr(relax.transform, name)()(module)
            executable = tvm.compile(module, target, relax_pipeline=pipeline)
        machine = relax.VirtualMachine(executable, tvm.cpu())

        def run(inputs: Arrays) -> list[Array]:
            result = machine["main"](*[tvm.runtime.tensor(inputs[name]) for name in names])
            results = result if len(proto.graph.output) > 1 else [result]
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
