"""`oracle.pkl`, and files of raw inputs. Reading one never runs code."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.tensor import Arrays
from neuri.errors import UsageError

# What NumPy 1 and 2 name when they pickle an array, taken from NumPy itself.
_ALLOWED: dict[str, Any] = {
    "_frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    "scalar": np.float32(0).__reduce__()[0],
}
_CONTAINERS = {("collections", "OrderedDict"), ("_codecs", "encode")}


class Oracle(NamedTuple):
    input: Arrays
    output: Arrays | None
    provider: str

    def to_bytes(self) -> bytes:
        # A copy has its own dtype memo, so equal oracles give equal bytes.
        def plain(arrays: Arrays) -> Arrays:
            return {name: np.array(data, order="C") for name, data in arrays.items()}

        output = None if self.output is None else plain(self.output)
        return pickle.dumps(
            {"input": plain(self.input), "output": output, "provider": self.provider}, 4
        )


class _ArrayClass:
    """Stands for ndarray, which if called could build object pointers out of the file's bytes."""


def _plain_dtype(*arguments: Any) -> Any:
    dtype = np.dtype(*arguments)
    if dtype.kind not in "biufc":
        raise pickle.UnpicklingError(f"it holds an array of dtype {dtype}")
    return dtype


def _reconstruct(_: Any, *arguments: Any) -> Any:
    return np.empty(0, np.int8)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            own = {"ndarray": _ArrayClass, "dtype": _plain_dtype, "_reconstruct": _reconstruct}
            if found := (_ALLOWED | own).get(name):
                return found
        elif (module, name) == ("__builtin__", "bytes"):
            # How protocol 2 writes the data of an empty array.
            return lambda: b""
        elif (module, name) in _CONTAINERS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(
            f"it asks for {module}.{name}, and only plain containers and NumPy arrays are admitted"
        )


def _read(path: Path) -> Any:
    try:
        data = path.read_bytes()
        if zipfile.is_zipfile(io.BytesIO(data)) and data.startswith(b"PK"):
            return dict(np.load(io.BytesIO(data), allow_pickle=False))
        return _Unpickler(io.BytesIO(data)).load()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _arrays(content: Any, what: str) -> Arrays:
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(data, np.ndarray | np.generic)
        for name, data in content.items()
    ):
        raise UsageError(f"{what} must map names to NumPy arrays")
    return {
        name: np.array(data, data.dtype.newbyteorder("="), order="C")
        for name, data in content.items()
    }


def load_oracle(path: Path) -> Oracle:
    content = _read(path)
    if not isinstance(content, dict) or "input" not in content:
        raise UsageError(f"{path} is not an oracle: a dict with input, output and provider")
    output = content.get("output")
    return Oracle(
        _arrays(content["input"], f"the input in {path}"),
        None if output is None else _arrays(output, f"the output in {path}"),
        str(content.get("provider", "unknown")),
    )


def load_inputs(path: Path) -> Arrays:
    """Read arrays by name from an `.npz` or a `.pkl`."""
    return _arrays(_read(path), str(path))


def npz_bytes(arrays: Mapping[str, Any]) -> bytes:
    """As `np.savez`, which would take a tensor named `file` for its own argument."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, data, allow_pickle=False)
    return buffer.getvalue()
