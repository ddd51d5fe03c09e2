"""Templates of the patterns that Inductor rewrites, each in the form that it looks for.

`inputs` lists `name:sizes`, where a capital letter is a size that is drawn, digits are a fixed size
and no sizes mean rank 0. A third part gives a dtype, or `index<S` for int64 values below the size
`S`. The other inputs share one drawn dtype, which the body calls `DTYPE`.

`body` holds statements between semicolons. Each assigns to new names, or writes to a tensor.
"""

from typing import NamedTuple


class Motif(NamedTuple):
    inputs: str
    body: str


def _motif(inputs: str, *statements: str) -> Motif:
    return Motif(inputs, "; ".join(statements).replace("F.", "torch.nn.functional."))


_QKV = "q:B,H,S,D k:B,H,S,D v:B,H,S,D"
_SCORES = "kt = k.transpose(-2, -1); s = q @ kt"
_WEIGH = "p = t.softmax(dim=-1); y = p @ v"
# With the heads after the sequence, as a projection leaves them.
_PROJECTED = "a:B,S,H,D b:B,S,H,D c:B,S,H,D"
_HEADS = "q = a.permute(0, 2, 1, 3); k = b.permute(0, 2, 1, 3); v = c.permute(0, 2, 1, 3)"
_LINEAR = "x:M,K w:N,K b:N"

_ATTENTION = {
    "attention_divided": _motif(_QKV, _SCORES, "t = s / 3.0", _WEIGH),
    "attention_multiplied": _motif(_QKV, _SCORES, "t = s * 0.25", _WEIGH),
    "attention_bias": _motif(f"{_QKV} m:B,1,S,S", _SCORES, "u = s / 2.0; t = u + m", _WEIGH),
    "attention_permuted": _motif(_PROJECTED, _HEADS, _SCORES, "t = s / 3.0", _WEIGH),
    "attention_permuted_bias": _motif(
        f"{_PROJECTED} m:B,1,1,S", _HEADS, _SCORES, "u = s / 2.0; t = u + m", _WEIGH
    ),
    "attention_unscaled_bias": _motif(
        f"{_PROJECTED} m:B,1,1,S", _HEADS, _SCORES, "t = s + m", _WEIGH
    ),
    "attention_padding_mask": _motif(
        f"{_PROJECTED} m:B,S:index<2",
        _HEADS,
        _SCORES,
        "u = s / 2.0; e = m == 0; f = e.view(B, 1, 1, S); g = f.expand(B, H, S, S)",
        "low = torch.full((), float('-inf'), dtype=DTYPE); t = u.masked_fill(g, low)",
        _WEIGH,
    ),
    "attention_bmm": _motif(
        "q:B,S,D k:B,S,D v:B,S,D",
        "kt = k.transpose(1, 2); s = torch.bmm(q, kt); p = s.softmax(dim=-1); y = torch.bmm(p, v)",
    ),
    "attention_builtin_mask": _motif(
        f"{_QKV} m:S,S:bool", "y = F.scaled_dot_product_attention(q, k, v, attn_mask=m, scale=0.5)"
    ),
}

_MATMUL = {
    "mm_add": _motif("a:M,K b:K,N c:N", "p = a @ b; y = p + c"),
    "add_mm": _motif("a:M,K b:K,N c:M,N", "p = a @ b; y = c + p"),
    "addmm_pointwise": _motif(
        "a:M,K b:K,N c:N", "p = torch.addmm(c, a, b, beta=2, alpha=3); y = p.relu()"
    ),
    "addmm_outer": _motif("a:M,1 b:1,N c:N", "y = torch.addmm(c, a, b, beta=0, alpha=2)"),
    "addmm_dot": _motif("a:1,K b:K,1 c:1", "y = torch.addmm(c, a, b, beta=2, alpha=3)"),
    "mm_plus_mm": _motif("a:M,K b:K,N c:M,L d:L,N", "p = a @ b; q = c @ d; y = p + q"),
    "bmm_one_batch": _motif("a:1,M,K b:1,K,N", "y = torch.bmm(a, b)"),
    "bmm_dot": _motif("a:B,1,K b:B,K,1", "y = torch.bmm(a, b)"),
    "linear_gelu": _motif(_LINEAR, "p = F.linear(x, w, b); y = F.gelu(p)"),
    "linear_residual": _motif(f"{_LINEAR} r:M,N", "p = F.linear(x, w, b); q = p + r; y = q.relu()"),
    "linears_of_one_input": _motif(
        "x:M,K a:K,N b:K,N c:K,N", "p = x @ a; q = x @ b; r = x @ c; y = torch.cat([p, q, r], 1)"
    ),
    "permute_linear": _motif("x:B,K,M w:N,K b:N", "t = x.permute(0, 2, 1); y = F.linear(t, w, b)"),
    "linear_permute": _motif("x:B,M,K w:N,K b:N", "p = F.linear(x, w, b); y = p.permute(0, 2, 1)"),
    "mm_int8_weight": _motif("x:M,K w:K,N:int8 s:N", "c = w.to(DTYPE); p = x @ c; y = p * s"),
    "conv_batch_norm": _motif(
        "x:B,C,5,6 w:N,C,3,3 b:N m:N v:N",
        "p = F.conv2d(x, w, b); u = v.exp(); q = F.batch_norm(p, m, u); y = q.relu()",
    ),
    "conv_scale_shift": _motif(
        "x:B,C,5,6 w:N,C,3,3 s:N,1,1", "p = F.conv2d(x, w, padding=1); q = p * s; y = q + 2"
    ),
}

_SPLIT_AND_CONCAT = {
    "split_cat": _motif(
        "x:M,9", "a, b, c = x.split([2, 3, 4], 1); z = torch.cat([a, b, c], 1); y = z * 2"
    ),
    "split_cat_some": _motif(
        "x:M,9 e:M,N", "a, b, c = x.split(3, 1); y = torch.cat([e, b, c], 1); z = a + 1"
    ),
    "split_stack": _motif("x:M,6", "a, b, c = x.split(2, 1); y = torch.stack([a, b, c], 1)"),
    "split_squeeze": _motif(
        "x:M,2,N", "a, b = x.split(1, 1); p = a.squeeze(1); q = b.squeeze(1); y = p - q"
    ),
    "split_split": _motif(
        "x:M,8", "a, b = x.split([6, 2], 1); c, d = a.split(3, 1); y = torch.cat([c, d, b], 1)"
    ),
    "split_tanh_cat": _motif(
        "x:M,6", "a, b = x.split(3, 1); p = a.tanh(); q = b.tanh(); y = torch.cat([p, q], 1)"
    ),
    "cat_split": _motif(
        "a:M,2 b:M,3", "z = torch.cat([a, b], 1); p, q = z.split([2, 3], 1); r = p + 1; y = q * 2"
    ),
    "cat_slice_cat": _motif(
        "a:M,5 b:M,N", "z = torch.cat([a, b], 1); s = z[:, :3]; y = torch.cat([z, s], 1)"
    ),
    "cat_view_relu": _motif(
        "a:M,N b:M,K", "z = torch.cat([a, b], 1); f = z.view(-1); y = f.relu()"
    ),
    "cat_with_empty": _motif("a:M,N e:M,0", "z = torch.cat([e, a], 1); y = torch.cat([z, z], 0)"),
    "unbind_stack": _motif("x:M,3,N", "a, b, c = x.unbind(1); y = torch.stack([a, b, c], 1)"),
}

_NO_OPS = {
    "times_ones": _motif("x:M,N", "c = torch.ones_like(x); y = x * c"),
    "plus_zeros": _motif("x:M,N", "c = torch.zeros((M, N), dtype=DTYPE); y = c + x"),
    "minus_zeros": _motif("x:M,N", "c = torch.zeros_like(x); z = x - c; y = z.add_(1)"),
    "over_ones": _motif("x:M,N", "c = torch.ones_like(x); y = x / c"),
    "power_of_one": _motif("x:M,N", "z = x.pow(1); y = z.repeat(1, 1)"),
    "rounded_integers": _motif("x:M,N:int32", "z = x.floor(); y = z.round()"),
    "full_slice": _motif("x:M,N", "z = torch.ops.aten.slice(x, 1, 0, N, 1); y = z + 1"),
    "full_slice_scatter": _motif("x:M,N s:M,N", "y = torch.slice_scatter(x, s, 1, 0, N, 1)"),
    "same_dtype_cast": _motif("x:M,N", "z = x.to(DTYPE, copy=True); y = z.view(DTYPE)"),
    "cast_chain": _motif("x:M,N", "z = x.to(torch.float64); y = z.to(torch.float16)"),
    "cast_and_back": _motif("x:M,N", "z = x.to(torch.bfloat16); u = z.to(DTYPE); y = u - x"),
    "views_cancel": _motif("x:M,N", "z = x.view(-1); u = z.view(M, N); y = u + 1"),
    "permutes_cancel": _motif("x:B,M,N", "z = x.permute(1, 2, 0); u = z.permute(2, 0, 1); y = -u"),
    "zero_pad": _motif("x:M,N", "z = F.pad(x, (0, 0, 0, 0)); y = z.mul_(2)"),
    "clone_then_write": _motif("x:M,N", "z = x.clone(); x.add_(1); y = z * x"),
}

_CONSTANTS = {
    "cumsum_of_full": _motif(
        "x:M,N", "c = torch.full((M, N), 3, dtype=DTYPE); s = c.cumsum(1); y = s + x"
    ),
    "cumsum_of_arange": _motif("x:M,N", "c = torch.arange(N); s = c.cumsum(0); y = x * s"),
    "folded_full": _motif(
        "x:M,N", "c = torch.full((M, N), 3, dtype=DTYPE); d = c * 50; e = d // 7; y = x + e"
    ),
    "times_zeros": _motif("x:M,N", "c = torch.zeros_like(x); z = x * c; y = z + 1"),
    "where_constant": _motif(
        "a:M,N b:M,N", "c = torch.ones((M, N), dtype=torch.bool); y = torch.where(c, a, b)"
    ),
    "where_arange": _motif("x:M,N", "i = torch.arange(N); c = i < 2; y = torch.where(c, x, 0)"),
    "index_by_arange": _motif("x:M,N", "i = torch.arange(M); j = i - 1; y = x[j]"),
    "scatter_on_full": _motif(
        "i:M,1:index<N", "c = torch.full((M, N), 2, dtype=DTYPE); y = c.scatter(1, i, 5)"
    ),
    "softmax_multiplied": _motif("x:M,N", "z = x * 4.0; y = z.softmax(dim=-1)"),
    "softmax_divided": _motif("x:M,N s:M,1", "z = x / s; y = z.log_softmax(dim=1)"),
}

_IN_PLACE = {
    "index_put_copy_back": _motif(
        "x:M,N i:1:index<M s:1,N", "z = x.index_put((i,), s); x.copy_(z)"
    ),
    "index_put_then_write": _motif(
        "x:M,N i:K:index<M s:K,N", "y = x.index_put((i,), s, accumulate=True); x.mul_(2)"
    ),
    "scatter_add_copy_back": _motif(
        "x:M,N i:M,K:index<N s:M,K", "z = x.scatter_add(1, i, s); y = x * 2; x.copy_(z)"
    ),
    "slice_scatter_copy_back": _motif(
        "x:M,6 s:M,2", "z = torch.slice_scatter(x, s, 1, 1, 5, 2); x.copy_(z); y = z + 1"
    ),
    "diagonal_write": _motif("x:N,N", "d = x.diagonal(); d.mul_(3); y = x.sum(0)"),
    "nested_view_write": _motif("x:M,6 s:2", "a = x[:, 1:5]; b = a[0]; b[::2] = s; y = x + 1"),
    "swap": _motif("a:M,N b:M,N", "t = a.clone(); a.copy_(b); b.copy_(t)"),
}

# The fixed sizes are next to multiples of 8 and 16, which are the lanes of a vector.
_LOOPS = {
    "transposed_add": _motif("a:17,33 b:33,17", "t = b.t(); y = a + t"),
    "transposed_sum": _motif("a:B,15,18 b:B,18,15", "t = b.mT; p = a * t; y = p.sum(1)"),
    "pad_then_reduce": _motif("x:M,15", "p = F.pad(x, (1, 1), value=2); y = p.amin(1)"),
    "partial_and_full_reduction": _motif("x:M,17", "y = x.amax(1, keepdim=True); z = x.amax()"),
    "reductions_on_both_axes": _motif("x:17,31", "a = x.abs(); y = a.sum(0); z = a.argmax(1)"),
    "normalise_rows": _motif(
        "x:M,33", "v, m = torch.var_mean(x, 1, keepdim=True); d = x - m; e = v + 1; y = d / e"
    ),
    "mixed_widths": _motif(
        "x:M,35 i:M,35:int8 m:35:bool",
        "p = x * i; w = torch.where(m, p, x); y = w.to(torch.float64)",
    ),
    "reshape_across_transpose": _motif("x:6,17", "t = x.t(); f = t.reshape(3, 34); y = f.flip(1)"),
}

MOTIFS: dict[str, Motif] = (
    _ATTENTION | _MATMUL | _SPLIT_AND_CONCAT | _NO_OPS | _CONSTANTS | _IN_PLACE | _LOOPS
)
