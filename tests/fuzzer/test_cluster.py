import re
import shutil
import socket
import subprocess
from pathlib import Path

import psutil

from neuri.fuzzer.workers.pool import WorkerPool
from tests.helpers import (
    PLANTED,
    ROOT,
    SAFE,
    counted,
    findings,
    fuzzing,
    is_gone,
    planted,
    read,
    until,
)

SUMMARY = "fuzz_report/summary.json"


def children(process):
    return psutil.Process(process.pid).children(recursive=True)


def test_workers_need_none_of_the_supervisors_files_and_outlive_a_crash(cli, dask, monkeypatch):
    worker = dask.worker("one", threads=2)
    shutil.copy(PLANTED, "mine.py")
    Path("patch.py").write_text(
        "from neuri.abstract.extension import patch_requires\n"
        "@patch_requires('global', 'Tanh')\ndef flat(self, inputs):\n"
        "    return [inputs[0].rank == 1]\n"
    )
    keys = (
        "backend.type=mine.py",
        "backend.options.fault=segfault",
        "mgen.patch_requires=patch.py",
    )
    # The Dask worker starts in another folder, and finds no plug-in at the supervisor's path.
    start = WorkerPool.start

    def start_without_the_file(workers):
        Path("mine.py").rename("moved.py")
        start(workers)
        Path("moved.py").rename("mine.py")

    monkeypatch.setattr(WorkerPool, "start", start_without_the_file)
    done = cli(
        "fuzz",
        *keys,
        *SAFE,
        f"fuzz.cluster={dask.address}",
        "fuzz.max_tests=60",
        "fuzz.save_test=all",
    )
    (finding,) = findings()
    assert (done.code, done.err, counted(), len(list(Path("all").iterdir()))) == (0, "", 60, 60)
    assert (finding["symptom"], finding["ops"]) == ("crash", ["Tanh"])
    assert finding["hits"] == read(SUMMARY)["verdicts"]["crash"]
    assert finding["script"] == "reproduces"
    for graph in map(read, Path("all").glob("*/graph.json")):
        operands = [node["inputs"][0] for node in graph["nodes"] if node["op"] == "core.Tanh"]
        assert all(len(graph["types"][name]["shape"]) == 1 for name in operands)
    assert worker.poll() is None
    until(lambda: not children(worker), 10)


def test_workers_die_and_join_and_each_test_counts_once(dask):
    first = dask.worker("first")
    keys = (
        *planted("wrong"),
        *SAFE,
        "mgen.max_nodes=2",
        "fuzz.max_tests=1500",
        "fuzz.save_test=all",
    )
    with fuzzing(*keys, f"fuzz.cluster={dask.address}", stderr=subprocess.PIPE) as process:
        assert any("found planted" in line for line in process.stdout)
        orphans = children(first)
        first.kill()
        dask.worker("second")
        _, warnings = process.communicate()
    assert (process.returncode, "lost the worker first" in warnings) == (0, True)
    numbers = sorted(int(path.name.partition("-")[0]) for path in Path("all").iterdir())
    assert (numbers, counted()) == (list(range(1500)), 1500)
    assert [found["hits"] for found in findings()] == [read(SUMMARY)["verdicts"]["mismatch"]]
    assert orphans and all(map(is_gone, orphans))


def test_other_versions_are_refused_by_name(cli, dask, tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "sitecustomize.py").write_text(
        "import neuri, onnxruntime\nonnxruntime.__version__ = '1.0.7'"
    )
    shutil.copytree(ROOT / "neuri", tmp_path / "edited/neuri")
    with (tmp_path / "edited/neuri/errors.py").open("a") as file:
        file.write("# Another release.\n")
    (tmp_path / "bare/neuri").mkdir(parents=True)
    (tmp_path / "bare/neuri/__init__.py").touch()
    for name in ("old", "edited", "bare"):
        dask.worker(name, PYTHONPATH=f"{tmp_path / name}:{ROOT}")
    keys = (*SAFE, f"fuzz.cluster={dask.address}", "fuzz.max_tests=5")
    done = cli("fuzz", *keys, "fuzz.cluster_wait=1")
    assert (done.code, Path("fuzz_report").exists()) == (2, False)
    for name, words in {
        "old": "onnxruntime is 1.0.7",
        "edited": "source",
        "bare": "no neuri",
    }.items():
        assert re.search(f"refused the worker {name} at tcp.*{words}", done.err)
    dask.worker("right")
    assert (cli("fuzz", *keys).code, counted()) == (0, 5)


def test_campaign_saves_when_its_scheduler_dies(dask, monkeypatch):
    dask.worker("one")
    # So that the client is in the middle of a request of its own when it is closed.
    monkeypatch.setenv("DASK_DISTRIBUTED__CLIENT__SCHEDULER_INFO_INTERVAL", "5ms")
    keys = (*planted("exception"), *SAFE, f"fuzz.cluster={dask.address}")
    with fuzzing(*keys, stderr=subprocess.PIPE) as process:
        assert any("found planted" in line for line in process.stdout)
        dask.scheduler.kill()
        _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors, len(findings())) == (2, False, 1), errors
    assert "lost the Dask scheduler" in errors
    assert counted() > 0


def test_cluster_that_is_absent_or_empty_is_named(cli, dask, monkeypatch):
    monkeypatch.setattr("neuri.fuzzer.workers.dask_client._CONNECT_TIMEOUT", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        silent = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        for address, words in [
            (silent, "cannot reach a Dask scheduler"),
            ("tcp://:8786", "tcp://HOST:PORT"),
            (dask.address, "no usable worker"),
        ]:
            done = cli("fuzz", f"fuzz.cluster={address}", "fuzz.cluster_wait=0.5")
            assert (done.code, words in done.err) == (2, True)
