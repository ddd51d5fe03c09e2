"""The folder that holds one test: its model, its Graph and its oracle."""

import json
from collections.abc import Mapping
from pathlib import Path

from neuri.abstract.graph import Case
from neuri.abstract.intervals import Value
from neuri.errors import UsageError
from neuri.files import write_atomic
from neuri.formats import drawing
from neuri.formats.graph_json import to_json
from neuri.formats.onnx_writer import to_onnx
from neuri.formats.oracle_file import Oracle

MODEL, GRAPH, ORACLE = "model.onnx", "graph.json", "oracle.pkl"
_PICTURES = ("graph.png", "graph.svg", "graph.dot")


def _own_files(folder: Path) -> list[str]:
    """The files that an earlier save here recorded as written."""
    try:
        files = json.loads((folder / GRAPH).read_bytes())["files"]
        return [name for name in (MODEL, GRAPH, ORACLE, *_PICTURES) if name in files]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def save_test(
    folder: Path, case: Case, values: Mapping[str, Value], picture: str | None = None
) -> list[str]:
    """Write a test, replacing an earlier one and nothing else. Return the files' names."""
    graph = case.graph
    outputs = {name: values[name].stored() for name in graph.outputs}
    files = {
        MODEL: to_onnx(graph).SerializeToString(),
        ORACLE: Oracle(case.inputs, outputs, "neuri reference").to_bytes(),
    }
    if picture:
        files.update([drawing.draw(graph, picture)])
    names = [GRAPH, *files]
    own = _own_files(folder)
    for name in names:
        if name not in own and (folder / name).exists():
            raise UsageError(
                f"{folder / name} was not written by neuri; move it or choose another folder"
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in set(own) - set(names):
            (folder / name).unlink(missing_ok=True)
        # The list of files goes first, so that a save that is cut short can be replaced.
        write_atomic(folder / GRAPH, json.dumps(to_json(graph) | {"files": names}).encode() + b"\n")
        for name, content in files.items():
            write_atomic(folder / name, content)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
    return names
