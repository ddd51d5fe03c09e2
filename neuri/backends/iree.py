"""IREE, through its ONNX importer."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, ClassVar

from neuri.backends.base import Backend, Compiled, Script

_FLAGS = ("--iree-llvmcpu-target-cpu=host", "--mlir-disable-threading")
# By default a float64 tensor becomes float32, in the model's interface too.
_FLOAT64, _KEEP_FLOAT64 = ",f64>", "--iree-input-demote-f64-to-f32=false"
_BROADCASTING = re.compile(
    r"Add|Sub|Mul|Div|Pow|Mod|Min|Max|Sum|Mean|And|Or|Xor|Equal|Where|PRelu|Expand"
    r"|(Less|Greater)(OrEqual)?|Bit(wise\w+|Shift)|MatMul(Integer)?"
)
_FIRST_PASS = "builtin.module(func.func(convert-torch-onnx-to-torch))"
_NO_CONVERTER = "failed to legalize operation 'torch."
_UNCONVERTED = re.compile(r'torch\.operator "(onnx\.\w+)"')
# An error may quote the whole operation, of which only the name of an ONNX operator tells anything.
_QUOTED = re.compile(r' that was explicitly marked illegal(?:.*?name = "(onnx\.\w+)")?.*')
# Where an error of the runtime arose, and what it passed through.
_PLACES = re.compile(r"^\w+: Error invoking function: \S+ |; while .*")
_STATED_LIMITS = re.compile(
    r"failed to legalize operation 'torch\.|not (currently |yet )?(supported|implemented)"
    r"|unsupported|unimplemented|only (.* )?support",
    re.IGNORECASE,
)
_SCRIPT = """\
info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
module = info.create_module().operation
onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
flags = [
{flags}]
if "{float64}" in str(module):
    flags.append("{keep_float64}")
binary = iree.compiler.compile_str(
    str(module), input_type="onnx", target_backends=["llvm-cpu"], extra_args=flags
)
config = iree.runtime.Config("local-sync")
loaded = iree.runtime.VmModule.copy_buffer(config.vm_instance, binary)
function = iree.runtime.load_vm_module(loaded, config)[model.graph.name]
{first_run}result = function(*inputs.values())
results = [y.to_host().copy() for y in (result if isinstance(result, tuple) else [result])]
# Its integers have no sign.
unsigned = [y.type.tensor_type.elem_type == onnx.TensorProto.UINT8 for y in model.graph.output]
return [y.view(np.uint8) if u and y.dtype == np.int8 else y for y, u in zip(results, unsigned)]"""
_IMPORTS = (
    "import iree.compiler\nimport iree.runtime\nfrom iree.compiler.extras import onnx_importer"
)


def _flags(level: str) -> list[str]:
    return [*_FLAGS, f"--iree-opt-level={level}"]


@cache
def _config() -> Any:
    import iree.runtime

    return iree.runtime.Config("local-sync")


@cache
def _context() -> Any:
    from iree.compiler import ir

    context = ir.Context()
    context.enable_multithreading(False)
    return context


def _check_converters(module: Any) -> None:
    """Raise if a node has no converter. This is the compiler's first pass, and a 50th of its time.

    It changes the module. Any other error is left for the compiler to give.
    """
    from iree.compiler import ir, passmanager

    try:
        passmanager.PassManager.parse(_FIRST_PASS, _context()).run(module)
    except ir.MLIRError as error:
        if _NO_CONVERTER in str(error):
            raise
        return
    # The pass leaves alone an operator that it has never heard of, and a later one refuses it.
    if left := _UNCONVERTED.search(str(module)):
        raise NotImplementedError(f"{_NO_CONVERTER}operator' {left[1]}")


def _shapes(model: Any) -> dict[str, list[int | None]]:
    graph = model.graph
    return {
        value.name: [d.dim_value if d.HasField("dim_value") else None for d in shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
        for shape in [value.type.tensor_type.shape]
    }


def _check_broadcasts(model: Any, inputs: dict[str, Any]) -> None:
    """Refuse inputs for which a size that the compiler could not know is a 1 that broadcasts.

    IREE assumes on purpose that this never happens: https://github.com/iree-org/iree/pull/15107
    """
    import onnx

    compiled = _shapes(model)
    if all(None not in shape for shape in compiled.values()):
        return
    (fixed := onnx.ModelProto()).CopyFrom(model)
    fixed.graph.ClearField("input")
    fixed.graph.ClearField("value_info")
    fixed.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in inputs.items())
    actual = _shapes(onnx.shape_inference.infer_shapes(fixed, data_prop=True))
    actual |= {tensor.name: list(tensor.dims) for tensor in fixed.graph.initializer}
    for node in (node for node in model.graph.node if _BROADCASTING.fullmatch(node.op_type)):
        # MatMul broadcasts all but its last two axes.
        first = 2 * node.op_type.startswith("MatMul")
        result = actual.get(node.output[0], [])[::-1]
        for name in node.input:
            axes = zip(
                compiled.get(name, [])[::-1], actual.get(name, [])[::-1], result, strict=False
            )
            if any(known is None and size == 1 != wide for known, size, wide in [*axes][first:]):
                raise NotImplementedError("broadcasting along an open dimension is not supported")


class Iree(Backend):
    name = "iree"
    install = "pip install 'neuri-fuzz[iree]' (in a checkout: make install)"
    levels = ("O0", "O1", "O2", "O3")
    input_sets = 4
    timeout = 15.0
    rare = ("float64",)
    # Its guide has models converted to this one, since many converters start near it.
    oldest_opset = 17
    # MLIR expands these into polynomials. Near 0, Tan has the absolute error of Sin's.
    accuracy: ClassVar = {"Atan": (4e-6, 0), "Tan": (0, 1e-6)}
    # It has no mathematical library to call for what it cannot expand.
    missing_features = rf"{Backend.missing_features}|undefined symbol|legalize operation 'math\."
    takes_dynamic = True
    quick_stage = "import"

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
        import onnx
        from iree.compiler.extras import onnx_importer

        enter("import")
        proto = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), data_prop=True)
        info = onnx_importer.ModelInfo(proto)
        module = info.create_module(_context()).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        text = str(module)
        _check_converters(module)
        enter("compile")
        binary = iree.compiler.compile_str(
            text,
            input_type="onnx",
            target_backends=["llvm-cpu"],
            extra_args=[*_flags(level), *[_KEEP_FLOAT64] * (_FLOAT64 in text)],
        )
        loaded = iree.runtime.VmModule.copy_buffer(_config().vm_instance, binary)
        function = iree.runtime.load_vm_module(loaded, _config())[proto.graph.name]

        unsigned = [
            y.type.tensor_type.elem_type == onnx.TensorProto.UINT8 for y in proto.graph.output
        ]

        def run(inputs: dict[str, Any]) -> list[Any]:
            _check_broadcasts(proto, inputs)
            result = function(*inputs.values())
            results = [
                y.to_host().copy() for y in (result if isinstance(result, tuple) else [result])
            ]
            # Its integers have no sign.
            pairs = zip(results, unsigned, strict=True)
            return [y.view("uint8") if u and y.dtype == "int8" else y for y, u in pairs]

        return run

    def script(self, operators: Collection[str]) -> Script:
        first_run = "".join(f"{x}\n" for x in self.first_run_lines("function(*first.values())"))
        run = _SCRIPT.format(
            flags="".join(f'    "{flag}",\n' for flag in _flags(self.level)),
            float64=_FLOAT64,
            keep_float64=_KEEP_FLOAT64,
            first_run=first_run,
        )
        return Script(_IMPORTS, run)

    def signal_of(self, error: Exception) -> int:
        found = re.search(r"^Error code: -(\d+)$", str(error), re.M)
        return int(found[1]) if found else 0

    def unsupported(self, stage: str, error: Exception) -> bool:
        return bool(_STATED_LIMITS.search(self.gist(str(error))))

    def gist(self, message: str) -> str:
        found = re.search(r'\berror: (?:"[^"]*": )?(.*)', message)
        return (
            _QUOTED.sub(r" \1", found[1]).strip()
            if found
            else super().gist(_PLACES.sub("", message))
        )

    def origin(self, stack: Sequence[str]) -> str:
        """Name a frame only of the importer. The others wrap the compiler or the runtime."""
        frame = super().origin(stack)
        return frame if frame.startswith("onnx_importer.py") else ""


BACKEND = Iree
