"""Running PyTorch source: what the back ends that take it share."""

import io
from collections.abc import Callable, Collection
from typing import Any

from neuri.abstract.outputs import BFLOAT16
from neuri.abstract.source import Source
from neuri.backends.base import Backend, Compiled, Script

INSTALL = "pip install 'neuri-fuzz[torch]' (in a checkout: make install)"
# How a reproducer makes the model.
_MODEL_LINE = "model = Model(weights).eval()"
MODEL_LINES = ("torch.set_grad_enabled(False)", _MODEL_LINE)
_PRECISE_CUDA_LINES = (
    "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
    "model = model.cuda()",
)


def as_array(tensor: Any) -> Any:
    """Return the tensor's values in NumPy, in a wider dtype if NumPy lacks its own."""
    import torch

    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().contiguous().numpy().view(BFLOAT16)
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    try:
        return tensor.numpy()
    except TypeError as error:
        raise NotImplementedError(f"NumPy cannot hold {tensor.dtype}") from error


def instantiate(source: Source, device: str = "cpu") -> tuple[Any, Any]:
    """Return the source's module, and its model on the device."""
    import torch

    if device == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} sees no CUDA device")
        # If allowed, these keep only 10 bits of a float32, or sum float16 in float16.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    module = source.module()
    torch.set_grad_enabled(hasattr(module, "gradients"))
    return module, module.Model(source.weights).to(device).eval()


def exported(source: Source) -> bytes:
    """Export the model to ONNX. Only the older exporter takes TorchScript."""
    import torch

    module, model = instantiate(source)
    arguments, names, buffer = module.arguments(source.example), list(source.example), io.BytesIO()
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.children()):
        torch.onnx.export(model.program, arguments, buffer, input_names=names, dynamo=False)
        return buffer.getvalue()
    program = torch.onnx.export(model, arguments, input_names=names, dynamo=True, verbose=False)
    return bytes(program.model_proto.SerializeToString())


class PyTorchBackend(Backend):
    formats = ("torch",)
    targets = ("cpu", "cuda")
    install = INSTALL
    lacks = ()
    writes_inputs = True
    has_gradients = True

    def load(self) -> str:
        import torch

        return str(torch.__version__)

    def transform(self, model: Any, example: Callable[[], Any], level: str) -> Any:
        """Return what to call in place of the model. `example()` makes fresh arguments."""
        return model

    def compile_program(self, source: Source, transform: Callable[[Any], Any]) -> Compiled:
        """Run a program's `fn` as `transform` makes it. That first run also compiles it."""
        import torch

        from neuri.backends.torch_programs.harness import run_program

        torch.set_grad_enabled(True)
        torch.default_generator.manual_seed(0)
        module = source.module()
        function, device = transform(module.fn), self.spec.target
        results = [run_program(function, module.inputs, source.variant, device)]

        def run(inputs: Any) -> Any:
            return (
                results.pop()
                if results
                else run_program(function, module.inputs, source.variant, device)
            )

        return run

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        device = self.spec.target
        module, instance = instantiate(model, device)
        function = self.transform(instance, lambda: module.arguments(model.example, device), level)

        def run(inputs: Any) -> list[Any]:
            arguments = module.arguments(inputs, device)
            outputs = function(*arguments)
            gradients = (
                module.gradients(instance, arguments, outputs) if self.spec.gradients else ()
            )
            return [as_array(tensor) for tensor in (*outputs, *arguments, *gradients)]

        return run

    def transform_lines(self, example: str) -> list[str]:
        """`transform` as source that sets `compiled`. `example` is an expression."""
        return ["compiled = model"]

    def script(self, operators: Collection[str]) -> Script:
        on_gpu, gradients = self.spec.target == "cuda", self.spec.gradients
        device = ', "cuda"' if on_gpu else ""
        extra = ", *gradients(model, args, outputs)" if gradients else ""
        lines = [
            "torch.set_num_threads(1)",
            *([_MODEL_LINE] if gradients else MODEL_LINES),
            *(_PRECISE_CUDA_LINES if on_gpu else ()),
            *self.transform_lines(f"arguments(example{device})"),
            f"args = arguments(inputs{device})",
            "outputs = compiled(*args)",
            f"return [*outputs, *args{extra}]",
        ]
        return Script("", "\n".join(lines))

    def has_operator(self, file_format: str, name: str) -> bool | None:
        """Whether PyTorch has it, since the compilers fall back to eager kernels."""
        import torch

        space, _, operator = name.partition("::")
        return space in ("prim", "python") or hasattr(getattr(torch.ops, space), operator)

    def unsupported(self, stage: str, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or "not implemented for" in str(error)
