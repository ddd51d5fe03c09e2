"""`recheck` and known bugs."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from neuri.report.finding import Finding
from neuri.report.known_bugs import KnownBug, KnownBugs
from tests.helpers import FIXTURES, FUSION, findings, plant, read

FUZZ = ("fuzz", "mgen.include=[Neg,Tanh]", "mgen.dtype_choices=[f32]", "fuzz.seed=0")
FUZZ += ("fuzz.max_tests=10", "fuzz.fail_on_finding=true")
LINK = "https://example.org/issues/1?a=b"


@pytest.fixture
def found(cli, monkeypatch):
    plant(monkeypatch, "hostile")
    assert cli(*FUZZ).code == 1
    (finding,) = findings()
    return finding["id"]


def outcomes():
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert int(suite.get("tests")) == len(suite)
    return {case.get("name"): [child.tag for child in case] for case in suite}


def test_recheck_says_what_lives_and_what_is_fixed(cli, monkeypatch, found):
    keys = ("recheck", "out.junit=out/junit.xml", "out.json=out/all.json")
    before = Path("fuzz_report/findings", found, "finding.json").read_bytes()
    done = cli(*keys)
    assert (done.code, "1 live" in done.out, outcomes()) == (0, True, {found: ["failure"]})
    assert cli(*keys, "fuzz.fail_on_finding=true").code == 1
    monkeypatch.setenv("PLANTED_FAULT", "wrong")
    assert "now a mismatch" in cli(*keys).out
    monkeypatch.delenv("PLANTED_FAULT")
    assert (cli(*keys, "fuzz.fail_on_finding=true").code, outcomes()) == (0, {found: []})
    assert read("out/all.json")["findings"][0]["status"] == "fixed"
    assert "fixed in" in Path("fuzz_report/index.html").read_text()
    assert Path("fuzz_report/findings", found, "finding.json").read_bytes() == before


def test_damaged_or_untrusted_finding_stops_no_other(cli, found):
    for name in ("cut", "foreign"):
        shutil.copytree(f"fuzz_report/findings/{found}", f"fuzz_report/findings/{name}")
    Path("fuzz_report/findings/cut/graph.json").write_text("{")
    Path("mine.py").write_text("open('touched', 'w')")
    foreign = read("fuzz_report/findings/foreign/finding.json")
    foreign["backend_config"]["type"] = "mine.py"
    Path("fuzz_report/findings/foreign/finding.json").write_text(json.dumps(foreign))
    assert cli("recheck", "out.junit=out/junit.xml").code == 2
    assert outcomes() == {"cut": ["error"], "foreign": ["error"], found: ["failure"]}
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    ("stored", "advice"),
    [
        ({"type": "tvm", "options": {"database": "/theirs"}}, "backend.options.database=/theirs"),
        ({"python": "/theirs/python"}, "backend.python=/theirs/python"),
    ],
)
def test_finding_chooses_no_path_outside_its_folder(cli, stored, advice):
    path = shutil.copytree(FIXTURES / "report/findings" / FUSION, Path("theirs")) / "finding.json"
    (finding := read(path))["backend_config"].update(stored)
    path.write_text(json.dumps(finding))
    done = cli("model_exec", "model.path=theirs")
    assert (done.code, advice in done.err) == (2, True)


def test_link_out_of_a_report_is_neither_read_nor_written(cli):
    root = shutil.copytree(FIXTURES / "report", Path("fuzz_report"))
    (root / "findings" / FUSION).rename("outside")
    (root / "findings" / FUSION).symlink_to("../../outside")
    Path("mine.txt").write_text("mine")
    (root / "index.html").symlink_to("../mine.txt")
    done = cli("report")
    assert ("holds 1 bug." in done.out, "is not followed" in done.err) == (True, True)
    assert Path("mine.txt").read_text() == "mine"


@pytest.mark.parametrize("command", ["recheck", "report"])
def test_folder_that_is_no_report_exits_with_2(cli, command):
    done = cli(command, "fuzz.root=.")
    assert (done.code, "not a report folder" in done.err, list(Path().iterdir())) == (2, True, [])


def test_known_bug_is_counted_apart_and_trips_nothing(cli, found):
    assert cli("mark_known", f"model.path={found}", f"known.link={LINK}").code == 0
    assert (findings()[0]["known"], findings()[0]["link"]) == (True, LINK)
    done = cli(*FUZZ)
    assert (done.code, "(0 new, 1 known)" in done.out) == (0, True)
    assert read("fuzz_report/summary.json")["known_hits"] > 0
    assert cli(*FUZZ, "fuzz.root=fresh").code == 0
    assert cli("recheck", "out.junit=out/junit.xml", "fuzz.fail_on_finding=true").code == 0
    assert outcomes() == {found: ["skipped"]}

    cli("mark_known", f"model.path=fuzz_report/findings/{found}", "known.versions='<1.0'")
    assert LINK in Path(f"patches/{found}.yaml").read_text()
    assert (findings()[0]["known"], cli(*FUZZ).code) == (False, 1)


def test_known_bug_may_be_typed_in_another_case_and_spacing():
    finding = Finding(
        id="", backend="tvm", symptom="error", summary="", hits=1, signature="in run: a b"
    )
    assert KnownBugs([KnownBug("TVM", "in run:\xa0a\n  b")]).label(finding, "1.0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backend: tvm", "no signature"),
        ("backend: tvm\nsignature: a\nversion: 1", "did you mean 'versions'"),
        ("backend: tvm\nsignature: a\nversions: new", "a range"),
        ("backend: tvm\nsignature: a\nlink: javascript:alert(1)", "http"),
        ("signature: in run: a", "not valid YAML"),
    ],
)
def test_bad_file_of_known_bugs_exits_with_2(cli, text, message):
    Path("patches").mkdir()
    Path("patches/bug.yaml").write_text(text)
    done = cli("fuzz", "fuzz.max_tests=1")
    assert (done.code, "bug.yaml" in done.err, message in done.err) == (2, True, True)
