"""Campaigns and single models made of PyTorch's recorded calls."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.helpers import findings, read, run_script

pytestmark = pytest.mark.usefixtures("warm_cache")


def summary():
    return read("fuzz_report/summary.json")


def test_campaign_reaches_nearly_every_function_and_then_whole_programs(cli):
    keys = "backend.type=torch_eager", "fuzz.max_tests=900", "fuzz.seed=2", "fuzz.save_test=saved"
    assert cli("fuzz", *keys).code == 0
    assert len([name for name in summary()["ops"] if name.startswith("torch.")]) >= 550
    assert summary()["verdicts"]["pass"] >= 870
    text = "".join(path.read_text() for path in Path("saved").glob("*/model.py"))
    for words in ("out=", "_foreach_", "graph_break", "requires_grad_", "return [", "complex64"):
        assert words in text
    for words in (".unfold(", "torch.nan", "torch.zeros([0", " if ", ".mT.contiguous().mT"):
        assert words in text


@pytest.mark.parametrize(
    "keys",
    [
        ("backend.type=pt2",),
        ("backend.type=pt2", f"backend.python={sys.executable}", "backend.options.level=aot_eager"),
        ("backend.type=torchjit",),
        ("backend.type=onnxruntime", "model.type=torch"),
    ],
    ids=["pt2", "another python", "torchjit", "exporter"],
)
def test_named_calls_reach_each_route(cli, keys):
    chosen = "mgen.include=[torch.tanh,torch.flip]", "mgen.dtype_choices=[f32]"
    done = cli("fuzz", *keys, *chosen, "fuzz.max_tests=4", "fuzz.seed=1", "fuzz.vary=false")
    assert (done.code, summary()["verdicts"]["pass"]) == (0, 4), done
    assert {name.rpartition(".")[2].rstrip("_") for name in summary()["ops"]} == {"tanh", "flip"}


def test_what_a_trace_or_numpy_cannot_hold_is_no_bug(cli):
    keys = "mgen.include=[torch.Tensor.chalf,torch._foreach_addcmul]", "mgen.max_nodes=1"
    cli("fuzz", "backend.type=torchjit", *keys, "fuzz.max_tests=16", "fuzz.seed=1")
    verdicts = summary()["verdicts"]
    assert verdicts["unsupported"] > 0
    assert verdicts["pass"] + verdicts["unsupported"] == 16


@pytest.mark.skipif(not version("torch").startswith("2.13.0"), reason="it may have been fixed")
def test_campaign_reports_a_bug_by_its_pytorch_call(cli):
    keys = "mgen.include=torch.lerp", "mgen.dtype_choices=[complex64]", "fuzz.max_tests=8"
    done = cli("fuzz", "backend.type=pt2", *keys, "fuzz.seed=1", "fuzz.fail_on_finding=true")
    finding = findings()[0]
    assert (done.code, "lerp" in finding["title"], finding["script"]) == (1, True, "reproduces")
    assert finding["levels"] == {"eager": "pass", "aot_eager": "pass", "inductor": "error"}


def test_generated_program_runs_as_a_script_and_replays(cli):
    keys = "model.type=torch", "mgen.include=[torch.cumsum,nn.functional.pad]", "mgen.seed=4"
    assert cli("model_gen", *keys).code == 0
    assert cli("model_gen", *keys, "mgen.save=again").code == 0
    assert Path("neuri_output/model.py").read_text() == Path("again/model.py").read_text()
    assert run_script("neuri_output/model.py").returncode == 0
    done = cli("model_exec", "model.path=neuri_output", "backend.options.level=aot_eager")
    assert (done.code, "agrees with eager mode" in done.out) == (0, True), done


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (("backend.type=pt2", "mgen.include=torch.cumsun"), "torch.cumsum"),
        (("backend.type=onnxruntime", "mgen.include=torch.cumsum"), "needs a PyTorch model"),
        (("backend.type=pt2", "backend.options.config={cpp.simdlem:1}"), "cpp.simdlen"),
        (("backend.type=pt2", "backend.options.config={cpp.cxx:evil}"), "refused"),
        (("backend.type=pt2", "backend.options.threads=0"), "1 or more"),
    ],
)
def test_bad_keys_are_refused(cli, keys, words):
    done = cli("fuzz", *keys, "fuzz.max_tests=1")
    assert (done.code, words in done.err) == (2, True), done
