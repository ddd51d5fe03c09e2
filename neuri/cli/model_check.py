"""List a model's inputs, outputs and operators, and which of those a back end supports."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from collections import defaultdict
from typing import Any

from neuri.api.sandboxes import Sandboxes
from neuri.backends.registry import create
from neuri.cli.hydra_app import OK, Command, launch
from neuri.cli.output.console import plural, print_table, printable, say, shorten
from neuri.config import settings
from neuri.config.backends import check_backend_keys, specs_for_file
from neuri.config.schema import Config
from neuri.errors import UsageError
from neuri.formats.inventory import MODEL_TYPES, read_inventory
from neuri.formats.inventory.entries import Entry, Inventory, Port
from neuri.formats.inventory.input_sizes import chosen_shapes
from neuri.formats.inventory.onnx_file import inventory_of
from neuri.formats.model_file import model_in, open_model, own_graph
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.storage.graph_json import SUFFIXES
from neuri.support.cache import Support
from neuri.support.model_check import SUPPORTED, check_support, partitions

_PARTITIONS_SHOWN = 5


def _inventory(path: Path, config: Config) -> Inventory:
    expand, sizes = config.check.expand, config.model.sizes
    is_saved_model = "saved_model" in path.name
    if (own_graph(path) and not is_saved_model) or path.suffix.lower() in SUFFIXES:
        graph = open_model(path).graph
        assert graph is not None
        if graph.is_program:
            raise UsageError(f"{path} is PyTorch code; save it with torch.export.save to check it")
        if any(dtype == "bfloat16" for dtype, _ in graph.types.values()):
            raise UsageError(f"{path} has bfloat16; save it with torch.export.save to check it")
        return inventory_of(to_onnx(graph), expand, sizes)
    found = read_inventory(model_in(path), expand, sizes)
    chosen_shapes(found.inputs, sizes)
    return found


def _port(port: Port) -> dict[str, Any]:
    return {"name": port.name, "dtype": port.dtype or None, "shape": port.shape}


def _rows(inventory: Inventory, support: list[Support]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, Support], list[Entry]] = defaultdict(list)
    for entry, answer in zip(inventory.entries, support, strict=True):
        groups[entry.operator, answer].append(entry)
    rows: list[dict[str, Any]] = [
        {
            "operator": operator,
            "count": len(entries),
            "dtypes": sorted({entry.subject.dtype for entry in entries} - {""}),
            **answer._asdict(),
            "nodes": [entry.name for entry in entries],
        }
        for (operator, answer), entries in groups.items()
    ]
    return sorted(rows, key=lambda row: (-row["count"], row["operator"]))


def _print(report: dict[str, Any], inventory: Inventory, names: bool) -> None:
    for note in inventory.notes:
        say(f"note: {printable(note)}")
    for heading, ports in (("Inputs", inventory.inputs), ("Outputs", inventory.outputs)):
        say(f"{heading}:")
        for port in ports:
            say(printable(f"  {port.name}: {port.describe()}"))
    rows = [
        [row["operator"], row["count"], ", ".join(row["dtypes"]), row["status"]]
        + [shorten(row["reason"], 200)]
        + ([", ".join(row["nodes"])] if names else [])
        for row in report["operators"]
    ]
    headings = ["operator", "count", "dtypes", "status", "reason", *(["nodes"] if names else [])]
    print_table(headings, rows, ["count"])
    left_out = report["nodes"] - report["counted"]
    say(
        f"{report['supported']:,} of {plural(report['counted'], 'node')} are supported "
        f"({report['share']:.1%})"
        + (f"; {left_out:,} no-op or training-only are left out" if left_out else "")
        + "."
    )
    if groups := report["partitions"]:
        say(f"{plural(len(groups), 'supported partition')}, the largest first:")
    for group in groups[:_PARTITIONS_SHOWN]:
        ends = ", ".join(group) if names or len(group) < 3 else f"{group[0]} to {group[-1]}"
        say(printable(f"  {plural(len(group), 'node')}: {ends}"))


def run(config: Config) -> int:
    check_backend_keys(config)
    inventory = _inventory(path := settings.one_model(config), config)
    file_format = inventory.file_format
    spec = specs_for_file(config, MODEL_TYPES[file_format], file_format)[0]
    with Sandboxes(config) as sandboxes:
        executor, backend = sandboxes.of((spec,)), create(spec)
        support, version = check_support(inventory, executor, backend), executor.version(spec)
    counted = sum(not entry.role for entry in inventory.entries)
    supported = sum(answer.status == SUPPORTED for answer in support)
    report = {
        "file_format": file_format,
        "backend": backend.name,
        "version": version,
        "inputs": [_port(port) for port in inventory.inputs],
        "outputs": [_port(port) for port in inventory.outputs],
        "operators": _rows(inventory, support),
        "nodes": len(support),
        "counted": counted,
        "supported": supported,
        "share": supported / counted if counted else 1.0,
        "partitions": [[e.name for e in group] for group in partitions(inventory.entries, support)],
    }
    say(f"{path}: {file_format}, {plural(len(support), 'node')}, on {backend.name} {version}")
    _print(report, inventory, config.check.names)
    settings.write_json_if_asked(config, report)
    return OK


COMMAND = Command("model_check", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
