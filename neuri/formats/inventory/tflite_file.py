"""A TFLite flatbuffer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from neuri.formats.inventory.entries import Entry, Inventory, Port
from neuri.util.limits import MODEL_BYTES, nodes_of
from neuri.util.safe_read import read_bytes


def _names(enumeration: Any) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int)}


def _ports(graph: Any, indexes: Iterable[int], prefix: str = "") -> list[Port]:
    import tflite

    ports = []
    for index in (index for index in indexes if index >= 0):
        tensor = graph.Tensors(index)
        dims = [tensor.ShapeSignature(at) for at in range(tensor.ShapeSignatureLength())]
        dims = dims or [tensor.Shape(at) for at in range(tensor.ShapeLength())]
        dtype = _names(tflite.TensorType).get(tensor.Type(), "another type").lower()
        name = prefix + ((tensor.Name() or b"").decode() or f"tensor_{index}")
        ports.append(Port(name, dtype, tuple(None if dim < 0 else dim for dim in dims)))
    return ports


def _sides(holder: Any, graph: Any, prefix: str = "") -> tuple[list[Port], list[Port]]:
    inputs = map(holder.Inputs, range(holder.InputsLength()))
    outputs = map(holder.Outputs, range(holder.OutputsLength()))
    return _ports(graph, inputs, prefix), _ports(graph, outputs, prefix)


def _entries(model: Any, number: int) -> Iterator[Entry]:
    import tflite

    graph, builtins = model.Subgraphs(number), _names(tflite.BuiltinOperator)
    for index in range(graph.OperatorsLength()):
        code = model.OperatorCodes(graph.Operators(index).OpcodeIndex())
        builtin = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        custom = (code.CustomCode() or b"").decode()
        operator = custom or builtins.get(builtin, f"BUILTIN_{builtin}")
        inputs, outputs = _sides(graph.Operators(index), graph, f"{number}/" if number else "")
        name = outputs[0].name if outputs else f"{operator}_{index}"
        yield Entry(name, operator, inputs, outputs, is_inner=bool(number))


def read(path: Path, expand: bool) -> Inventory:
    import tflite

    model = tflite.Model.GetRootAsModel(read_bytes(path, MODEL_BYTES), 0)
    for index in range(model.BuffersLength()):
        # This raises if the file ends before the weights do.
        model.Buffers(index).DataAsNumpy()
    numbers = range(model.SubgraphsLength() if expand else 1)
    entries = nodes_of(path, (entry for number in numbers for entry in _entries(model, number)))
    return Inventory("TFLite", *_sides(model.Subgraphs(0), model.Subgraphs(0)), entries)
