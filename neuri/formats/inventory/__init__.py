"""What is in a model file of any format, read without running any of it."""

import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuri.errors import UsageError
from neuri.formats.inventory.entries import Inventory
from neuri.util.safe_read import check_file

MODEL_TYPES = {
    "ONNX": "onnx",
    "ExportedProgram": "torch",
    "TorchScript": "torch",
    "SavedModel": "tensorflow",
    "GraphDef": "tensorflow",
    "TFLite": "tensorflow",
}
_BY_SUFFIX = {".pt2": "ExportedProgram", ".pt": "TorchScript", ".tflite": "TFLite"}
_SAVED_MODEL = "saved_model.pb"


def _archive_format(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.partition("/")[2] for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is a damaged or truncated archive: {error}") from error
    if any(name.startswith("models/") for name in names):
        return "ExportedProgram"
    if "constants.pkl" in names:
        return "TorchScript"
    raise UsageError(
        f"{path} holds no TorchScript and no ExportedProgram. What torch.save writes has no "
        "graph; save the model with torch.export.save or torch.jit.save"
    )


def format_of(path: Path) -> str:
    """By its content where that tells, and else by its name."""
    if not path.exists():
        raise UsageError(f"there is no model at {path}")
    if path.name == _SAVED_MODEL or (path / _SAVED_MODEL).is_file():
        return "SavedModel"
    if path.is_dir():
        raise UsageError(f"{path} is a folder with no {_SAVED_MODEL} and no model of neuri's")
    check_file(path, sys.maxsize)
    with path.open("rb") as file:
        head, suffix = file.read(8), path.suffix.lower()
    if head.startswith(b"PK"):
        return _archive_format(path)
    if head[4:] == b"TFL3":
        return "TFLite"
    if suffix in _BY_SUFFIX:
        raise UsageError(f"{path} is not the {_BY_SUFFIX[suffix]} file that its name says")
    # A GraphDef starts with a node, and an ONNX model with its version.
    return "GraphDef" if suffix == ".pbtxt" or (suffix == ".pb" and head[:1] != b"\x08") else "ONNX"


def read_inventory(path: Path, expand: bool = False, sizes: Mapping[str, Any] = {}) -> Inventory:
    """`expand` takes in subgraphs and ONNX's functions. `sizes` is for ONNX's open dimensions."""
    from neuri.formats.inventory import (
        exported_program,
        graph_def,
        onnx_file,
        tflite_file,
        torchscript,
    )

    file_format = format_of(path)
    if file_format == "ONNX":
        return onnx_file.read(path, expand, sizes)
    readers = {
        "ExportedProgram": exported_program.read,
        "TorchScript": torchscript.read,
        "SavedModel": graph_def.read_saved_model,
        "GraphDef": graph_def.read_graph_def,
        "TFLite": tflite_file.read,
    }
    try:
        return readers[file_format](path, expand)
    except ImportError as error:
        raise UsageError(
            f"reading {file_format} needs {error.name}: pip install 'neuri-fuzz[tensorflow]'"
        ) from error
    except (UsageError, OSError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise UsageError(f"{path} is not a whole {file_format} file ({reason})") from error
