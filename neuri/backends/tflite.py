"""TensorFlow Lite: TensorFlow's converter, then LiteRT's interpreter."""

import re
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from neuri.backends._tensorflow import TFLITE_LINES, TensorFlowBackend, tflite_model
from neuri.backends.base import Compiled, Script

_RESOLVERS = {
    "reference": "BUILTIN_REF",
    "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
}
_STATED_LIMITS = re.compile(
    r"neither a custom op nor a flex op|not (currently |yet )?supported|unsupported"
    r"|only supports?|does not support",
    re.IGNORECASE,
)
# By file format. Built-in operators are named in capitals, unlike custom and Flex ones.
_OPERATOR_CHECKS = {"TFLite": lambda name: name.isupper() and not name.startswith("STABLEHLO")}
_IMPORTS = "from ai_edge_litert.interpreter import Interpreter, OpResolverType"
_SCRIPT = """\
kernels = OpResolverType.{resolver}
interpreter = Interpreter(None, content, num_threads=1, experimental_op_resolver_type=kernels)
interpreter.allocate_tensors()
outputs = interpreter.get_signature_runner()(**inputs)
return [outputs[f"output_{{index}}"] for index in range(len(outputs))]"""


class TfLite(TensorFlowBackend):
    name = "tflite"
    levels = tuple(_RESOLVERS)
    culprits: ClassVar = {
        "reference": "the converter or the reference kernels",
        "builtin": "the optimised kernels",
        "xnnpack": "XNNPACK",
    }
    # Its kernels are for float32 and for quantised integers, so most other uses are refused.
    rare = ("float16", "float64", "int8", "int16", "uint8")
    # It has no kernels for these, and the converter writes exp(x) - 1 and log(1 + x).
    accuracy: ClassVar = {"Expm1": (0, 2.5e-7), "Log1p": (0, 2.5e-7)}
    input_sets = 4
    nodes = 80

    def load(self) -> str:
        converter = super().load()
        import ai_edge_litert.interpreter

        # As a local version, it still falls in the ranges of TensorFlow's that known bugs name.
        return f"{converter}+litert.{ai_edge_litert.__version__}"

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        enter("convert")
        content, is_file = tflite_model(model)

        enter("compile")
        resolver = getattr(OpResolverType, _RESOLVERS[level])
        interpreter = Interpreter(
            model_content=content, num_threads=1, experimental_op_resolver_type=resolver
        )
        if is_file:
            run_file = model.module().run_in
            return lambda inputs: run_file(interpreter, [inputs[name] for name in model.example])
        interpreter.allocate_tensors()
        signature = interpreter.get_signature_runner()

        def run(inputs: Any) -> list[Any]:
            outputs = signature(**inputs)
            return [outputs[f"output_{index}"] for index in range(len(outputs))]

        return run

    def has_operator(self, file_format: str, name: str) -> bool | None:
        check = _OPERATOR_CHECKS.get(file_format)
        return check(name) if check else None

    def script(self, operators: Collection[str]) -> Script:
        run = _SCRIPT.format(resolver=_RESOLVERS[self.level])
        return Script(_IMPORTS, "\n".join([*TFLITE_LINES, run]))

    def unsupported(self, stage: str, error: Exception) -> bool:
        return bool(_STATED_LIMITS.search(self.gist(str(error))))

    def gist(self, message: str) -> str:
        errors = re.findall(r": error: (?:loc\(.*\): )?(.*)", message)
        return errors[0] if errors else super().gist(message)


BACKEND = TfLite
