import ast
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from neuri.cli.hydra_app import Command, launch
from neuri.cli.keys import by_heading
from neuri.cli.main import _COMMANDS
from neuri.config.schema import Config
from neuri.config.settings import duration
from neuri.util.atomic_write import shipped
from tests.helpers import ROOT, read


@pytest.mark.parametrize(
    ("command", "key", "message"),
    [
        ("model_gen", "mgen.max_node=5", "did you mean 'mgen.max_nodes'"),
        ("model_gen", "max_nodes=5", "did you mean 'mgen.max_nodes'"),
        ("model_gen", "mgen.include=[core.Relu6]", "did you mean 'core.ReLU'"),
        ("model_gen", "mgen.exclude=[Sofmax]", "did you mean 'Softmax'"),
        ("model_gen", "mgen.method=symbolc", "did you mean 'symbolic'"),
        ("model_gen", "mgen.dtype_choices=[flaot32]", "did you mean 'float32'"),
        ("model_gen", "mgen.rank_choices=[9]", "ranks 0 to 5"),
        ("model_gen", "mgen.max_nodes=0", "at least 1"),
        ("model_gen", "mgen.max_nodes=five", "mgen.max_nodes"),
        ("model_gen", "mgen.seed=-1", "0 or more"),
        ("model_gen", "mgen.include=[Add", "mgen.include"),
        ("model_gen", "mgen.patch_requires=nothing.py", "no file nothing.py"),
        ("model_gen", "model.type=onx", "did you mean 'onnx'"),
        ("model_gen", "debug.viz_fmt=jpg", "png"),
        ("model_gen", "mgen", "key=value"),
        ("model_exec", "cmp.with={typ:tvm}", "did you mean 'cmp.with.type'"),
        ("model_exec", "backend.type=tvm", "name a model"),
        ("model_exec", "model.path=nothing.onnx", "no model at"),
        ("dtype_test", "backend.type=tmv", "did you mean 'tvm'"),
        ("fuzz", "backend=tvm", "backend.type="),
        ("fuzz", "backend.type=onnxrutime", "did you mean 'onnxruntime'"),
        ("fuzz", "fuzz.time=soon", "such as 90, 30s"),
        ("fuzz", "fuzz.jobs=0", "above zero"),
        ("fuzz", "mgen.include=[Conv2]", "did you mean 'Conv'"),
    ],
)
def test_bad_usage_gets_one_message_and_exit_2(cli, command, key, message):
    done = cli(command, key)
    assert (done.code, len(done.err.splitlines())) == (2, 1)
    assert message in done.err
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("30s", 30), ("10m", 600), ("1h30m", 5400), ("0.5", 0.5)]
)
def test_durations(text, seconds):
    assert duration("fuzz.time", text) == seconds


def test_multirun_runs_each_combination_and_leaves_no_litter(cli):
    done = cli("model_gen", "--multirun", "mgen.max_nodes=2,3", "mgen.save=out${mgen.max_nodes}")
    assert done.code == 0
    assert {name: len(read(f"{name}/graph.json")["nodes"]) for name in os.listdir()} == {
        "out2": 2,
        "out3": 3,
    }


def test_paths_may_hold_spaces_and_accents(cli):
    assert cli("model_gen", "mgen.save=mes modèles (1)", "mgen.seed=0").code == 0
    assert cli("model_exec", "model.path=mes modèles (1)/model.onnx").code == 0


def test_own_campaign_file_is_read_and_checked(cli):
    Path("mine.yaml").write_text("mgen:\n  max_nodes: 3\n")
    assert cli("model_gen", "--config-dir", ".", "--config-name", "mine").out.startswith("3 nodes")
    assert cli("model_gen", "--config-name", Path("mine.yaml").absolute()).out.startswith("3 nodes")
    Path("typo.yaml").write_text("mgen:\n  max_node: 3\n")
    Path("nightly.yaml").write_text(Path("mine.yaml").read_text())
    for flags in (("--config-dir", ".", "--config-name", "nightly"), ("-cn", "nightly.yaml")):
        assert cli("model_gen", *flags).out.startswith("3 nodes")
    assert cli("model_gen", "--config-dir=.", "--config-name", "smoke").code == 0
    assert "did you mean" in cli("model_gen", "--config-dir", ".", "--config-name", "typo").err


@pytest.mark.parametrize("name", [path.stem for path in shipped("configs").glob("*.yaml")])
def test_shipped_campaigns_run(cli, name):
    assert cli("fuzz", "--config-name", name, "fuzz.max_tests=20", "fuzz.seed=0").code < 2
    assert [read(path)["tests"] for path in Path().glob("*_report/summary.json")] == [20]


def test_help_shows_a_commands_own_keys(cli):
    fuzz, recheck = cli("fuzz", "--help"), cli("recheck", "-h")
    assert (fuzz.code, recheck.code) == (0, 0)
    assert "Example: fuzz.time=10m" in fuzz.out
    assert "symbolic-cinit" in fuzz.out
    assert "convert.to" not in fuzz.out
    assert ("out.junit" in recheck.out, "mgen" in recheck.out) == (True, False)


def test_every_example_in_the_help_is_taken(cli):
    listed = [key for group in by_heading().values() for key in group.values()]
    assert {name for key in listed for name in key.commands.split()} == set(_COMMANDS)
    examples = [shlex.split(key.example)[0] for key in listed]
    command = Command("fuzz", lambda config: 3, Config(), "")
    assert launch(command, examples) == 3


def test_key_that_a_command_does_not_use_gets_a_warning(cli):
    done = cli("model_gen", "fuzz.time=5", "mgen.seed=0", "backend.optmax=true")
    assert (done.code, done.err) == (0, "warning: model_gen does not use fuzz.time; see --help\n")
    assert "recheck does not use model.path" in cli("recheck", "model.path=x").err


@pytest.mark.parametrize("name", ["1.20", "12e4567", "007", "1_000", "True", "inf", "-0"])
def test_name_that_looks_like_a_number_stays_as_typed(cli, name):
    assert cli("model_gen", f"mgen.save={name}").code == 0
    assert os.listdir() == [name]
    Path("mine.yaml").write_text(f"mgen:\n  save: {name}\nmodel:\n  path: [{name}]\n")
    seen = []
    command = Command("model_exec", lambda config: seen.append(config) or 0, Config(), "")
    launch(command, ["-cn", "mine.yaml"])
    launch(command, [f"model.path=[{name}]"])
    assert [seen[0].mgen.save, *seen[0].model.path, *seen[1].model.path] == [name] * 3


@pytest.mark.parametrize(
    "flags",
    [
        "--config-name cfg/convnets.yaml",
        "--config-name=cfg/convnets.yaml",
        "--config-name cfg/convnets",
        "--config-path=cfg --config-name=convnets",
        "--config-path cfg -cn convnets.yaml",
    ],
)
def test_named_file_is_the_one_that_is_read(cli, flags):
    Path("cfg").mkdir()
    Path("cfg/convnets.yaml").write_text("backend:\nfuzz:\n  # time: 1\nmgen:\n  max_nodes: 3\n")
    assert cli("model_gen", *flags.split()).out.startswith("3 nodes")
    shutil.rmtree("cfg")
    assert cli("model_gen", *flags.split()).code == 2


def test_own_file_may_build_on_a_shipped_one(cli):
    Path("mine.yaml").write_text("defaults: [convnets, _self_]\nmgen: {max_nodes: 3}\n")
    done = cli("model_gen", "-cn", "mine.yaml", "--cfg", "job")
    assert ("max_nodes: 3" in done.out, "Conv" in done.out) == (True, True)


def test_no_message_below_the_commands_names_a_key():
    names = [name.removesuffix(".*") for group in by_heading().values() for name in group]
    key = re.compile(rf"(?<![\w.`])({'|'.join(map(re.escape, names))})\b")
    named = []
    for path in set(ROOT.glob("neuri/**/*.py")) - set(ROOT.glob("neuri/cli/**/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = {node for node in nodes if isinstance(node, ast.Constant)} - docstrings
        named += [(path.name, t.value) for t in texts if key.search(str(t.value))]
    assert named == []


def test_key_after_a_flag_with_an_equals_sign_is_still_a_key(cli):
    assert cli("model_gen", "--config-name=smoke", "mgen.save=1.20").code == 0
    assert os.listdir() == ["1.20"]
    assert "did you mean" in cli("model_gen", "--config-name=smoke", "mgen.max_node=3").err
