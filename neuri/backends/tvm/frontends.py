"""From each model type to a Relax module, and the same as lines of a reproducer."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from neuri.abstract.source import Source
from neuri.backends._pytorch import MODEL_LINES, instantiate
from neuri.backends._tensorflow import tflite_model


class Imported(NamedTuple):
    module: Any
    inputs: list[str]
    # Where each of the model's outputs is among the module's, if they are in another order.
    order: Sequence[int] = ()


def _met_unknown_shape(error: Exception) -> bool:
    """Whether TVM had lost the shape of an operand of the node that it was converting."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    converting = [frame for frame in frames if frame.f_code.co_name == "_convert_operator"]
    operands = converting[-1].f_locals.get("inputs", ()) if converting else ()
    types = [getattr(operand, "ty", None) for operand in operands]
    return any(getattr(tensor, "shape", ()) is None for tensor in types)


def _from_onnx(model: bytes, enter: Callable[[str], None]) -> Imported:
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    enter("import")
    proto = onnx.load_from_string(model)
    constants = {tensor.name for tensor in proto.graph.initializer}
    names = [info.name for info in proto.graph.input if info.name not in constants]
    try:
        return Imported(from_onnx(proto), names)
    except Exception as error:
        if isinstance(error, NotImplementedError) or not _met_unknown_shape(error):
            raise
        # Each converter then fails in words of its own, and they are to be one finding.
        original = f"{type(error).__name__}: {error}"
        raise ValueError(f"a converter fails on a tensor of unknown shape\n{original}") from error


def _from_torch(source: Source, enter: Callable[[str], None]) -> Imported:
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    enter("export")
    module, model = instantiate(source)
    program = torch.export.export(model, module.arguments(source.example))
    enter("import")
    return Imported(from_exported_program(program), list(source.example))


def flatbuffer_ports(content: bytes) -> "tuple[Any, list[str], list[int]]":
    """A converted model, its inputs' names, and the place of each of the function's outputs."""
    import tflite

    flat = tflite.Model.GetRootAsModel(content, 0)
    main, signature = flat.Subgraphs(0), flat.SignatureDefs(0)
    inputs = map(signature.Inputs, range(signature.InputsLength()))
    names = {port.TensorIndex(): port.Name().decode() for port in inputs}
    outputs = map(signature.Outputs, range(signature.OutputsLength()))
    places = {port.Name().decode(): port.TensorIndex() for port in outputs}
    returned = main.OutputsAsNumpy().tolist()
    order = [returned.index(places[f"output_{index}"]) for index in range(len(places))]
    return flat, [names[main.Inputs(at)] for at in range(main.InputsLength())], order


def _from_tflite(source: Source, enter: Callable[[str], None]) -> Imported:
    import tflite
    from tvm.relax.frontend.tflite import from_tflite

    enter("convert")
    content, is_file = tflite_model(source)
    enter("import")
    if is_file:
        return Imported(from_tflite(tflite.Model.GetRootAsModel(content, 0)), list(source.example))
    flat, names, order = flatbuffer_ports(content)
    return Imported(from_tflite(flat), names, order)


FRONT_ENDS: dict[str, Callable[[Any, Callable[[str], None]], Imported]] = {
    "onnx": _from_onnx,
    "torch": _from_torch,
    "tensorflow": _from_tflite,
}


def import_lines(model_type: str) -> tuple[str, list[str]]:
    """The import, and lines that set `module`, and for TFLite `names` and `order`."""
    if model_type == "onnx":
        return "from tvm.relax.frontend.onnx import from_onnx", ["module = from_onnx(model)"]
    if model_type == "torch":
        exported = "torch.export.export(model, arguments(example))"
        lines = [*MODEL_LINES, f"module = from_exported_program({exported})"]
        return "from tvm.relax.frontend.torch import from_exported_program", lines
    return "from tvm.relax.frontend.tflite import from_tflite", [
        inspect.getsource(flatbuffer_ports),
        "model = Model(weights)",
        "function = tf.function(model, SIGNATURE, autograph=False).get_concrete_function()",
        "content = tf.lite.TFLiteConverter.from_concrete_functions([function], model).convert()",
        "flat, names, order = flatbuffer_ports(content)",
        "module = from_tflite(flat)",
    ]


def has_converter(file_format: str, name: str) -> bool | None:
    """Whether the front end takes a file's operator. None if that cannot be told from its name."""
    if file_format == "TFLite":
        from tvm.relax.frontend.tflite.tflite_frontend import OperatorConverter

        return name in OperatorConverter(None, None, None, None).convert_map
    if file_format not in ("ExportedProgram", "TorchScript"):
        return None
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

    known = {key.partition(".")[0] for key in ExportedProgramImporter().convert_map}
    # Any other may yet be decomposed into these.
    return name.rpartition("::")[2] in known or None
