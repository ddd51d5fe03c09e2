"""Opening what a user names as a model: an ONNX file, or anything that `model_gen` wrote."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from neuri.abstract.graph import Graph, InvalidGraph
from neuri.abstract.op import FORMAT_DTYPES
from neuri.abstract.tensor import Arrays
from neuri.errors import UsageError
from neuri.files import read_json
from neuri.formats import folder, graph_json
from neuri.formats.onnx_reader import declared_inputs, load_onnx
from neuri.formats.onnx_writer import PRODUCER, declared_shape, to_onnx


@dataclass(frozen=True)
class ModelFile:
    path: Path
    # Where its oracle file would be.
    folder: Path
    model_type: str
    graph: Graph | None
    onnx: Any = None
    # The text of a `model.py` that was named, and the file that holds its weights.
    text: str | None = None
    weights: Path | None = None

    @property
    def inputs(self) -> dict[str, tuple[Any, tuple[int | None, ...]]]:
        if not self.graph:
            return declared_inputs(self.onnx)
        types = {name: self.graph.types[name] for name in self.graph.inputs}
        shapes = {name: declared_shape(self.graph, name) for name in types}
        return {
            name: (
                tensor.dtype.numpy,
                tuple(None if isinstance(d, str) else d for d in shapes[name]),
            )
            for name, tensor in types.items()
        }

    @property
    def outputs(self) -> list[str]:
        return list(self.graph.outputs) if self.graph else [y.name for y in self.onnx.graph.output]


def _onnx_file(path: Path) -> ModelFile:
    """It has a Graph only if it is still what the `graph.json` beside it says."""
    model, graph = load_onnx(path), None
    if model.producer_name == PRODUCER and (path.parent / folder.GRAPH).is_file():
        with contextlib.suppress(UsageError, InvalidGraph):
            stored = graph_json.load_graph(path.parent / folder.GRAPH)
            graph = stored if to_onnx(stored) == model else None
    return ModelFile(path, path.parent, "onnx", graph, model)


def _graph_file(path: Path, graph_path: Path) -> ModelFile:
    graph = graph_json.load_graph(graph_path)
    model_type = read_json(graph_path, graph_json.FORMAT).get("model_type", "onnx")
    if model_type not in list(FORMAT_DTYPES):
        raise UsageError(f"{graph_path} has the unknown model_type {model_type!r}")
    model = None
    try:
        if model_type == "onnx":
            onnx.checker.check_model(model := to_onnx(graph), full_check=True)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"{graph_path} is not a valid graph: {reason}") from error
    return ModelFile(path, graph_path.parent, model_type, graph, model)


def open_model(path: Path) -> ModelFile:
    if not path.exists():
        raise UsageError(f"there is no model at {path}")
    suffix = path.suffix.lower()
    if suffix == ".json" and path.is_file():
        return _graph_file(path, path)
    if (path / folder.GRAPH).is_file():
        return _graph_file(path, path / folder.GRAPH)
    artefact = path.parent if path.name == "saved_model.pb" else path
    if suffix not in (".py", ".pth", ".pt") and not (artefact / "saved_model.pb").is_file():
        return _onnx_file(path / folder.MODEL if path.is_dir() else path)
    graph_path = artefact.absolute().parent / folder.GRAPH
    if not graph_path.is_file():
        raise UsageError(
            f"there is no {folder.GRAPH} beside {artefact}; of PyTorch and TensorFlow models, "
            "only those that neuri wrote can be run"
        )
    file = _graph_file(path, graph_path)
    if suffix != ".py":
        return replace(file, weights=path if suffix in (".pth", ".pt") else None)
    try:
        compile(text := path.read_text("utf-8-sig"), path, "exec")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not valid Python: {error}") from error
    weights = path.parent / folder.WEIGHTS
    return replace(file, text=text, weights=weights if weights.is_file() else None)


def with_weights(graph: Graph, weights: Arrays, source: Path) -> Graph | None:
    """The graph with these constants, or None if it has them already."""
    for name, data in weights.items():
        own = graph.constants.get(name)
        if own is None or (own.dtype, own.shape) != (data.dtype, data.shape):
            raise UsageError(f"{source}: the graph has no {data.dtype} {list(data.shape)} {name}")
    if all(np.array_equal(data, graph.constants[name]) for name, data in weights.items()):
        return None
    return replace(graph, constants=graph.constants | weights)
