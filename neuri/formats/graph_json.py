"""The Graph as versioned JSON."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Graph, Idiom, Node
from neuri.abstract.tensor import TensorType
from neuri.errors import UsageError
from neuri.files import read_json

FORMAT = 1


def _encode_attribute(value: Any) -> Any:
    return {"dtype": value.value} if isinstance(value, DType) else value


def _decode_attribute(value: Any) -> Any:
    if isinstance(value, dict):
        return DType(value["dtype"])
    return tuple(value) if isinstance(value, list) else value


def to_json(graph: Graph) -> dict[str, Any]:
    """Tensor data is base64 of its little-endian bytes, in row-major order."""

    def encode(arrays: dict[str, Any]) -> dict[str, str]:
        return {
            name: base64.b64encode(data.astype(data.dtype.newbyteorder("<")).tobytes()).decode()
            for name, data in arrays.items()
        }

    return {
        "format": FORMAT,
        "opset": graph.opset,
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "nodes": [
            node._asdict() | {"attrs": {k: _encode_attribute(v) for k, v in node.attrs.items()}}
            for node in graph.nodes
        ],
        "types": {name: tensor._asdict() for name, tensor in graph.types.items()},
        "constants": encode(graph.constants),
        "pinned": encode(graph.pinned),
        "idioms": graph.idioms,
    }


def from_json(document: dict[str, Any]) -> Graph:
    types = {
        name: TensorType(DType(entry["dtype"]), tuple(map(int, entry["shape"])))
        for name, entry in document["types"].items()
    }

    def decode(texts: dict[str, str]) -> dict[str, Any]:
        return {
            name: np.frombuffer(base64.b64decode(text), types[name].dtype.numpy.newbyteorder("<"))
            .astype(types[name].dtype.numpy)
            .reshape(types[name].shape)
            for name, text in texts.items()
        }

    nodes = tuple(
        Node(
            str(entry["op"]),
            tuple(entry["inputs"]),
            tuple(entry["outputs"]),
            {key: _decode_attribute(value) for key, value in entry["attrs"].items()},
        )
        for entry in document["nodes"]
    )
    graph = Graph(
        inputs=tuple(document["inputs"]),
        constants=decode(document["constants"]),
        nodes=nodes,
        outputs=tuple(document["outputs"]),
        types=types,
        opset=int(document["opset"]),
        pinned=decode(document["pinned"]),
        idioms={name: Idiom(idiom) for name, idiom in document.get("idioms", {}).items()},
    )
    _check_names(graph)
    return graph


def _check_names(graph: Graph) -> None:
    defined = {None, *graph.inputs, *graph.constants}
    for used, made in [*[(node.inputs, node.outputs) for node in graph.nodes], (graph.outputs, ())]:
        if undefined := set(used) - defined:
            raise ValueError(f"{undefined.pop()} is used before it is defined")
        defined.update(made)
    if untyped := defined - {None, *graph.types}:
        raise ValueError(f"{untyped.pop()} has no type")


def load_graph(path: Path) -> Graph:
    document = read_json(path, FORMAT)
    try:
        return from_json(document)
    except KeyError as error:
        raise UsageError(f"{path} is not a whole graph: it lacks {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a valid graph: {error}") from error
