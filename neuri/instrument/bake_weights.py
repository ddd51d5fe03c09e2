"""Making what a tool does to a model's weights a part of the model."""

import runpy
from pathlib import Path

from neuri.abstract.graph import Case
from neuri.abstract.tensor import Arrays
from neuri.errors import UsageError
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.formats.onnx.writer import to_onnx
from neuri.instrument.apply import apply
from neuri.instrument.core import Tool
from neuri.instrument.onnx_hook import run_nodes


def _under_tool(state: SharedState, argument: tuple[Path, Case]) -> None:
    path, case = argument
    try:
        tool = runpy.run_path(str(path)).get("TOOL")
        if not isinstance(tool, Tool):
            raise UsageError(f"{path} must set TOOL to an instance of neuri.instrument.Tool")
        with apply(tool):
            state.emit(run_nodes(to_onnx(case.graph), case.inputs))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"the model cannot be run under the tool in {path}: {error!r}") from error


def under_tool(sandbox: Sandbox, path: Path, case: Case) -> tuple[Arrays, Arrays]:
    """Return the outputs under the file's tool, and the constants as the tool has changed them."""
    events, death, *_ = sandbox.run(_under_tool, (path, case))
    if death:
        raise UsageError(f"the tool in {path} failed: {death.outcome.message.splitlines()[0]}")
    return events[0]
