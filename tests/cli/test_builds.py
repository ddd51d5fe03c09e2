"""A baseline, bisecting and rechecking, on builds that differ by a planted fault."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from neuri.api.builds import _search
from neuri.report.recheck import Rechecked, Status
from tests.helpers import FIXTURES, FUSION, ROOT, findings, read

KEYS = (
    "mgen.include=[Neg,Tanh,Abs]",
    "mgen.dtype_choices=[f32]",
    "fuzz.max_tests=100",
    "mgen.max_nodes=4",
)


def build(name, fault=""):
    """An interpreter whose ONNX Runtime has the fault wherever Neg reads a Tanh, and an old bug."""
    variables = f"PYTHONPATH={ROOT / 'tests/faulty'} PLANTED_FAULT={fault} PLANTED_REFUSAL=Abs"
    Path(name).write_text(f'#!/bin/sh\n{variables} exec {sys.executable} "$@"\n')
    Path(name).chmod(0o755)
    return f"./{name}"


def test_only_a_regression_fails_the_job_and_bisecting_finds_its_build(cli):
    gate = "--config-name", "pull_request", *KEYS, f"fuzz.baseline={build('old')}"
    same = cli("fuzz", *gate, "backend.python=./old")
    assert (same.code, "No regression" in same.out) == (0, True)
    assert {finding["regression"] for finding in findings("pull_request_report")} == {False}

    done = cli("fuzz", *gate, f"backend.python={build('bad', 'wrong')}", "fuzz.root=r")
    (new,) = [finding for finding in findings("r") if finding["regression"]]
    assert (done.code, sorted(new["ops"])) == (1, ["Neg", "Tanh"])
    assert [each["id"] for each in findings("r") if each["id"] in done.out] == [new["id"]]
    assert len(findings("r")) > 1
    issue = Path("r/findings", new["id"], "issue.md")
    assert "This is a regression" in issue.read_text()
    failed = ElementTree.parse("r/junit.xml").findall(".//failure/..")
    assert [case.get("name") for case in failed] == [new["id"]]

    builds = [build(f"v{n}", "wrong" * (n >= 2)) for n in range(4)]
    keys = f"model.path={issue.parent}", f"bisect.builds=[{','.join(builds)}]", "out.json=b.json"
    assert cli("bisect_builds", *keys).code == 0
    assert [read("b.json")[key] for key in ("last_good", "first_bad")] == ["./v1", "./v2"]
    assert "The first bad build is onnxruntime" in issue.read_text()


@pytest.mark.parametrize("first_bad", range(17))
def test_bisecting_takes_few_builds_and_skips_one_that_cannot_run_the_model(first_bad):
    def attempt(name):
        status = Status.LIVE if int(name) >= first_bad else Status.FIXED
        return Rechecked("id", "b", Status.UNSUPPORTED if name == "8" else status)

    found, usable = _search(list(map(str, range(16))), attempt), [n for n in range(16) if n != 8]
    assert found.first_bad == next((str(n) for n in usable if n >= first_bad), None)
    assert found.last_good == next((str(n) for n in usable[::-1] if n < first_bad), None)
    assert len(found.tried) <= 6


def test_missing_baseline_is_refused_before_any_test(cli):
    done = cli("fuzz", "fuzz.baseline=nowhere")
    assert (done.code, "fuzz.baseline" in done.err) == (2, True)
    assert not Path("fuzz_report").exists()


def test_passing_on_an_older_build_is_not_called_fixed(cli):
    shutil.copytree(FIXTURES / "report/findings" / FUSION, folder := Path("r/findings", FUSION))
    stored = folder / "finding.json"
    version = read(stored)["versions"]["onnxruntime"]
    stored.write_text(stored.read_text().replace(version, "99.0"))
    done = cli("recheck", "fuzz.root=r", "backend.optmax=false")
    assert ("not yet" in done.out, "fixed" in done.out) == (True, False)


def test_whole_report_is_marked_known(cli):
    shutil.copytree(FIXTURES / "report", "r")
    assert cli("mark_known", "fuzz.root=r").code == 0
    assert len(list(Path("patches").iterdir())) == len(findings("r")) > 1


def test_other_build_starts_once_and_is_named(cli):
    Path("counted").write_text(f'#!/bin/sh\necho >> starts\nexec {build("bad", "abort")} "$@"\n')
    Path("counted").chmod(0o755)
    done = cli("fuzz", *KEYS, "cmp.with={type:onnxruntime,python:./counted}", "fuzz.reduce=false")
    summary = read("fuzz_report/summary.json")
    assert len(Path("starts").read_text()) <= 2 < summary["verdicts"]["crash"]
    assert f"against onnxruntime {findings()[0]['versions']['onnxruntime']}" in done.out
