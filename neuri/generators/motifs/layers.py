"""Motifs for whole layers, as exporters write them. They are larger than the usual graph.

Each makes its own inputs, and takes only the dtype from `x`. The macros are in `library.py`.
"""

from neuri.abstract.dtypes import F32
from neuri.generators.motifs.library import Motif

_SIZES = (
    "batch = one_of(1, 2, 3); length = one_of(1, 2, 3, 5, 8); heads = one_of(1, 2, 3)\n"
    "width = one_of(2, 4, 4, 8); hidden = heads * width; axes = (-1,)\n"
)
_HIDDEN = "x = input((batch, length, hidden))\n"
# The attention of BERT, on the normalised tensor `n`.
_ENCODER = """\
q = Transpose(Heads(Linear(n)), perm=(0, 2, 1, 3))
k = Transpose(Heads(Linear(n)), perm=(0, 2, 3, 1))
v = Transpose(Heads(Linear(n)), perm=(0, 2, 1, 3))
m = Unsqueeze(Unsqueeze(input((batch, length), 0, 1, one_of(i64, i32)), axes=(1,)), axes=(2,))
m = Mul(Sub(1, Cast(m, to=n.dtype)), -10000)
p = Softmax(Add(Div(MatMul(q, k), width ** 0.5), m), axis=3)
Add(Linear(Merged(MatMul(p, v))), n)
"""
_EMBEDDINGS = """\
ids = input((batch, length), 0, 10, one_of(i64, i64, i32)); words = Gather(const((11, hidden)), ids)
at = Unsqueeze(Range(start=0, limit=Gather(Shape(ids), ints(0, 1)), delta=1), axes=(0,))
places = Gather(const((16, hidden)), Expand(at, shape=Shape(ids)))
kinds = Gather(const((2, hidden)), input((batch, length), 0, 1, i64))
n = Norm(one_of(Add(Add(words, places), kinds), Add(words, places)))
"""
# Grouped queries with rotary positions, a cache of earlier keys and values, and a causal mask.
_DECODER = """\
past = one_of(1, 2, 4); total = past + length
cos = const((length, width), -1, 1); sin = const((length, width), -1, 1)
q = Rotated(Transpose(Heads(MatMul(x, const((hidden, hidden), -1, 1))), perm=(0, 2, 1, 3)))
k = Cached(Rotated(Unsqueeze(MatMul(x, const((hidden, width), -1, 1)), axes=(1,))))
v = Cached(Unsqueeze(MatMul(x, const((hidden, width), -1, 1)), axes=(1,)))
s = Mul(MatMul(q, Transpose(k, perm=(0, 1, 3, 2))), width ** -0.5)
s = one_of(Where(causal(length, total), s, -10000), Add(s, input((batch, 1, length, total))))
Add(MatMul(Merged(MatMul(Softmax(s, axis=-1), v)), const((hidden, hidden), -1, 1)), x)
"""
_FEED_FORWARD = """\
n = Norm(x); h = Add(MatMul(n, const((hidden, 2 * hidden), -1, 1)), const((2 * hidden,)))
h = Mul(Mul(h, Add(Erf(Div(h, 1.4142135)), 1)), 0.5)
w = const((2 * hidden, hidden), -1, 1, one_of(f32, f16))
Norm(Add(Add(Cast(MatMul(Cast(h, to=w.dtype), w), to=f32), const((hidden,))), n))
"""
_RESIDUAL = """\
scale = const((), 0.03, 0.2); zero = const((), 0, 9, one_of(i8, u8))
x = Dq(Q(input((batch, hidden, length, width))))
c = Conv(x, Dq(const((hidden, hidden, 3, 3), 0, 9, zero.dtype)), pads=(1, 1, 1, 1))
c = Dq(Q(Add(Dq(Q(Relu(c))), x)))
Dq(Q(MaxPool|AveragePool|GlobalAveragePool|Concat|Sigmoid(c, ...)))
"""


def _layer(name: str, text: str, opsets: tuple[int, ...] = ()) -> Motif:
    return Motif(name, _SIZES + text, dtypes=(F32,), is_large=True, opsets=opsets)


# ONNX Runtime matches BERT's attention only in these.
_OF_BERT = (11, 12)
LAYERS = (
    _layer("AttentionFusion", f"{_HIDDEN}n = Norm(x)\n{_ENCODER}", _OF_BERT),
    _layer("EmbedLayerNormFusion", _EMBEDDINGS + _ENCODER, _OF_BERT),
    _layer("Decoder", _HIDDEN + _DECODER),
    _layer("FeedForward", _HIDDEN + _FEED_FORWARD),
    _layer("QuantisedResidual", _RESIDUAL),
)
