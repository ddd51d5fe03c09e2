"""Reading `torch.export.save` files. The graph is JSON, and no pickle is opened."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neuri.formats.inventory.aten import onnx_attributes, role_of
from neuri.formats.inventory.entries import Entry, Inventory, Port
from neuri.util.limits import nodes_of
from neuri.util.safe_read import read_member

# Dtypes by their codes in the file.
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 12: "bool", 13: "bfloat16"}
_DTYPES |= {6: "float16", 7: "float32", 8: "float64", 10: "complex64", 11: "complex128"}


def _dimension(size: dict[str, Any]) -> int | str:
    if "as_int" in size:
        return int(size["as_int"])
    text = size["as_expr"]["expr_str"]
    return re.sub(r"Symbol\('(\w+)'[^)]*\)", r"\1", text)


def _ports(argument: Any, graph: dict[str, Any]) -> Iterator[Port]:
    """Yield the tensors nested in an argument."""
    if isinstance(argument, dict) and set(argument) == {"name"}:
        meta = graph["tensor_values"][argument["name"]]
        dtype = _DTYPES.get(meta["dtype"], "another type")
        yield Port(argument["name"], dtype, tuple(map(_dimension, meta["sizes"])))
    elif isinstance(argument, dict | list) and "as_graph" not in argument:
        for part in argument.values() if isinstance(argument, dict) else argument:
            yield from _ports(part, graph)


def _entries(graph: dict[str, Any], expand: bool, prefix: str = "") -> Iterator[Entry]:
    for index, node in enumerate(graph["nodes"]):
        words = node["target"].removeprefix("torch.ops.").split(".")
        is_operator = node["target"].startswith("torch.ops.")
        operator = f"{words[0]}::{words[1]}" if is_operator else f"python::{words[-1]}"
        inputs, outputs = (
            [port._replace(name=prefix + port.name) for port in _ports(side, graph)]
            for side in ([item["arg"] for item in node["inputs"]], node["outputs"])
        )
        plain = {item["name"]: next(iter(item["arg"].values())) for item in node["inputs"]}
        name = outputs[0].name if outputs else f"{prefix}{words[1]}_{index}"
        attrs, role = onnx_attributes(operator, plain), role_of(operator, plain.get("train"))
        yield Entry(name, operator, inputs, outputs, role, attrs, is_inner=bool(prefix))
        for item in node["inputs"]:
            if (body := item["arg"].get("as_graph")) and expand:
                yield from _entries(body["graph"], expand, f"{name}/{body['name']}/")


def read(path: Path, expand: bool) -> Inventory:
    with zipfile.ZipFile(path) as archive:
        name = min(n for n in archive.namelist() if re.search(r"/models/[^/]+\.json$", n))
        module = json.loads(read_member(archive, name))["graph_module"]
    graph, signature = module["graph"], module["signature"]
    inputs, outputs = (
        list(_ports([spec.get(f"user_{side}") for spec in signature[f"{side}_specs"]], graph))
        for side in ("input", "output")
    )
    return Inventory("ExportedProgram", inputs, outputs, nodes_of(path, _entries(graph, expand)))
