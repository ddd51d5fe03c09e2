import dataclasses
import re
from pathlib import Path

import onnx
import pytest

from neuri.cli.schema import Config
from neuri.ops import CATALOGUE
from tests.helpers import ROOT, SAFE, parse, read

PAGES = [ROOT / "README.md", ROOT / "fuzz_report/README.md", *sorted(ROOT.glob("docs/*.md"))]


def example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def test_back_end_example_can_be_fuzzed(cli):
    Path("reference.py").write_text(example("backends.md"))
    assert cli("fuzz", "backend.type=./reference.py", *SAFE, "fuzz.max_tests=20").code == 0
    assert read("fuzz_report/summary.json")["verdicts"]["pass"] == 20


def test_patch_example_works_as_shown(cli):
    Path("patch.py").write_text(example("generation.md"))
    done = cli(*example("generation.md", "sh").split()[1:], "mgen.seed=0")
    assert (done.code, "Conv" in done.out) == (0, True)


def test_instrumentation_example_holds():
    exec(example("instrumentation.md"), names := {})
    assert names["counter"].flops == {"Gemm": 128}


def test_commands_for_a_model_of_ones_own_work_as_shown(cli):
    onnx.save(parse("(float[3] x) => (float[3] y) { t = Tanh(x) y = Neg(t) }"), "model.onnx")
    for command in re.findall(r"^neuri (.*)", (ROOT / "docs/models.md").read_text(), re.M):
        assert cli(*command.split()).code == 0, command
    exec(example("models.md"), {})
    assert [n["op"] for n in read("edited/graph.json")["nodes"]][1] == "core.Mul"


def test_every_key_is_documented():
    text = (ROOT / "docs/commands.md").read_text()
    for section, keys in dataclasses.asdict(Config()).items():
        for key in keys:
            assert f"`{section}.{key.rstrip('_')}" in text


def test_operator_counts_are_current():
    types = len({op.onnx for op in CATALOGUE.values() if op.onnx})
    assert f"{len(CATALOGUE)} records: {types} ONNX" in (ROOT / "docs/operators.md").read_text()
    assert f"{types} operator types" in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
