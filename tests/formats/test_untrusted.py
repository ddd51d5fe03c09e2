"""Files from other people: nothing outside their folder is read, and limits refuse quickly."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from neuri.errors import UsageError
from neuri.formats.inventory import read_inventory
from neuri.formats.model_file import open_model
from neuri.formats.onnx.reader import load_onnx
from neuri.formats.storage.graph_json import load_graph, to_json
from neuri.formats.storage.oracle_file import load_inputs, load_oracle
from neuri.report.known_bugs import read_known
from neuri.util import limits
from neuri.util.limits import TooLarge
from tests.helpers import case_of, parse, saved

NEG = "(float[2] x) => (float[2] y) { y = Neg(x) }"


def with_data_at(location):
    model = parse("(float[2] x) => (float[2] y) <float[2] w = {0, 0}> { y = Add(x, w) }")
    (tensor,) = model.graph.initializer
    tensor.ClearField("float_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    Path("theirs").mkdir(exist_ok=True)
    (path := Path("theirs/model.onnx")).write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("read", [load_onnx, read_inventory])
@pytest.mark.parametrize("location", ["../secret", "{here}/secret", "link", "up/secret", "pipe"])
def test_external_data_stays_in_the_models_folder(read, location):
    Path("secret").write_bytes(bytes(8))
    path = with_data_at(location.format(here=Path.cwd()))
    Path("theirs/link").symlink_to("../secret")
    Path("theirs/up").symlink_to("..")
    os.mkfifo("theirs/pipe")
    with pytest.raises(UsageError, match=r"not in its folder|out of its folder|not a plain file"):
        read(path)


@pytest.mark.parametrize("name", ["graph.json", "oracle.pkl"])
@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_link_or_pipe_in_a_models_folder_is_not_read(cli, name, kind):
    key, path = saved("theirs", case_of(NEG, x=[1, 2])), Path("theirs", name)
    path.rename(name)
    os.mkfifo(path) if kind == "pipe" else path.symlink_to(f"../{name}")
    done = cli("model_exec", key)
    assert (done.code, name in done.err) == (2, True)


def test_link_that_the_user_names_is_followed():
    saved("mine", case_of(NEG, x=[1, 2]))
    Path("link").symlink_to("mine")
    assert open_model(Path("link")).graph.outputs == ("y",)


def test_python_beside_a_graph_runs_only_when_it_is_named(cli):
    key = saved("theirs", case_of(NEG, x=[1, 2]), "torch_eager")
    with Path("theirs/model.py").open("a") as file:
        file.write(f"\nopen({str(Path('touched').absolute())!r}, 'w')\n")
    assert cli("model_exec", key, "backend.type=torch_eager").code == 0
    assert not Path("touched").exists()
    assert cli("model_exec", f"{key}/model.py", "backend.type=torch_eager").code == 0
    assert Path("touched").exists()


def graph_with(**changes):
    document = to_json(case_of(NEG, x=[1, 2]).graph) | changes
    (path := Path("graph.json")).write_text(json.dumps(document))
    return path


def typed(*shapes):
    names = ["x", "y", *map(str, range(len(shapes)))]
    return {n: {"dtype": "float32", "shape": s} for n, s in zip(names, shapes, strict=False)}


def nested_body(depth):
    statement = {"op": "core.If", "operands": [], "results": [], "attrs": {}}
    for _ in range(depth):
        body = {"inputs": [], "captured": [], "outputs": [], "statements": [statement]}
        statement = statement | {"attrs": {"then_branch": body}}
    return statement | {"inputs": [], "outputs": []}


@pytest.mark.parametrize(
    ("changes", "unit"),
    [
        ({"nodes": [0] * (limits.NODES + 1)}, "nodes"),
        ({"types": typed([1 << 20, 1 << 20])}, "elements"),
        ({"types": typed([0, 1 << 40])}, "elements"),
        ({"types": typed([1] * 65)}, "dimensions"),
        ({"types": typed(*[[limits.ELEMENTS]] * 5)}, "elements in all"),
        ({"nodes": [nested_body(limits.BODY_DEPTH + 1)]}, "levels of nesting"),
    ],
)
def test_graph_past_a_limit_is_refused(changes, unit):
    with pytest.raises(TooLarge, match=rf"graph\.json.*limit of [\d,]+ {unit}$"):
        load_graph(graph_with(**changes))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("graph.json", load_graph),
        ("model.onnx", load_onnx),
        ("oracle.pkl", load_oracle),
        ("known.yaml", read_known),
    ],
)
def test_huge_file_is_refused_by_its_size(name, read):
    with open(name, "wb") as file:
        file.truncate(limits.MODEL_BYTES + 1)
    with pytest.raises(TooLarge, match="bytes"):
        read(Path(name))


_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("graph.json", "[" * 200_000, load_graph),
        ("graph.yaml", "[" * 900 + "]" * 900, load_graph),
        ("graph.yaml", _ALIASES, load_graph),
        ("known.yaml", _ALIASES, read_known),
        ("model.onnxtxt", "g () => () {" + "y = If <then_branch = g () => () {" * 9000, load_onnx),
    ],
    ids=["json", "yaml", "aliases", "known bugs", "onnx text"],
)
def test_deep_or_self_multiplying_text_is_refused(name, text, read):
    Path(name).write_text(text)
    with pytest.raises(TooLarge):
        read(Path(name))


def test_yaml_builds_no_object():
    Path("graph.yaml").write_text("!!python/object/apply:os.mkdir [touched]")
    with pytest.raises(UsageError, match="not valid YAML"):
        load_graph(Path("graph.yaml"))
    assert not Path("touched").exists()


@pytest.mark.parametrize("read", [load_onnx, lambda path: read_inventory(path, expand=True)])
@pytest.mark.parametrize(("calls", "last"), [(2, "Neg"), (1, "f0")], ids=["doubling", "endless"])
def test_functions_count_as_what_they_expand_to(read, calls, last):
    model = parse(NEG)
    model.graph.node[0].op_type, model.graph.node[0].domain = "f0", "local"
    model.opset_import.add(domain="local", version=1)
    for level in range(20):
        callee = f"f{level + 1}" if level < 19 else last
        body = [helper.make_node(callee, ["x"], [f"y{n}"], domain="local") for n in range(calls)]
        model.functions.append(helper.make_function("local", f"f{level}", ["x"], ["y0"], body, []))
    onnx.save(model, "model.onnx")
    with pytest.raises(TooLarge):
        read(Path("model.onnx"))


@pytest.mark.parametrize(
    "text",
    [
        "(float[1048576,1048576] x) => (float[1048576,1048576] y) { y = Neg(x) }",
        "(float[1] x) => (float[?,?] y) <int64[2] s = {1048576, 1048576}> { y = Expand(x, s) }",
    ],
    ids=["input", "result"],
)
def test_small_model_of_huge_tensors_is_no_compiler_bug(cli, text):
    onnx.save(parse(text), "model.onnx")
    done = cli("model_exec", "model.path=model.onnx")
    assert (done.code, "limit of 268,435,456 elements" in done.err) == (2, True)


def shared_tuples():
    key = ()
    for _ in range(60):
        key = (key, key)
    return pickle.dumps([key], 2)


@pytest.mark.parametrize(
    "content",
    [shared_tuples(), b"\x80\x02Nr\xff\xff\xff\x7f.", b"\x80\x04\x8e" + b"\xff" * 7 + b"\x00"],
    ids=["shared tuples", "memo", "length"],
)
def test_pickle_that_costs_more_than_its_size_is_refused(content):
    Path("oracle.pkl").write_bytes(content)
    with pytest.raises(UsageError, match="not a plain pickle"):
        load_oracle(Path("oracle.pkl"))


def test_archive_is_held_to_its_unpacked_size(monkeypatch):
    monkeypatch.setattr(limits, "MODEL_BYTES", 100_000)
    np.savez_compressed("inputs.npz", x=np.zeros(100_000))
    with pytest.raises(TooLarge, match="unpacked"):
        load_inputs(Path("inputs.npz"))


def test_array_that_claims_more_than_its_archive_holds_is_refused():
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
    with zipfile.ZipFile("inputs.npz", "w") as archive:
        archive.writestr("x.npy", content.getvalue())
    with pytest.raises(UsageError, match=r"cannot read inputs\.npz"):
        load_inputs(Path("inputs.npz"))
