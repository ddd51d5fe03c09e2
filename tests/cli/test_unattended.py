"""Commands whose output, folders or disks fail them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.helpers import (
    FIXTURES,
    FUSION,
    ROOT,
    SAFE,
    counted,
    findings,
    fuzzing,
    parse,
    plant,
    planted,
    until,
)


def started(name, *keys, **how):
    command = [sys.executable, ROOT / f"neuri/cli/{name}.py", *keys]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **how)


def test_files_are_written_though_the_reader_has_gone():
    onnx.save(parse("(float[3] x) => (float[3] y) { y = Neg(x) }"), "model.onnx")
    reading, writing = os.pipe()
    os.close(reading)
    done = started("model_debug", "model.path=model.onnx", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, "")
    assert os.listdir("neuri_debug")


def test_campaign_runs_with_standard_output_closed():
    keys = *SAFE, "fuzz.max_tests=5", "fuzz.jobs=1", "fuzz.seed=0"
    done = started("fuzz", *keys, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr, counted()) == (0, "", 5)


def test_message_with_an_undecodable_byte_is_a_finding(cli, monkeypatch):
    plant(monkeypatch, "undecodable")
    assert cli("fuzz", *SAFE, "fuzz.max_tests=100", "fuzz.seed=0").code == 0
    (finding,) = findings()
    assert "cannot fuse" in finding["message"]


@pytest.mark.parametrize("name", ["summary.json", f"findings/{FUSION}/finding.json"])
def test_empty_file_does_not_block_the_folder(cli, name):
    shutil.copytree(FIXTURES / "report", "fuzz_report")
    Path("fuzz_report", name).write_bytes(b"")
    done = cli("fuzz", *SAFE, "fuzz.max_tests=5")
    assert (done.code, f"{name} is empty" in done.err) == (0, True)


def test_deleted_folder_is_made_again():
    with fuzzing(*SAFE, "fuzz.jobs=1", "fuzz.seed=0") as campaign:
        try:
            before = until(counted)
            os.rename("fuzz_report", "gone")
            assert until(counted) > before
        finally:
            campaign.terminate()
    assert campaign.returncode == 130


def test_finding_is_synced_before_it_is_announced(cli, monkeypatch):
    events = []
    monkeypatch.setattr("neuri.report.atomic_dir.sync", lambda path: events.append(path.name))
    monkeypatch.setattr("neuri.cli.output.progress.say", events.append)
    cli("fuzz", *SAFE, *planted("wrong"), "fuzz.max_tests=20", "fuzz.seed=0")
    announced = next(n for n, event in enumerate(events) if findings()[0]["id"] in event[5:])
    assert {"finding.json", "repro.py", "findings"} <= set(events[:announced])
