import shutil

import pytest

from neuri.backends.base import BackendSpec
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox
from neuri.triage.backtrace import native_backtrace

pytestmark = pytest.mark.skipif(not shutil.which("gdb"), reason="gdb is not installed")
SPEC = BackendSpec("onnxruntime")
ABORTS = """
import os, threading

def main():
    thread = threading.Thread(target=os.abort)
    thread.start()
    thread.join()
"""


@pytest.fixture(scope="module")
def executor():
    with Sandbox([SPEC], 20) as sandbox:
        yield Executor(sandbox)


def test_frames_of_the_crashing_thread_have_no_addresses_or_folders(executor):
    frames = native_backtrace(executor, SPEC, ABORTS)
    assert (frames[:2], "abort" in frames, 3 < len(frames.splitlines()) <= 12) == (
        "#0",
        True,
        True,
    )
    assert ("0x" in frames, "/" in frames) == (False, False)


def test_script_that_lives_has_no_frames(executor):
    assert native_backtrace(executor, SPEC, "print('#0 main () at a.c:1')") == ""


def test_without_gdb_there_are_none(executor, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert native_backtrace(executor, SPEC, ABORTS) == ""


def test_script_that_takes_too_long_has_none(executor, monkeypatch):
    monkeypatch.setattr("neuri.triage.backtrace._START_UP_SECONDS", 1 - executor.sandbox.timeout)
    assert native_backtrace(executor, SPEC, "import time\ntime.sleep(77)") == ""
