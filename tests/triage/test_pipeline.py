"""Campaigns on an ONNX Runtime with a fault wherever Neg reads a Tanh."""

from pathlib import Path

import pytest

from neuri.analysis.onnx_import import imported
from neuri.backends.base import BackendSpec
from neuri.execution.executor import Executor, Stopped
from neuri.execution.sandbox.client import Sandbox
from neuri.formats.onnx.reader import load_onnx
from neuri.formats.storage.graph_json import load_graph
from neuri.reduction.editable_graph import EditableGraph
from neuri.report.finding_store import FindingStore
from neuri.report.known_bugs import KnownBugs
from neuri.triage.failure import Failure
from neuri.triage.task import Triage, run_triage
from tests.cli.test_model_reduce import needs
from tests.helpers import (
    CASES,
    arrays_in,
    case_of,
    findings,
    plant,
    planted,
    read,
    run_script,
    saved,
)

SUMMARY = "fuzz_report/summary.json"
TANH_AND_NEG = ("mgen.include=[Neg,Tanh,Sin]", "mgen.dtype_choices=[f32,f64]")


def folder_of(finding):
    return Path("fuzz_report/findings", finding["id"])


@pytest.mark.parametrize(
    ("fault", "symptom", "tests"),
    [("wrong", "mismatch", 500), ("exception", "error", 500), ("abort", "crash", 100)],
)
def test_many_hits_are_one_finding_of_two_nodes(cli, monkeypatch, fault, symptom, tests):
    plant(monkeypatch, fault)
    monkeypatch.setattr("neuri.fuzzer.bug_avoidance._LEAST_SHARE", 1.0)
    cli("fuzz", *TANH_AND_NEG, "fuzz.seed=0", f"fuzz.max_tests={tests}")
    (finding,) = findings()
    assert (finding["symptom"], finding["ops"]) == (symptom, ["Tanh", "Neg"])
    assert finding["hits"] == read(SUMMARY)["verdicts"][symptom] >= 0.35 * tests
    assert (finding["culprit"], finding["flaky"]) == ("no optimisation", False)
    assert (finding["dtypes"], len(finding["shapes"])) == (["float32", "float64"], 12)
    script = folder_of(finding) / "repro.py"
    assert run_script(script).returncode == 1
    assert run_script(script, PLANTED_FAULT="").returncode == 0
    issue = (folder_of(finding) / "issue.md").read_text()
    for text in (script.read_text(), "BUG: ", "no optimisation at all", finding["platform"]):
        assert text in issue

    cli("fuzz", *TANH_AND_NEG, "fuzz.seed=1", "fuzz.max_tests=20", "fuzz.root=other")
    assert [other["id"] for other in findings("other")] == [finding["id"]]


def test_generator_is_steered_away_but_keeps_the_operators(cli, monkeypatch):
    plant(monkeypatch, "exception")
    cli("fuzz", *TANH_AND_NEG, "fuzz.seed=0", "fuzz.max_tests=2500")
    before = read(SUMMARY)
    cli("fuzz", *TANH_AND_NEG, "fuzz.seed=0", "fuzz.max_tests=1000")
    after = read(SUMMARY)
    assert 0 < after["verdicts"]["error"] - before["verdicts"]["error"] < 80
    assert all(after["ops"][op] - before["ops"][op] > 500 for op in ("Tanh", "Neg"))


def test_flaky_failure_is_kept_and_labelled(cli, monkeypatch):
    plant(monkeypatch, "flaky")
    monkeypatch.setattr("neuri.triage.confirm_step.MAX_CONFIRM_RUNS", 24)
    monkeypatch.setattr("neuri.triage.confirm_step.CONFIRM_BUDGET_SECONDS", 60)
    cli("fuzz", *TANH_AND_NEG, "mgen.max_nodes=4", "fuzz.seed=0", "fuzz.max_tests=150")
    assert findings()
    for finding in findings():
        assert finding["flaky"]
        assert 0 < finding["reproduced"]["failures"] < finding["reproduced"]["runs"] == 24
        assert "It is flaky" in (folder_of(finding) / "issue.md").read_text()


def test_without_reduction_the_whole_model_is_saved(cli, monkeypatch):
    plant(monkeypatch, "wrong")
    cli("fuzz", *TANH_AND_NEG, "fuzz.seed=0", "fuzz.max_tests=40", "fuzz.reduce=false")
    (finding,) = findings()
    assert len(load_graph(folder_of(finding) / "graph.json").nodes) == len(finding["ops"]) == 10
    assert (finding["script"], "Neg, Tanh" in finding["signature"]) == ("reproduces", True)


def stopped(*arguments, **named):
    raise Stopped


@pytest.mark.parametrize("fault", ["wrong", "exception"])
def test_next_run_finishes_what_the_time_limit_cut_short(cli, monkeypatch, fault):
    plant(monkeypatch, fault)
    with monkeypatch.context() as hurried:
        hurried.setattr(Executor, "run_and_judge", stopped)
        done = cli("fuzz", *TANH_AND_NEG, "fuzz.seed=0", "fuzz.max_tests=30", "fuzz.jobs=1")
    hits = sum(finding["hits"] for finding in findings())
    assert hits and "unfinished" in done.out
    assert {(found["finished"], found["script"]) for found in findings()} == {(False, "not run")}
    assert run_script(folder_of(findings()[0]) / "repro.py").returncode == 1

    cli("fuzz", "mgen.include=[Abs]", "fuzz.max_tests=1", "mgen.dtype_choices=[f32]")
    (finding,) = findings()
    assert (finding["finished"], finding["ops"], finding["hits"]) == (True, ["Tanh", "Neg"], hits)


def test_fault_in_the_reducer_loses_no_failure(cli, monkeypatch):
    plant(monkeypatch, "wrong")
    monkeypatch.setattr("neuri.triage.reduce_step.Reducer", None)
    assert cli("fuzz", *TANH_AND_NEG, "fuzz.seed=0", "fuzz.max_tests=10").code == 0
    assert sum(found["hits"] for found in findings()) == read(SUMMARY)["verdicts"]["mismatch"] > 0


def test_crash_that_the_framework_has_too_is_not_the_compilers(cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch\ntorch.tanh = lambda x: os.abort()"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    keys = ("mgen.include=[Tanh]", "mgen.max_nodes=1", "mgen.grad_check=true", "fuzz.max_tests=1")
    cli("fuzz", "backend.type=torchjit", *keys)
    assert [(found["backend"], found["symptom"]) for found in findings()] == [
        ("torch_eager", "crash")
    ]


def test_one_message_from_two_passes_is_two_findings():
    needs("onnxruntime")
    spec, cases = BackendSpec("onnxruntime"), []
    for name in ("divmul-after-identity", "layernorm-rank1-swapped-mul"):
        folder = CASES / "bugs" / f"onnxruntime-{name}"
        case, _ = imported(load_onnx(folder / "model.onnxtxt"), arrays_in(folder / "inputs.json"))
        cases.append(EditableGraph.of(case).built())
    with Sandbox([spec], 10) as sandbox:
        store = FindingStore(Path("report"), sandbox.version, KnownBugs(), None)
        for case in cases * 2:
            executor = Executor(sandbox)
            outcome = executor.run_and_judge(spec, case)
            failure = Failure(0, spec, case, outcome, executor.expected(spec, case))
            store.add(*run_triage(sandbox, Triage((failure,), dict(store.keys))).triaged)
    hits = {finding.culprit: finding.hits for finding in store.all.values()}
    assert hits == {"DivMulFusion": 2, "SimplifiedLayerNormFusion": 2}


def test_output_named_like_a_gradient_is_a_result(cli):
    case = case_of("(float[2] x) => (float[2] grad_x) { grad_x = Tanh(x) }", x=[1, 2])
    done = cli(
        "model_exec", saved("model", case), *planted("wrong"), "cmp.save=out", "fuzz.reduce=false"
    )
    finding = read("out/finding.json")
    assert (done.code, finding["title"]) == (1, "Wrong result from Tanh")
    assert (finding["known_by"], finding["script"]) == ("wrong result", "reproduces")
