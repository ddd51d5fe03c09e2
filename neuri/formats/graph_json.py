"""The Graph as versioned JSON, or the same document as YAML."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from neuri.abstract.body import Body, Statement
from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Graph, Idiom, Node, Scalar
from neuri.abstract.tensor import Array, Shape, TensorType
from neuri.errors import UsageError
from neuri.files import read_json, versioned
from neuri.ops.opaque import Observed

FORMAT = 1
SUFFIXES = (".json", ".yaml", ".yml")


def _text(data: Array) -> str:
    return base64.b64encode(data.astype(data.dtype.newbyteorder("<")).tobytes()).decode()


def _array(text: str, dtype: DType, shape: Shape) -> Array:
    data = np.frombuffer(base64.b64decode(text), dtype.numpy.newbyteorder("<"))
    return data.astype(dtype.numpy).reshape(shape)


def _encoded(attrs: Mapping[str, Any]) -> dict[str, Any]:
    def encode(value: Any) -> Any:
        if isinstance(value, Body):
            statements = [s._asdict() | {"attrs": _encoded(s.attrs)} for s in value.statements]
            return value._asdict() | {"statements": statements}
        if isinstance(value, Observed):
            results = [
                {"dtype": x.dtype.name, "shape": x.shape, "data": _text(x)} for x in value.results
            ]
            return value._asdict() | {
                "model": base64.b64encode(value.model).decode(),
                "results": results,
            }
        if isinstance(value, Scalar):
            return value._asdict()
        return {"dtype": value.value} if isinstance(value, DType) else value

    return {name: encode(value) for name, value in attrs.items()}


def _decoded(attrs: Mapping[str, Any]) -> dict[str, Any]:
    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(value) if isinstance(value, list) else value
        if "model" in value:
            return Observed(
                base64.b64decode(value["model"]),
                tuple(value["captured"]),
                tuple(map(tuple, value["operands"])),
                tuple(_array(x["data"], DType(x["dtype"]), x["shape"]) for x in value["results"]),
                bool(value["is_random"]),
            )
        if "statements" in value:
            statements = tuple(
                Statement(
                    str(s["op"]), tuple(s["operands"]), tuple(s["results"]), _decoded(s["attrs"])
                )
                for s in value["statements"]
            )
            inputs, captured, outputs = (tuple(value[k]) for k in ("inputs", "captured", "outputs"))
            return Body(inputs, captured, statements, outputs)
        dtype = DType(value["dtype"])
        return Scalar(dtype, value["value"] + 0) if "value" in value else dtype

    return {name: decode(value) for name, value in attrs.items()}


def to_json(graph: Graph) -> dict[str, Any]:
    """Tensor data is base64 of its little-endian bytes, in row-major order."""

    def encode(arrays: dict[str, Any]) -> dict[str, str]:
        return {name: _text(data) for name, data in arrays.items()}

    return {
        "format": FORMAT,
        "opset": graph.opset,
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "nodes": [node._asdict() | {"attrs": _encoded(node.attrs)} for node in graph.nodes],
        "types": {name: tensor._asdict() for name, tensor in graph.types.items()},
        "constants": encode(graph.constants),
        "pinned": encode(graph.pinned),
        "idioms": graph.idioms,
        "dynamic": graph.dynamic,
    }


def from_json(document: dict[str, Any]) -> Graph:
    types = {
        name: TensorType(DType(entry["dtype"]), tuple(map(int, entry["shape"])))
        for name, entry in document["types"].items()
    }

    def decode(texts: dict[str, str]) -> dict[str, Any]:
        return {name: _array(text, *types[name]) for name, text in texts.items()}

    nodes = tuple(
        Node(
            str(entry["op"]),
            tuple(entry["inputs"]),
            tuple(entry["outputs"]),
            _decoded(entry["attrs"]),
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
        dynamic={
            name: tuple(
                label and str(label) for label, _ in zip(labels, types[name].shape, strict=True)
            )
            for name, labels in document.get("dynamic", {}).items()
        },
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


def as_yaml(document: dict[str, Any]) -> bytes:
    plain = json.loads(json.dumps(document))
    return str(yaml.safe_dump(plain, sort_keys=False, default_flow_style=None)).encode()


def read_document(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return read_json(path, FORMAT)
    try:
        return versioned(yaml.safe_load(path.read_bytes()), path, FORMAT)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def load_graph(path: Path) -> Graph:
    document = read_document(path)
    try:
        return from_json(document)
    except KeyError as error:
        raise UsageError(f"{path} is not a whole graph: it lacks {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a valid graph: {error}") from error
