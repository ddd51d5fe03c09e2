"""TVM's front ends: how each format becomes a Relax module, here and in a reproducer."""

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from neuri.abstract.source import Source
from neuri.backends._pytorch import MODEL_LINES, instantiate
from neuri.backends._tensorflow import TFLITE_LINES, tflite_model


class Imported(NamedTuple):
    module: Any
    inputs: list[str]
    # Where each of the model's outputs is among the module's, if they are in another order.
    order: Sequence[int] = ()
    # Whether it may hold a batch norm in training mode.
    may_train: bool = False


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
        return Imported(from_onnx(proto), names, may_train=b"BatchNormalization" in model)
    except Exception as error:
        if isinstance(error, NotImplementedError) or not _met_unknown_shape(error):
            raise
        # Each converter words this failure differently, but it should be one finding.
        original = f"{type(error).__name__}: {error}"
        raise ValueError(f"a converter fails on a tensor of unknown shape\n{original}") from error


def _from_torch(source: Source, enter: Callable[[str], None]) -> Imported:
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    enter("export")
    module, model = instantiate(source)
    program = torch.export.export(model, module.arguments(source.example))
    enter("import")
    return Imported(from_exported_program(program), list(source.example), may_train=True)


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


def _converts_tflite(name: str) -> bool:
    from tvm.relax.frontend.tflite.tflite_frontend import OperatorConverter

    return name in OperatorConverter(None, None, None, None).convert_map


def _converts_aten(name: str) -> bool | None:
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

    known = {key.partition(".")[0] for key in ExportedProgramImporter().convert_map}
    # Any other may yet be decomposed into these.
    return name.rpartition("::")[2] in known or None


class FrontEnd(NamedTuple):
    import_model: Callable[[Any, Callable[[str], None]], Imported]
    # For a reproducer: an import, lines that set `module`, and functions that those call.
    import_line: str
    lines: Sequence[str]
    helpers: Sequence[Callable[..., Any]] = ()
    # Whether it reorders inputs and outputs. If so, `lines` also set `names` and `order`.
    reorders: bool = False
    needs_torch: bool = False
    # Given a model's operator types: whether it may hold a batch norm in training mode, and
    # whether a result may be a plain number.
    may_train: Callable[[Collection[str]], bool] = lambda operators: False
    may_give_numbers: Callable[[Collection[str]], bool] = lambda operators: False
    # By file format: whether it takes an operator, or None if the name does not tell.
    operator_checks: Mapping[str, Callable[[str], bool | None]] = {}


FRONT_ENDS = {
    "onnx": FrontEnd(
        _from_onnx,
        "from tvm.relax.frontend.onnx import from_onnx",
        ["module = from_onnx(model)"],
        may_train=lambda operators: bool({"BatchNormalization", "If"} & {*operators}),
        # The importer makes shapes of their results, and numbers of a shape's elements.
        may_give_numbers=lambda operators: bool({"Shape", "Concat"} & {*operators}),
    ),
    "torch": FrontEnd(
        _from_torch,
        "from tvm.relax.frontend.torch import from_exported_program",
        [
            *MODEL_LINES,
            "module = from_exported_program(torch.export.export(model, arguments(example)))",
        ],
        needs_torch=True,
        may_train=lambda operators: True,
        may_give_numbers=lambda operators: True,
        operator_checks={"ExportedProgram": _converts_aten, "TorchScript": _converts_aten},
    ),
    "tensorflow": FrontEnd(
        _from_tflite,
        "from tvm.relax.frontend.tflite import from_tflite",
        [
            *TFLITE_LINES,
            "flat, names, order = flatbuffer_ports(content)",
            "module = from_tflite(flat)",
        ],
        helpers=[flatbuffer_ports],
        reorders=True,
        operator_checks={"TFLite": _converts_tflite},
    ),
}
