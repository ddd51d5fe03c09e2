"""Files that PyTorch and TensorFlow wrote."""

import pickle
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch

from neuri.formats.inventory import read_inventory
from tests.foreign import tensorflow_files, torch_files
from tests.helpers import read

FILES = ["model.pt2", "traced.pt", "saved", "frozen.pb", "model.tflite"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    counts = torch_files(folder) | tensorflow_files(folder)
    return {name: (folder / name, counts[name]) for name in FILES}


def counted(inventory):
    return Counter(entry.operator for entry in inventory.entries if not entry.role)


@pytest.mark.parametrize("name", FILES)
def test_counts_are_the_frameworks_own(files, name):
    path, counts = files[name]
    inventory = read_inventory(path)
    assert counted(inventory) == counts
    ((_, dtype, shape, _),) = inventory.inputs
    assert dtype == "float32" and shape[1:] in ((3, 32, 32), (8, 8, 3))


@pytest.mark.parametrize(
    ("name", "backend"), [("model.pt2", "torchjit"), ("saved", "xla"), ("model.tflite", "tvm")]
)
def test_plain_network_is_one_supported_partition(cli, files, name, backend):
    path, counts = files[name]
    done = cli("model_check", f"model.path={path}", f"backend.type={backend}", "out.json=out.json")
    report = read("out.json")
    assert (done.code, report["share"]) == (0, 1), done
    assert list(map(len, report["partitions"])) == [counts.total()]


def test_operator_that_xla_lacks_is_named(cli):
    function = tf.function(lambda x: tf.abs(tf.strings.to_number(tf.as_string(-x))))
    graph = function.get_concrete_function(tf.TensorSpec([2])).graph.as_graph_def()
    Path("model.pbtxt").write_text(str(graph))
    cli("model_check", "model.path=model.pbtxt", "out.json=out.json")
    statuses = {row["operator"]: row["status"] for row in read("out.json")["operators"]}
    assert (statuses["AsString"], statuses["Abs"]) == ("unsupported", "supported")
    assert (read("out.json")["share"], len(read("out.json")["partitions"])) == (0.5, 2)


@pytest.mark.parametrize(
    "keys",
    [
        ("model.pt2", "backend.options.level=aot_eager", "model.sizes={input:[3,3,32,32]}"),
        ("traced.pt",),
        ("saved",),
        ("frozen.pb",),
        ("model.tflite", "backend.type=tvm"),
    ],
    ids=lambda keys: keys[0],
)
def test_file_is_judged_against_its_framework(cli, files, keys):
    done = cli("model_exec", f"model.path={files[keys[0]][0]}", "mgen.seed=0", *keys[1:])
    assert (done.code, "agrees with eager execution" in done.out) == (0, True), done


class Branching(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = torch.nn.functional.relu(x)
        return torch.sin(x)


def test_branches_of_a_script_are_expanded_on_request():
    torch.jit.script(Branching()).save("model.pt")
    outer = {"aten::sum": 1, "aten::gt": 1, "prim::If": 1, "aten::sin": 1}
    assert counted(read_inventory(Path("model.pt"))) == outer
    assert counted(read_inventory(Path("model.pt"), expand=True))["aten::relu"] == 1


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("touched").absolute(),)


@pytest.mark.parametrize("name", FILES[:2])
def test_no_pickle_in_an_archive_is_run(cli, files, name):
    with zipfile.ZipFile(files[name][0]) as old, zipfile.ZipFile(name, "w") as new:
        for member in old.namelist():
            is_pickle = member.endswith((".pkl", ".pt"))
            new.writestr(member, pickle.dumps(Touching()) if is_pickle else old.read(member))
    cli("model_check", f"model.path={name}", "backend.type=torch_eager")
    assert not Path("touched").exists()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("command", ["model_check", "model_exec"])
def test_truncated_file_is_refused(cli, files, name, command):
    source = files[name][0] / "saved_model.pb" if name == "saved" else files[name][0]
    Path(source.name).write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    done = cli(command, f"model.path={source.name}")
    assert done.code == 2 and ("truncated" in done.err or "is not a whole" in done.err), done


def test_wrong_format_is_named(cli, files):
    torch.save({"w": torch.ones(2)}, "weights.pt")
    assert "has no graph" in cli("model_check", "model.path=weights.pt").err
    Path("model.tflite").write_bytes(files["frozen.pb"][0].read_bytes())
    assert "not the TFLite file" in cli("model_check", "model.path=model.tflite").err
    done = cli("model_exec", f"model.path={files['model.tflite'][0]}", "backend.type=xla")
    assert (done.code, "is for tflite, tvm" in done.err) == (2, True)


def test_inputs_of_the_wrong_shape_are_named(cli, files):
    np.savez("inputs.npz", input=np.zeros((2, 3, 8, 8), np.float32))
    keys = f"model.path={files['model.pt2'][0]}", "backend.type=torch_eager"
    done = cli("model_exec", *keys, "cmp.raw_input=inputs.npz")
    assert (done.code, "but the model takes float32 [" in done.err) == (2, True)


def test_inputs_that_the_framework_refuses_are_no_compiler_bug(cli):
    torch.jit.script(torch.nn.Linear(3, 2)).save("model.pt")
    assert "does not state the shape" in cli("model_exec", "model.path=model.pt").err
    done = cli("model_exec", "model.path=model.pt", "model.sizes={input:[2,4]}")
    assert (done.code, "fails with no compiler too" in done.err) == (2, True), done


def test_resnet_converts_from_pytorch_to_onnx_and_on_to_both_frameworks(cli, files):
    done = cli("model_convert", f"model.path={files['traced.pt'][0]}", "convert.to=onnx")
    assert (done.code, "outputs agree" in done.out) == (0, True), done
    Path("neuri_converted/model.onnx").rename("resnet.onnx")
    for target, native in (("torch", "model.pth"), ("tensorflow", "saved_model")):
        done = cli(
            "model_convert", "model.path=resnet.onnx", f"convert.to={target}", "convert.save=out"
        )
        assert (done.code, "agree with the original" in done.out) == (0, True), done
        assert Path("out", native).exists()


@pytest.mark.parametrize("name", ["model.pt2", "traced.pt", "saved"])
def test_traced_model_lends_its_operators(cli, files, name):
    keys = "fuzz.max_tests=60", "mgen.motifs=false", "fuzz.seed=0", "fuzz.reduce=false"
    assert cli("fuzz", f"mgen.from_model={files[name][0]}", *keys).code == 0
    ops = Counter(read("fuzz_report/summary.json")["ops"])
    assert {"Conv", "Relu"} <= dict(ops.most_common(6)).keys()
