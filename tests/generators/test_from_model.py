from pathlib import Path

import numpy as np
import onnx
import pytest

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.formats.onnx.writer import to_onnx
from neuri.generators.model_blocks import model_blocks
from neuri.generators.motifs.from_model import model_motifs
from tests.helpers import generated, parse, read

BLOCK = """(float[B, S, 384] x) => (float[B, S, 384] y)
    <int64[1] last = {-1}, float two = {2}, float tiny = {1e-12}, float root = {1.4142135},
     float one = {1}, float half = {0.5}> {
    m = ReduceMean(x, last)
    d = Sub(x, m)
    p = Pow(d, two)
    v = ReduceMean(p, last)
    e = Add(v, tiny)
    s = Sqrt(e)
    n = Div(d, s)
    g = Mul(n, gamma)
    h = Add(g, beta)
    u = MatMul(h, w)
    q = Div(u, root)
    r = Erf(q)
    a = Add(r, one)
    b = Mul(u, a)
    y = Mul(b, half)
}"""


@pytest.fixture
def block():
    model = parse(BLOCK)
    for name, shape in (("gamma", 384), ("beta", 384), ("w", (384, 384))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    onnx.save(model, "model.onnx")
    return Path("model.onnx")


def test_subgraphs_of_a_model_fire_its_fusions_at_small_sizes(block):
    backend, fired = create(BackendSpec("onnxruntime")), set()
    keys = {
        "max_nodes": 10,
        "motifs": False,
        "include": [n.op_type for n in parse(BLOCK).graph.node],
    }
    for case, *_ in generated(300, model_motifs=model_motifs(block, {}), **keys):
        onnx.checker.check_model(model := to_onnx(case.graph), full_check=True)
        if {tensor.dtype for tensor in case.graph.types.values()} <= {"float32", "int64"}:
            fired.update(name.rstrip("L12") for name in backend.fired(model.SerializeToString()))
    assert {"LayerNormFusion", "GeluFusion"} <= fired


def test_whole_block_keeps_its_heads_and_its_scale_at_small_sizes():
    model = parse(
        """(float[B, S, 384] x) => (float[B, S, 12, 32] y)
        <int64[4] heads = {0, 0, 12, 32}, float root = {5.656854}> {
        w = ConstantOfShape(square) m = MatMul(x, w) r = Reshape(m, heads) y = Div(r, root) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([384, 384]), "square"))
    (((graph, _), last),) = model_blocks(model, 64)
    assert (graph.types[graph.outputs[0]].shape, graph.is_dynamic) == ((2, 3, 3, 4), True)
    assert (graph.constants[graph.nodes[-1].inputs[1]], last) == (2, "Div_3")


def test_campaign_names_the_blocks_that_it_took_and_reaches_their_fusions(cli, block, monkeypatch):
    monkeypatch.setattr("neuri.fuzzer.reach.Sampling.interval", lambda *_: 1)
    keys = ("mgen.motifs=false", "fuzz.seed=0", "fuzz.max_tests=40", "fuzz.reduce_time=1s")
    done = cli("fuzz", f"mgen.from_model={block}", *keys)
    assert "Took 1 block of the model, at small sizes:\n  up to Mul_14: 15 nodes" in done.out
    passes = read("fuzz_report/summary.json")["backends"]["onnxruntime"]["passes"]
    assert min(passes["LayerNormFusion"], passes["GeluFusion"]) > 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("mgen.from_model=none.onnx",), "no model at"),
        (("mgen.method=symbolic",), "needs mgen.method"),
    ],
)
def test_bad_usage(cli, block, keys, message):
    done = cli("model_gen", f"mgen.from_model={block}", *keys)
    assert (done.code, message in done.err) == (2, True)
