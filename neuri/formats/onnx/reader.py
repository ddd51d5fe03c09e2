"""Reading ONNX files."""

import json
from math import prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper as external
from onnx import helper

from neuri.abstract.tensor import Arrays
from neuri.errors import UsageError
from neuri.formats.inventory.entries import Port
from neuri.formats.onnx.validate import validate_model, validate_text
from neuri.formats.onnx.writer import PINNED_KEY
from neuri.util import limits
from neuri.util.safe_read import check_file

# A constant with more elements than this never decides a shape.
SMALL = 64


def _parsed(path: Path) -> onnx.ModelProto:
    check_file(path, limits.MODEL_BYTES)
    try:
        if path.suffix.lower() in (".onnxtxt", ".onnxtext"):
            validate_text(text := path.read_text("utf-8-sig"), path)
            model = onnx.parser.parse_model(text)
        else:
            model = onnx.load(path, load_external_data=False)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ValueError("it is truncated, nested too deeply, or of another format") from error
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError("it has no graph or no opset, so it is truncated or of another format")
    return model


def _load_data(tensors: list[onnx.TensorProto], path: Path) -> None:
    total = 0
    for tensor in tensors:
        place = external.ExternalDataInfo(tensor)
        total += place.length or (path.parent / place.location).stat().st_size - (place.offset or 0)
        limits.check(f"{path}, with its data,", total, "bytes", limits.MODEL_BYTES)
    for tensor in tensors:
        external.load_external_data_for_tensor(tensor, str(path.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def load_onnx(path: Path, for_running: bool = True) -> onnx.ModelProto:
    """Load a model. `for_running` applies ONNX's checker, as an invalid model proves nothing.

    Otherwise the file need only be complete, and only small external tensors are read.
    """
    try:
        model = _parsed(path)
        elsewhere = validate_model(model, path, path.parent)
        _load_data([t for t in elsewhere if for_running or prod(t.dims) <= SMALL], path)
        if for_running:
            onnx.checker.check_model(model, full_check=True)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{path} is not a valid ONNX model: {str(error).strip()}") from error
    return model


def port_of(name: str, stated: onnx.TypeProto) -> Port:
    tensor, kind = stated.tensor_type, stated.WhichOneof("value")
    if kind != "tensor_type" or not tensor.elem_type:
        return Port(name, "" if kind == "tensor_type" else (kind or "").removesuffix("_type"))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name.replace("object", "string")
    dims = [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    ]
    return Port(name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def declared_inputs(model: onnx.ModelProto) -> dict[str, Port]:
    constants = {tensor.name for tensor in model.graph.initializer}
    given = [info for info in model.graph.input if info.name not in constants]
    for info in given:
        if not info.type.HasField("tensor_type"):
            raise UsageError(f"the model's input {info.name} is not a tensor")
    return {info.name: port_of(info.name, info.type) for info in given}


def pinned_inputs(model: onnx.ModelProto) -> Arrays:
    """Return the values that neuri stored in a model for the inputs that decide its shapes."""
    declared = declared_inputs(model)
    stored = {entry.key: entry.value for entry in model.metadata_props}
    try:
        pinned = json.loads(stored.get(PINNED_KEY, "{}")).items()
        return {
            name: np.array(data, declared[name].dtype) for name, data in pinned if name in declared
        }
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"the model's metadata {PINNED_KEY} is damaged: {error}") from error
