"""The native frames of a crash, from running its script under gdb."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import ONE_THREAD
from neuri.execution.sandbox.shared_state import SharedState

_FRAMES = 12
# Beyond a test's timeout: the script imports its compiler, and gdb reads that library's symbols.
_START_UP_SECONDS = 60.0
_LONGEST_FUNCTION = 160
# These come before gdb reads any file. It must download nothing, and run no library's scripts.
_SETTINGS = (
    "debuginfod enabled off",
    "auto-load off",
    "startup-with-shell off",
    "disable-randomization off",
    "print frame-arguments none",
    "print frame-info location",
    "width 0",
)
# A crash's script calls `main` in a child process, which gdb would not follow.
_CALL_MAIN = "import repro\nif hasattr(repro, 'main'): repro.main()"
_BEGIN = "-- frames --"
_FRAME = re.compile(
    r"#\d+ +(?:0x[\da-f]+ in )?(?P<function>.+?)"
    r"(?: \([^()]*\))?(?: (?P<word>at|from) (?P<place>/.*|\S+))?"
)


def _run_under_gdb(
    state: SharedState, argument: tuple[str, BackendSpec, str, dict[str, str]]
) -> None:
    gdb, spec, script, environment = argument
    backend = create(spec)
    command = [gdb, "-batch", "-nx"]
    command += [word for setting in _SETTINGS for word in ("-iex", f"set {setting}")]
    command += ["-ex", "run", "-ex", f"echo \\n{_BEGIN}\\n", "-ex", f"backtrace {_FRAMES}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(script, "utf-8")
        # Without a shell, gdb splits an argument at its spaces, so this is a file.
        Path(folder, "call_main.py").write_text(_CALL_MAIN)
        for name in backend.unneeded():
            Path(folder, f"{name}.py").write_text("raise ImportError")
        done = subprocess.run(
            [*command, "--args", spec.python or sys.executable, "call_main.py"],
            cwd=folder,
            env=environment | backend.script_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    _, begin, frames = done.stdout.decode(errors="replace").rpartition(_BEGIN)
    state.emit(frames if begin else "")


def _tidied(frame: re.Match[str]) -> str:
    function = frame["function"]
    if len(function) > _LONGEST_FUNCTION:
        function = f"{function[:_LONGEST_FUNCTION]}..."
    place = f" {frame['word']} {os.path.basename(frame['place'])}" if frame["place"] else ""
    return function + place


def _listed(frames: list[str]) -> str:
    """Number the frames. Like ones share a line, as those of a library without symbols do."""
    lines, first = [], 0
    for frame, group in itertools.groupby(frames):
        last = first + len(list(group)) - 1
        lines.append(f"#{first} {frame}" if first == last else f"#{first}-{last} {frame}")
        first = last + 1
    return "\n".join(lines)


def native_backtrace(executor: Executor, spec: BackendSpec, script: str) -> str:
    """Return the innermost frames of the thread in which the script crashes, one on each line.

    It is empty if gdb is missing, may not trace, or takes too long, or if the script lives.
    """
    if not (gdb := shutil.which("gdb")):
        return ""
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)), "DEBUGINFOD_URLS": ""}
    result = executor.sandbox.run(
        _run_under_gdb,
        (os.path.abspath(gdb), spec, script, os.environ | ONE_THREAD | own),
        timeout=executor.sandbox.timeout + _START_UP_SECONDS,
        survives_soft_stop=True,
    )
    executor.cpu_seconds += result.cpu_seconds
    frames = map(_FRAME.fullmatch, "".join(result.events).splitlines())
    return _listed([_tidied(frame) for frame in frames if frame])
