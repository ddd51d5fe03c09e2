"""Apache TVM, through the Relax front end for ONNX."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from random import Random
from typing import Any, ClassVar

import numpy as np

from neuri.abstract.source import Source
from neuri.backends._pytorch import MODEL_LINES, instantiate
from neuri.backends._tvm_schedules import scheduled
from neuri.backends.base import Backend, Compiled, Script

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
# Those of the pipelines' passes that a model can do without. The last stands for LLVM's own.
_FUSING_PASSES = ("FoldConstant", "FuseOps")
_LOOP_PASSES = ("tirx.StorageRewrite", "tirx.CommonSubexprElim", "LLVM")
# TVM raises the same classes for a missing feature and for a bug, so the words decide.
_IMPORTER_LIMITS = re.compile(
    r"not (yet |currently )?supported|unsupported|only .*(supported|supports?)|unknown dtype"
    r"|requires the input tensor to have float dtype|is unknown at compile time"
    r"|must be a constant|for Relax frontend|Missing outputs during"
    r"|does not support(?! ShapeExpr)|requires (a statically known|dimensions names to match)",
    re.IGNORECASE,
)
_CODEGEN_LIMITS = re.compile(
    r"power only applies to float|unknown intrinsic|Unsupported coordinate_transformation_mode"
    r"|only supports? |Unsupported input dtype"
)
_CONVERTER = re.compile(r"onnx_frontend\.py:(?!ONNXGraphImporter)\w+\.")
# Messages quote whole IR nodes, which bury the point and differ from one model to the next.
_VERBOSE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r'ir\.Op\(span=.*?name="([\w.]+)".*?support_level=\d+\)', r"\1"),
        (r"\.\s+However, (the expression )?(R\.\w+)\(.*", r", in \2"),
        (r"\.\s+However, the LHS .*", ""),
        (r"(in source layout)[A-Z]*", r"\1"),
        (r"(but received) .*(; use MatchCast)", r"\1 none\2"),
        (r"(or a real number), not '\w+'", r"\1"),
        (r"(PrimExpr) .* (in function)", r"\1 \2"),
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
    defaults: ClassVar[Mapping[str, Any]] = {
        "disabled_passes": (),
        "layout": "",
        "mcpu": "",
        "schedule_seed": 0,
    }
    varied: ClassVar = {
        "level": "",
        "disabled_passes": "",
        "layout": "ConvertLayout",
        "mcpu": "code for the host's CPU",
        "schedule_seed": "a sampled schedule",
    }
    takes_dynamic = True
    pass_switch = "disabled_passes"
    install = "pip install 'neuri-fuzz[tvm]' (in a checkout: make install)"

    def unneeded(self) -> tuple[str, ...]:
        """PyTorch would cost each process 2 s and 200 MB."""
        return ("torch",) * (self.spec.format == "onnx")

    def load(self) -> str:
        hide_torch = "torch" not in sys.modules and "torch" in self.unneeded()
        if hide_torch:
            sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tvm
            import tvm.relax.frontend.onnx
        finally:
            if hide_torch:
                del sys.modules["torch"]
        return str(tvm.__version__)

    def _host(self, level: str) -> dict[str, Any]:
        is_plain = level == "none" or "LLVM" in self.options[self.pass_switch]
        return {"kind": "llvm"} | ({"opt-level": 0} if is_plain else {})

    def _host_cpu(self) -> dict[str, Any]:
        from tvm.target.codegen import llvm_get_system_cpu

        name = self.options["mcpu"]
        return {"mcpu": llvm_get_system_cpu() if name == "host" else name} if name else {}

    def _layouts(self) -> dict[str, list[str]]:
        layout = self.options["layout"]
        kernel = layout.replace("N", "O").replace("C", "I")
        return {"relax.nn.conv2d": [layout, kernel]} if layout else {}

    def vary(self, random: Random) -> dict[str, Any]:
        """The first level takes a third of the time, and shows every fault of the importer."""
        if self.spec.target != "cpu":
            return {}
        if random.random() < 0.45:
            return {"level": self.levels[0]}
        options = {
            "level": random.choice(self.levels[1:-1]),
            "disabled_passes": (random.choice(_FUSING_PASSES),),
            "layout": "NHWC",
            "mcpu": "host",
            "schedule_seed": random.randrange(1, 1 << 30),
        }
        return {name: value for name, value in options.items() if random.random() < 0.15}

    def _place(self, level: str) -> tuple[Any, Any]:
        """The device, and the target to compile for."""
        import tvm

        host = tvm.target.Target(self._host(level) | self._host_cpu())
        if self.spec.target == "cpu":
            return tvm.cpu(), host
        if not tvm.cuda().exist:
            raise RuntimeError("TVM sees no CUDA device, or was built without CUDA")
        return tvm.cuda(), tvm.target.Target(tvm.target.Target.from_device(tvm.cuda()), host)

    def _fuses(self, level: str) -> bool:
        # Only the target's pipeline binds loops to a GPU's threads.
        return level in ("fused", "all") or self.spec.target == "cuda"

    def _graph_passes(self, level: str) -> list[str]:
        # BatchNorm has no kernel until it is decomposed.
        names = _GRAPH_PASSES if level == "all" else _GRAPH_PASSES[:1]
        return [name for name in names if name not in self.options[self.pass_switch]]

    def _context(self, level: str) -> dict[str, Any]:
        context: dict[str, Any] = {"opt_level": 0 if level == "none" else 3}
        disabled = list(self.options[self.pass_switch])
        return context | ({"disabled_pass": disabled} if disabled else {})

    def passes(self, level: str) -> list[str]:
        added = {"default": _LOOP_PASSES, "fused": _FUSING_PASSES, "all": _GRAPH_PASSES[1:]}
        return list(added.get(level, ()))

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        import tvm
        from tvm import relax

        device, target = self._place(level)
        front_end = _from_onnx if self.spec.format == "onnx" else _from_torch
        module, names, returns_tuple = front_end(model, enter)

        enter("compile")
        pipeline = relax.get_default_pipeline(target) if self._fuses(level) else "default"
        with tvm.transform.PassContext(**self._context(level)):
            for name in self._graph_passes(level):
                module = getattr(relax.transform, name)()(module)
            if layouts := self._layouts():
                module = relax.transform.ConvertLayout(layouts)(module)
            if seed := self.options["schedule_seed"]:
                module = scheduled(module, seed)
            executable = tvm.compile(module, target, relax_pipeline=pipeline)
        machine = relax.VirtualMachine(executable, device)

        def run(inputs: dict[str, Any]) -> list[Any]:
            result = machine["main"](*[tvm.runtime.tensor(inputs[name], device) for name in names])
            results = result if returns_tuple else [result]
            return [item.numpy() if hasattr(item, "numpy") else np.array(item) for item in results]

        return run

    def script(self, operators: Collection[str]) -> Script:
        level, imported = self.level, "from tvm.relax.frontend.onnx import from_onnx"
        lines = ["module = from_onnx(model)"]
        if self.spec.format == "torch":
            imported = "from tvm.relax.frontend.torch import from_exported_program"
            exported = "torch.export.export(model, arguments(example))"
            lines = [*MODEL_LINES, f"module = from_exported_program({exported})"]
        host, mcpu, seed = (
            str(self._host(level)),
            self.options["mcpu"],
            self.options["schedule_seed"],
        )
        if mcpu:
            cpu = "tvm.target.codegen.llvm_get_system_cpu()" if mcpu == "host" else ascii(mcpu)
            host += f' | {{"mcpu": {cpu}}}'
        lines += [f"device, target = tvm.{self.spec.target}(), tvm.target.Target({host})"]
        if self.spec.target == "cuda":
            lines += ["target = tvm.target.Target(tvm.target.Target.from_device(device), target)"]
        context = ", ".join(f"{key}={value}" for key, value in self._context(level).items())
        pipeline = ", relax_pipeline=relax.get_default_pipeline(target)" * self._fuses(level)
        lines += [
            f"with tvm.transform.PassContext({context}):",
            *[
                f"    module = relax.transform.{name}()(module)"
                for name in self._graph_passes(level)
            ],
            *[f"    module = relax.transform.ConvertLayout({self._layouts()!a})(module)"]
            * bool(self._layouts()),
            *[f"    module = scheduled(module, {seed})"] * bool(seed),
            f"    executable = tvm.compile(module, target{pipeline})",
            'main = relax.VirtualMachine(executable, device)["main"]',
            *["main(*[tvm.runtime.tensor(x, device) for x in inputs.values()])"] * self.runs_twice,
            "result = main(*[tvm.runtime.tensor(x, device) for x in inputs.values()])",
            "results = result if isinstance(result, tvm.ir.Array) else [result]",
            'return [y.numpy() if hasattr(y, "numpy") else np.array(y) for y in results]',
        ]
        lines = [inspect.getsource(scheduled)] * bool(seed) + lines
        return Script(f"import tvm\nfrom tvm import relax\n{imported}", "\n".join(lines))

    def origin(self, stack: Sequence[str]) -> str:
        """An importer's fault lies in its converter, whatever that then called."""
        converters = [frame for frame in stack if _CONVERTER.match(frame)]
        return super().origin(converters or stack)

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
