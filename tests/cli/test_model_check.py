import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.networks import LIGHT
from tests.helpers import parse, planted, read

MIXED = """(double[N, 3] x) => (double[N, 3] y) {
    a = Neg(x)
    b = Abs(a)
    t = Tan(b)
    i = Identity(t)
    c = Add(i, a)
    f = Cast<to=1>(c)
    g = Tan(f)
    y = Cast<to=11>(g)
}"""


def check(cli, *keys, path="model.onnx"):
    done = cli("model_check", f"model.path={path}", "out.json=out.json", *keys)
    assert done.code == 0, done
    return read("out.json"), done.out


def counts(report):
    return sum((Counter({row["operator"]: row["count"]}) for row in report["operators"]), Counter())


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_real_network_is_counted_and_supported(cli, path):
    report, _ = check(cli, path=path)
    assert counts(report) == Counter(node.op_type for node in onnx.load(path).graph.node)
    assert (report["share"], len(report["partitions"]), len(report["inputs"])) == (1, 1, 1)


def test_gap_is_explained_and_splits_the_partitions(cli):
    onnx.save(parse(MIXED), "model.onnx")
    report, out = check(cli, "check.names=true")
    rows = {(row["operator"], *row["dtypes"]): row for row in report["operators"]}
    assert rows["Tan", "float32"]["status"] == "supported"
    assert "Could not find an implementation for Tan" in rows["Tan", "float64"]["reason"]
    assert (rows["Identity", "float64"]["status"], report["share"]) == ("no-op", 6 / 7)
    # Add reads Neg, but joining them would put Tan both after and before the group.
    assert report["partitions"] == [["Add_4", "Cast_5", "Tan_6", "Cast_7"], ["Neg_0", "Abs_1"]]
    assert "x: float64 [N, 3]" in out and "N: size 1" in out and "Tan_2" in out


def test_answers_are_cached_and_a_crash_is_not_support(cli):
    onnx.save(parse(MIXED), "model.onnx")
    report, _ = check(cli, *planted("segfault", "Abs"))
    assert [row["status"] for row in report["operators"] if row["operator"] == "Abs"] == ["fails"]
    (cache,) = Path(os.environ["XDG_CACHE_HOME"]).glob("neuri/planted*")
    cache.write_text(cache.read_text().replace("SIGSEGV", "from the cache"))
    assert "from the cache" in check(cli, *planted("segfault", "Abs"))[1]


def test_shape_arithmetic_counts_as_constant_for_tvm(cli):
    text = """(float[N, 6] x) => (float[N, 6] y, float[] d) {
        s = Shape(x)
        y = Reshape(x, s)
        d = Det(x)
    }"""
    onnx.save(parse(text), "model.onnx")
    report, _ = check(cli, "backend.type=tvm", "model.sizes={N:6}")
    statuses = {row["operator"]: row["status"] for row in report["operators"]}
    assert statuses == {"Shape": "supported", "Reshape": "supported", "Det": "unsupported"}


def test_subgraphs_and_functions_are_expanded_on_request(cli):
    Path("model.onnxtxt").write_text("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        test (float[3] x, bool c) => (float[3] y) {
            t = own.Twice(x)
            y = If(c) <then_branch = a () => (float[3] p) { p = Sin(t) },
                       else_branch = b () => (float[3] q) { q = Sin(x) }>
        }
        <domain: "own", opset_import: ["": 21]>
        Twice (u) => (w) { v = Neg(u) w = Neg(v) }""")
    assert counts(check(cli, path="model.onnxtxt")[0]) == {"own.Twice": 1, "If": 1}
    report, _ = check(cli, "check.expand=true", path="model.onnxtxt")
    assert (counts(report), report["share"]) == ({"Neg": 2, "If": 1, "Sin": 2}, 1)


def test_external_data_is_read_only_to_run(cli):
    model = parse("(float[99] x) => (float[99] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(99, np.float32), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert cli("model_exec", "model.path=model.onnx").code == 0
    Path("w.bin").unlink()
    assert check(cli)[0]["share"] == 1
    done = cli("model_exec", "model.path=model.onnx")
    assert (done.code, "w.bin" in done.err) == (2, True)


def test_truncated_model_is_refused(cli):
    content = (LIGHT / "light_squeezenet.onnx").read_bytes()
    for size in (0, 2, len(content) // 2):
        Path("model.onnx").write_bytes(content[:size])
        done = cli("model_check", "model.path=model.onnx")
        assert (done.code, "truncated" in done.err) == (2, True)


@pytest.mark.parametrize("command", ["model_check", "model_exec"])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ("{n:2}", "did you mean 'N'"),
        ("{x:[2,4]}", "x is float64 [N, 3], and cannot be [2, 4]"),
        ("{x:2}", "takes a list"),
        ("{N:two}", "must be a size"),
    ],
)
def test_wrong_sizes_are_named(cli, command, sizes, message):
    onnx.save(parse(MIXED), "model.onnx")
    done = cli(command, "model.path=model.onnx", f"model.sizes={sizes}")
    assert (done.code, message in done.err) == (2, True), done
