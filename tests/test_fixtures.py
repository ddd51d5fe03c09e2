"""What each format's first release wrote. The files in `fixtures/` are never changed."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.storage.graph_json import load_graph, to_json
from neuri.formats.storage.oracle_file import load_oracle
from neuri.oracles.compare import within_intervals
from neuri.oracles.reference import evaluate
from neuri.oracles.verdict import Verdict
from neuri.report.finding_dir import stored_case
from neuri.support.cache import SupportCache
from neuri.util.atomic_write import json_bytes
from tests.helpers import FIXTURES, FUSION, ROOT, SAFE, counted, findings, read


@pytest.fixture
def report():
    return shutil.copytree(FIXTURES / "report", Path("fuzz_report"))


def as_json(value):
    return json.loads(json_bytes(value))


def as_newer(path):
    path.write_text(json.dumps(read(path) | {"format": 99}))
    return path.read_bytes()


@pytest.mark.parametrize("name", ["onnx", "opaque", "torch"])
def test_graph_opens_whole_and_means_the_same(name):
    case, stored = stored_case(folder := FIXTURES / name), read(folder / "graph.json")
    again = json.loads(json.dumps(to_json(case.graph)))
    assert all(again[key] == stored[key] for key in stored.keys() - {"files", "model_type"})
    values, outputs = evaluate(case), load_oracle(folder / "oracle.pkl").output
    expected = {name: values[name].as_stored() for name in case.graph.outputs}
    assert within_intervals(outputs, expected).verdict is Verdict.PASS
    if name != "torch":
        assert to_onnx(case.graph) == onnx.load(folder / "model.onnx")


def test_report_is_listed_rechecked_and_continued(cli, report):
    before = findings()
    assert cli("report", "out.json=listed.json").code == 0
    assert sorted(read("listed.json")["findings"], key=lambda found: found["id"]) == before
    assert all(found["title"] in (report / "index.html").read_text() for found in before)
    assert cli("recheck").code == 0
    assert cli("fuzz", *SAFE, "fuzz.max_tests=5", "fuzz.jobs=1").code == 0
    assert (counted(), findings()) == (405, before)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("fuzz", "summary.json"),
        ("report", "summary.json"),
        ("report", f"findings/{FUSION}/finding.json"),
        ("recheck", f"findings/{FUSION}/graph.json"),
    ],
)
def test_newer_report_is_named_and_left_alone(cli, report, command, name):
    newer = as_newer(report / name)
    done = cli(command, "fuzz.max_tests=1", "fuzz.jobs=1")
    assert (done.code, "has format 99" in done.err, "upgrade neuri" in done.err) == (2, True, True)
    assert (report / name).read_bytes() == newer


def cache_of(content):
    cache = SupportCache(backend := create(BackendSpec("onnxruntime")), "1")
    cache.path.parent.mkdir(parents=True, exist_ok=True)
    cache.path.write_text(json.dumps(content))
    return SupportCache(backend, "1")


def test_support_cache_opens_whole():
    cache = cache_of(stored := read(FIXTURES / "support.json"))
    assert as_json(cache.gaps) == stored["gaps"]
    assert as_json([cache.table, cache.uses]) == [stored["table"], stored["uses"]]


def test_newer_support_cache_is_named_and_left_alone(capsys, caplog):
    cache = cache_of(newer := read(FIXTURES / "support.json") | {"format": 99})
    cache.save()
    assert (cache.gaps, read(cache.path)) == ([], newer)
    assert "upgrade neuri" in caplog.text + capsys.readouterr().err


def as_on_windows(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def test_every_text_file_may_have_a_bom_crlf_and_an_odd_path(cli):
    (folder := Path("Bureau de Zoé (2)")).mkdir()
    root = shutil.copytree(FIXTURES / "report", folder / "rapport")
    shutil.copy(ROOT / "patches/large_kernels.py", folder / "règle.py")
    (folder / "é.YAML").write_text("# Née ici\nfuzz:\n  max_tests: 3\n  jobs: 1\n", "utf-8")
    known = f"known.folder={folder}/connus"
    (folder / "connus").mkdir()
    assert cli("mark_known", f"model.path={root}/findings/{FUSION}", known).code == 0
    graph = load_graph(root / "findings" / FUSION / "graph.json")
    (folder / "graph.yaml").write_text(json.dumps(to_json(graph), indent=1))
    for path in folder.rglob("*"):
        if path.suffix.lower() in (".json", ".yaml", ".py"):
            as_on_windows(path)
    assert load_graph(folder / "graph.yaml").nodes == graph.nodes
    keys = (f"fuzz.root={root}", f"mgen.patch_requires={folder}/règle.py", known, *SAFE)
    done = cli("fuzz", "--config-name", folder / "é.YAML", *keys)
    assert (done.code, done.err, counted(root)) == (0, "", 403)
    done = cli("recheck", f"fuzz.root={root}", known)
    assert (done.code, f"{FUSION} (known)" in done.out) == (0, True)


def test_finding_with_a_forbidden_zero_point_is_still_rechecked(cli):
    shutil.copytree(FIXTURES / "zero_point", "finding")
    assert cli("recheck", "fuzz.root=finding", "out.json=out.json").code == 0
    assert read("out.json")["findings"][0]["status"] in ("live", "fixed")
    assert [
        data.item()
        for data in stored_case(Path("finding")).graph.constants.values()
        if data.dtype == "int32"
    ] == [0]
