"""One campaign over several back ends."""

import contextlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from neuri.backends.registry import compilers
from neuri.fuzzer.graph_size import GraphSize
from neuri.fuzzer.time_sharing import Record, next_back_end
from neuri.triage.cause import Cause
from neuri.triage.signature import KnownBy
from tests.helpers import PLANTED, SAFE, counted, findings, fuzzing, hide, read, until

SUMMARY = "fuzz_report/summary.json"
BOTH = f"backend.type=[opencv,{PLANTED}]", *SAFE, "mgen.max_nodes=3"
# Preloaded into a process, it refuses every network socket, and logs who asked.
NO_SOCKETS = """\
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int family, int type, int protocol) {
    if (family != AF_INET && family != AF_INET6) return syscall(SYS_socket, family, type, protocol);
    FILE *log = fopen(getenv("SOCKET_LOG"), "a");
    fprintf(log, "%s: family %d, type %d\\n", program_invocation_name, family, type);
    fclose(log);
    errno = EPERM;
    return -1;
}
"""


def test_all_back_ends_get_tests_and_none_opens_a_socket(cli, monkeypatch, warm_cache):
    Path("guard.c").write_text(NO_SOCKETS)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "guard.so", "guard.c"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(Path("guard.so").absolute()))
    monkeypatch.setenv("SOCKET_LOG", str(log := Path("sockets").absolute()))
    # Telemetry often holds back when it sees this.
    monkeypatch.delenv("CI", raising=False)
    subprocess.run([sys.executable, "-c", "import socket; socket.socket()"], capture_output=True)
    assert "family 2" in log.read_text()
    log.write_text("")
    keys = "mgen.max_nodes=2", "mgen.dynamic=false", "fuzz.max_tests=12"
    done = cli("fuzz", "backend.type=all", *SAFE, *keys)
    passed = {name: each["verdicts"]["pass"] for name, each in read(SUMMARY)["backends"].items()}
    assert (done.code, passed, log.read_text()) == (0, dict.fromkeys(compilers(), 1), "")
    page = Path("fuzz_report/index.html").read_text()
    assert [name for name in compilers() if name not in done.out or name not in page] == []


def test_one_report_has_each_back_ends_counts_and_findings(cli):
    keys = "backend.options.fault=wrong", "fuzz.max_tests=40", "fuzz.fail_on_finding=true"
    assert cli("fuzz", *BOTH, *keys).code == 1
    summary, (finding,) = read(SUMMARY), findings()
    counts = {name: each["tests"] for name, each in summary["backends"].items()}
    assert (list(counts), sum(counts.values()), summary["tests"]) == (["opencv", "planted"], 40, 40)
    assert (finding["backend"], finding["ops"]) == ("planted", ["Tanh"])
    assert cli("fuzz", "backend.type=opencv", *SAFE, "fuzz.max_tests=5").code == 0
    later = [each["tests"] for each in read(SUMMARY)["backends"].values()]
    assert later == [counts["opencv"] + 5, counts["planted"]]


def test_missing_and_broken_back_ends_are_named_and_skipped(cli, monkeypatch):
    hide(monkeypatch, "cv2")
    keys = *SAFE, "backend.options.fault=everything", "fuzz.max_tests=6"
    done = cli("fuzz", f"backend.type=[opencv,{PLANTED},onnxruntime]", *keys)
    assert (done.code, list(read(SUMMARY)["backends"]), counted()) == (0, ["onnxruntime"], 6)
    assert ("neuri-fuzz[opencv]" in done.err, "no device" in done.err) == (True, True)
    assert cli("fuzz", f"backend.type=[opencv,{PLANTED}]", *keys).code == 2


@pytest.mark.parametrize(
    ("command", "keys", "words"),
    [
        ("fuzz", ["backend.type=[onnxruntime,opnvino]"], "did you mean 'openvino'"),
        ("fuzz", ["backend.type=[]"], "empty list"),
        ("fuzz", ["backend.type=all", "backend.options.thread=2"], "did you mean 'threads'"),
        ("fuzz", ["backend.type=all", "cmp.with={type:tvm}"], "one back end"),
        ("model_gen", ["backend.type=all"], "fuzz"),
    ],
)
def test_wrong_keys_are_refused(cli, command, keys, words):
    done = cli(command, *keys)
    assert (done.code, words in done.err) == (2, True), done


def test_worker_holds_one_compiler_at_a_time():
    campaign, most = fuzzing(*BOTH, "fuzz.jobs=1", "fuzz.max_tests=40", "fuzz.seed=0"), Counter()

    def has_ended():
        with contextlib.suppress(psutil.Error):
            for worker in psutil.Process(campaign.pid).children():
                most[len(worker.children())] += 1
        return campaign.poll() is not None

    until(has_ended)
    campaign.communicate()
    assert (campaign.returncode, max(most)) == (0, 1)


def test_cluster_runs_several_and_refuses_another_python(cli, dask, monkeypatch):
    dask.worker("one")
    keys = *BOTH, f"fuzz.cluster={dask.address}", "fuzz.max_tests=10"
    assert cli("fuzz", *keys).code == 0
    passed = [each["verdicts"]["pass"] for each in read(SUMMARY)["backends"].values()]
    assert (sum(passed), len(passed), min(passed) > 0) == (10, 2, True)
    monkeypatch.setattr("neuri.fuzzer.workers.dask_client.python_version", lambda: "3.9.1")
    done = cli("fuzz", *keys)
    assert (done.code, "the supervisor has 3.9" in done.err) == (2, True)


def test_time_goes_where_bugs_are_and_none_starves():
    records, seconds_per_bug = {at: Record() for at in range(3)}, (10, 10**9, 10**9)
    for _ in range(300):
        record = records[at := next_back_end(records, {})]
        record.seconds += 10
        if record.seconds % seconds_per_bug[at] == 0:
            record.count_find(Cause(KnownBy.ERROR, operators=(str(record.seconds),)))
    shares = [record.seconds / 3000 for record in records.values()]
    assert (shares[0] > 0.8, min(shares) > 0.08) == (True, True)


def test_many_findings_that_are_alike_draw_less_time_than_a_few_that_are_not():
    repetitive, varied = Record(), Record()
    for second in range(100):
        repetitive.seconds = varied.seconds = second
        repetitive.count_find(Cause(KnownBy.ERROR, operators=("Conv", str(second))))
        if second % 20 == 0:
            varied.count_find(Cause(KnownBy.ERROR, operators=(str(second),)))
    assert next_back_end({0: repetitive, 1: varied}, {}) == 1


def test_graphs_are_small_until_few_are_refused():
    size = GraphSize(80, is_cold=True)
    assert size.nodes == 5
    for _ in range(100):
        size.count(size.nodes, is_refused=False)
    assert size.nodes == 80
