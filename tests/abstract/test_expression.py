"""Expressions admit ordinary calls, and nothing that reaches beyond its tensors."""

import pytest

from neuri.abstract.expression import filled, is_safe

ORDINARY = [
    "torch.add(_0, _1, alpha=2)",
    "torch.isfinite(_0)",
    "torch.nn.functional.pad(_0, (1, 2), mode='reflect')",
    "torch.einsum('...ij,jk->...ik', _0, _1)",
    "torch.norm(_0, float('-inf'))",
    "torch.full((2,), complex(1.0, -2.0), dtype=torch.complex64)",
    "torch._foreach_add_([_0, _1], 2)",
    "torch.ops.aten.slice(_0, 0, 1, 2)",
    "_0.contiguous(memory_format=torch.channels_last)",
    "_0.as_strided((2,), (1,), storage_offset=1).requires_grad_()",
    "_0.type_as(_1).new_zeros(_0.shape[0])",
    "_0.max(0).values.mT",
    "_0[1:, None, ...]",
    "2.0 - _0",
    "_0[_1] = _2",
]
HARMFUL = [
    # Files.
    "torch.save(_0, 'a')",
    "torch.load('a')",
    "torch.from_file('a')",
    "torch.ops.aten.save(_0, 'a')",
    "torch.PyTorchFileWriter('a')",
    "_0.__array__().dump('a')",
    "_0.numpy().tofile('a')",
    "open('a')",
    # Code and modules.
    "__import__('os')",
    "eval('1')",
    "torch.compile(_0)",
    "torch.CompilationUnit('a')",
    "torch.os.getcwd()",
    "torch.nn.functional.torch.seed()",
    "torch.hub",
    "_0.__class__",
    "_0.__reduce_ex__(2)",
    "_0.type('a')",
    "'a'.encode('idna')",
    "(lambda: 1)()",
    "[a for a in _0]",
    "f'{_0}'",
    "torch.add(**_0)",
    # Raw memory.
    "_0.data_ptr()",
    "_0.const_data_ptr()",
    "_0.untyped_storage()",
    "_0.set_(_1)",
    "_0.__setstate__(_1)",
    "_0.new(cdata=1)",
    "_0.share_memory_()",
    "torch.Tensor(cdata=1)",
    "torch.UntypedStorage(8)",
    "torch.sparse_coo_tensor(_0, _1)",
    "torch._unsafe_index(_0, [_1])",
    # Global settings.
    "torch.set_default_dtype(torch.float64)",
    "torch.use_deterministic_algorithms(True)",
    "torch.manual_seed(0)",
    "torch.no_grad().__enter__()",
    "torch.autocast_increment_nesting()",
    "torch.prepare_multiprocessing_environment('a')",
    # Not one expression.
    *("", "_0 = _1", "_0.data = _1", "_0; _1", "_0;", "_0\n_1", "_0 # a", "x", "'_0'", "(" * 3000),
]


def test_ordinary_calls_are_safe():
    assert [text for text in ORDINARY if not is_safe(text)] == []


def test_nothing_else_is():
    assert [text for text in HARMFUL if is_safe(text)] == []


@pytest.mark.parametrize(
    ("text", "safe"),
    [("x0[:1].expand(4)", True), ("x1", False), ("_0", False), ("x0[0] = 1", False)],
)
def test_named_operands_replace_the_numbered_ones(text, safe):
    assert is_safe(text, frozenset({"x0"})) == safe


def test_operands_are_filled_in():
    assert filled("torch.atleast_1d(_1, _0)", ["a", "b"]) == "torch.atleast_1d(b, a)"
