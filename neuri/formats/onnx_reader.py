"""Reading ONNX files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from neuri.abstract.tensor import Arrays
from neuri.errors import UsageError
from neuri.formats.onnx_writer import PINNED_KEY


def load_onnx(path: Path) -> onnx.ModelProto:
    """Read a model that passes ONNX's checker, since an invalid one proves nothing."""
    try:
        text = path.suffix.lower() in (".onnxtxt", ".onnxtext")
        model = onnx.parser.parse_model(path.read_text("utf-8-sig")) if text else onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise UsageError(f"{path} is not a valid ONNX model: {str(error).strip()}") from error
    return model


def declared_inputs(model: onnx.ModelProto) -> dict[str, tuple[Any, tuple[int | None, ...]]]:
    """Each input's NumPy dtype and shape, with None for a dimension that is left open."""
    constants = {tensor.name for tensor in model.graph.initializer}
    declared = {}
    for info in model.graph.input:
        if info.name not in constants:
            if not info.type.HasField("tensor_type"):
                raise UsageError(f"the model's input {info.name} is not a tensor")
            tensor = info.type.tensor_type
            shape = tuple(
                d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim
            )
            declared[info.name] = helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape
    return declared


def pinned_inputs(model: onnx.ModelProto) -> Arrays:
    """The values that a model from this project needs for the inputs that decide its shapes."""
    declared, stored = (
        declared_inputs(model),
        {entry.key: entry.value for entry in model.metadata_props},
    )
    try:
        pinned = json.loads(stored.get(PINNED_KEY, "{}")).items()
        return {
            name: np.array(data, declared[name][0]) for name, data in pinned if name in declared
        }
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"the model's metadata {PINNED_KEY} is damaged: {error}") from error
