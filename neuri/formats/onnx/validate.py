"""Checking an ONNX model's size limits and data paths, before a library works on it."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import onnx
from onnx import NodeProto, TensorProto

from neuri.errors import UsageError
from neuri.formats.onnx.node_reader import subgraphs
from neuri.util import limits
from neuri.util.safe_read import check_file, safe_join

# Brackets, and the strings and comments in which they do not count.
_TOKENS = re.compile(r'"(?:[^"\\]|\\.)*"|#[^\n]*|([{(])|([})])', re.S)
_MOST_EXTERNAL_BYTES = 1 << 62


def validate_text(text: str, source: Path) -> None:
    """Limit the nesting of brackets, since ONNX's parser recurses in C++."""
    steps = (bool(opening) - bool(closing) for opening, closing in _TOKENS.findall(text))
    depth = max(accumulate(steps), default=0)
    limits.check(source, depth, "levels of nesting", limits.BRACKET_DEPTH)


def _check_nodes(model: onnx.ModelProto, source: object) -> None:
    """Limit nodes and nesting. A function call counts as its body, as when checked and run."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    count = 0

    def walk(nodes: Iterable[NodeProto], depth: int) -> None:
        nonlocal count
        limits.check(source, depth, "levels of nesting", limits.SUBGRAPH_DEPTH)
        for node in nodes:
            limits.check(source, count := count + 1, "nodes", limits.NODES)
            for body in subgraphs(node):
                walk(body.node, depth + 1)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                walk(function.node, depth + 1)

    walk(model.graph.node, 0)
    for function in model.functions:
        limits.check(source, len(function.node), "nodes", limits.NODES)


def _tensors(holder: Any) -> Iterator[TensorProto]:
    """Yield every tensor of a graph or a function."""
    sparse = list(getattr(holder, "sparse_initializer", ()))
    yield from getattr(holder, "initializer", ())
    attributes = [attribute for node in holder.node for attribute in node.attribute]
    for attribute in (*attributes, *getattr(holder, "attribute_proto", ())):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        sparse += attribute.sparse_tensors
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)
        for body in attribute.graphs:
            yield from _tensors(body)
    for tensor in sparse:
        limits.check_tensor(f"the sparse tensor {tensor.values.name}", tensor.dims)
        yield from (tensor.values, tensor.indices)


def validate_model(
    model: onnx.ModelProto, source: object, folder: Path | None
) -> list[TensorProto]:
    """Check the model, and return its tensors with external data, which must be in `folder`."""
    _check_nodes(model, source)
    tensors = (tensor for holder in (model.graph, *model.functions) for tensor in _tensors(holder))
    external = [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]
    for tensor in external:
        for name in [e.value for e in tensor.external_data if e.key == "location"] or [""]:
            parts = Path(name).parts
            if folder is None or not parts or Path(name).is_absolute() or ".." in parts:
                raise UsageError(f"{source} wants data from {name!r}, which is not in its folder")
            if (path := safe_join(folder, name)).exists():
                check_file(path, _MOST_EXTERNAL_BYTES)
    return external
