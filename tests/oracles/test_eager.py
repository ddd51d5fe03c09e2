import numpy as np
import pytest

from neuri.abstract.outputs import OutputKind
from neuri.abstract.program_result import REFERENCE, CallResult, ProgramResult, Variant
from neuri.backends.torch_programs.harness import run_program
from neuri.oracles.eager_compare import first_difference
from neuri.oracles.verdict import Aspect

torch = pytest.importorskip("torch")
F, T = torch.nn.functional, torch.tensor


def judge(fn, compiled, inputs):
    """Judge `compiled` as if a compiler had made it from `fn`."""

    def rerun(variant):
        try:
            return run_program(fn, inputs, variant)
        except RuntimeError:
            return None

    return first_difference(run_program(compiled, inputs), rerun(REFERENCE), rerun)


def floats():
    return torch.randn(4, 6)


def tracked():
    return floats().requires_grad_()


def audited(fn):
    return run_program(fn, lambda: torch.arange(6.0), REFERENCE)


def output(fn, inputs, **variant):
    return run_program(fn, inputs, Variant(**variant)).calls[0].outputs[0]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: torch.linspace(-2, 1, 50, dtype=torch.uint8), "out of range"),
        (lambda x: torch.logspace(1, x[5], 3, dtype=torch.int8), "out of range"),
        (lambda x: (x - 2.5).unfold(0, 3, 1).relu_(), "internal overlap"),
        (lambda x: x.expand(2, 6).fill_(1), "internal overlap"),
        (lambda x: x.expand(2, 6)[0].add_(1), "internal overlap"),
        (lambda x: x[:4:2].add_(x[2::2]), "another operand"),
        (lambda x: F.batch_norm(torch.ones(2, 6), x, x + 1, x, training=True), "another operand"),
        (lambda x: torch.neg(x, out=torch.zeros(2)), "resizes"),
        (lambda x: torch.kron(x, x, out=torch.zeros(2)), "resizes"),
        (lambda x: (x - 1).to(torch.uint8), "out of range"),
        (lambda x: x.long().copy_(x / x), "NaN"),
        (lambda x: x.char() << 8, "shifts"),
        (lambda x: 7 // x.long(), "by zero"),
        (lambda x: T([-(2**63)]) % T([-1]), "lowest integer"),
        (lambda x: x.long() ** -x.long(), "negative power"),
        (lambda x: x.scatter(0, T([1, 1]), x), "duplicate"),
        (lambda x: x.index_put((T([5, -1]),), x[:2]), "duplicate"),
        (lambda x: x.index_copy(0, T([1, 1]), x[:2]), "duplicate"),
        (lambda x: x.put(T([1, 1]), x[:2]), "duplicate"),
        (lambda x: F.max_unpool1d(x[None, :2], T([[1, 1]]), 2), "duplicate"),
        (lambda x: x[:, None][:, :0][T([9])], "index out of range"),
        (
            lambda x: torch.grid_sampler(x.view(1, 1, 2, 3), 1 / x.view(1, 1, 3, 2), 0, 0, False),
            "finite",
        ),
        (lambda x: x[:3].as_strided((3,), (2,)), "own elements"),
        (lambda x: torch.searchsorted(-x, x), "not sorted"),
        (
            lambda x: torch.native_batch_norm(
                x.view(2, 3), x[:1], None, None, None, True, 0.5, 0.1
            ),
            "number of channels",
        ),
        (lambda x: torch.native_batch_norm(x[None], x, x, None, None, True, 0.5, 1), "one value"),
        (lambda x: torch.softmax(x.clone().requires_grad_(), 0, out=x), "requires a gradient"),
        (lambda x: torch.native_group_norm(x, None, None, 1, 6, 1, 1, 0.1), "sizes that its input"),
        (lambda x: torch.ops.aten.native_dropout_backward(x, x, 1.0), "not of bools"),
        (lambda x: F.max_pool2d(x.view(1, 6, 1), (1, 2), 1, (0, 1), (1, 2)), "only padding"),
        (
            lambda x: torch.grid_sampler(x.view(1, 1, 2, 3), x.view(1, 1, 3, 2), 2, -1, False),
            "padding_mode",
        ),
    ],
)
def test_the_audit_finds_undefined_behaviour(fn, reason):
    assert reason in audited(fn).undefined


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + torch.rand_like(x),
        lambda x: torch.rand(2, generator=torch.Generator()),
        lambda x: torch.empty_like(x) + x,
        lambda x: x.new_empty(6).index_fill_(0, T([0]), 1),
        lambda x: x.clone().copy_(torch.empty(6)),
        lambda x: x.clone().resize_(8),
    ],
)
def test_only_dtypes_are_judged_after_randomness_or_uninitialised_memory(fn):
    assert audited(fn).nondeterministic
    assert judge(fn, lambda x: torch.full_like(fn(x), 9), lambda: torch.arange(6.0)) is None
    assert judge(fn, lambda x: fn(x).double(), lambda: torch.arange(6.0)).aspect is Aspect.DTYPE


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.unfold(0, 2, 4).mul_(-3.0),
        lambda x: x[::2].add_(x[1::2]),
        lambda x: x.mul_(x),
        lambda x: x.add_(x.flip(0)),
        lambda x: torch.neg(x, out=torch.empty(6)),
        lambda x: torch.neg(x, out=torch.empty(0)),
        lambda x: (x - 0.5).to(torch.uint8),
        lambda x: x.index_put((T([1, 1]),), x[:2], accumulate=True),
        lambda x: x.scatter(0, T([1, 1]), torch.ones(2)),
        lambda x: F.pad(x.view(1, 1, 2, 3), (1, 1, 1, 1), "circular"),
        lambda x: F.dropout(x, training=False),
        lambda x: torch.linalg.pinv(torch.complex(x, x * x).view(2, 3)),
    ],
)
def test_the_audit_leaves_defined_programs_as_they_are(fn):
    result = audited(fn)
    assert (result.undefined, result.nondeterministic) == ("", "")
    plain = run_program(fn, lambda: torch.arange(6.0))
    assert first_difference(plain, result, lambda variant: None) is None


def test_an_invalid_call_raises_its_own_error():
    with pytest.raises(IndexError, match="Dimension out of range"):
        audited(lambda x: x.gather(3, T([0])))


def test_a_call_records_numbers_writes_and_aliases():
    def fn(x, k):
        return {"a": x.add_(k)[1:], "b": (None, k, x.bfloat16(), (x * 1j).conj(), x.to_sparse())}

    first, second = run_program(fn, lambda: [(x := torch.ones(2), 1), (x, 2)]).calls
    assert [call.inputs_after[0].tolist() for call in (first, second)] == [[2, 2], [4, 4]]
    _, number, half, conjugate, dense = first.outputs
    assert (number.shape, half.dtype.names, conjugate[0]) == ((), ("bfloat16",), -2j)
    assert dense.tolist() == [2, 2]
    assert first.aliases == {(0, 0)}


def test_a_module_has_gradients_and_keeps_its_state():
    module = torch.nn.BatchNorm1d(6)
    assert list(run_program(module, tracked, Variant(noise=1)).calls[0].gradients) == [0, 1, 2]
    assert not run_program(module, floats).calls[0].gradients
    assert not module.running_mean.any()


def test_the_contiguous_variant_keeps_strides():
    assert output(lambda x: x.t().exp().stride(0), floats, contiguous=True) == 1


def test_the_float64_variant_keeps_writes_and_skips_narrow_casts():
    def fn(x):
        x.float()[1:].add_(1e-10)
        return x.half() + torch.full((2,), 0.1)

    assert output(fn, lambda: torch.ones(2), float64=True).tolist() == [1.1, 1 + 1e-10 + 0.1]


def test_noise_is_small_opposite_and_equal_on_equal_values():
    exact, up, down = (output(torch.exp, lambda: T([1.0, 1, 2]), noise=n) for n in (0, 1, -1))
    assert up[0] == up[1] != exact[0]
    np.testing.assert_array_equal(up - exact, exact - down)
    np.testing.assert_allclose(up, exact, rtol=1e-6)


def leaf(*values):
    return T(values, requires_grad=True)


def image(dtype):
    return (torch.arange(16) % 9 + 1).reshape(2, 2, 2, 2).to(dtype)


def enlarged(x):
    return F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True)


def empty_loss(x):
    """Eager mode's kernel leaves this result unwritten."""
    return F.multilabel_margin_loss(x, x.long())


def centred(x):
    return (x - x.sum(1, keepdim=True) * (1 / 7)) * 1e-5**-0.5


@pytest.mark.parametrize(
    ("fn", "compiled", "inputs"),
    [
        (lambda x: (x * 900).half() - x * 900, lambda x: x * 0, floats),
        (lambda x: x * 6e4 * 8 / 6e4, lambda x: x * 8, lambda: floats().half()),
        (lambda x: (x + 1e5) - 1e5, lambda x: x + 0, floats),
        (lambda x: x / 3 * 3 == x, lambda x: x != x + 1, floats),
        (lambda x: (x / 49 * 49 - x).nonzero(), lambda x: (x * 0).nonzero(), floats),
        (lambda x: 1 / (x * 0), lambda x: 1 / torch.zeros_like(x), floats),
        (lambda x: F.layer_norm(x, [7]), centred, lambda: (torch.rand(9, 1) * 1e3).repeat(1, 7)),
        (lambda x: (x * 2, x.detach() * 3), lambda x: (x * 2, x * 3), tracked),
        # At a kink, at NaN, beside an infinity, and on integers that hold fractions.
        (lambda x: (x - 2).relu(), lambda x: (x - 2).clamp(min=0), lambda: leaf(1.0, 2.0, 3.0)),
        (torch.relu, lambda x: x.clamp(min=0), lambda: leaf(np.nan, 1.0)),
        (lambda x: x[0] / 2 + x[1] / 2, lambda x: x[0] + (x[1] - x[0]) / 2, lambda: T([np.inf, 1])),
        (enlarged, lambda x: enlarged(x.float()).round().byte(), lambda: image(torch.uint8)),
        (empty_loss, lambda x: x.mean(), lambda: torch.zeros(0, 3)),
    ],
)
def test_rounding_is_excused(fn, compiled, inputs):
    assert judge(fn, compiled, inputs) is None


@pytest.mark.parametrize(
    ("fn", "compiled", "inputs", "kind", "aspect"),
    [
        (lambda x: x.softmax(0), lambda x: x.softmax(1), floats, "RESULT", "VALUES"),
        (torch.exp, lambda x: x.exp() * 1.01, floats, "RESULT", "VALUES"),
        (torch.exp, lambda x: x.exp() * 1.3, lambda: floats().bfloat16(), "RESULT", "VALUES"),
        (torch.log, lambda x: x.log().nan_to_num(), floats, "RESULT", "VALUES"),
        (torch.log, lambda x: x.log() + x * 0 / x, lambda: T([0.0]), "RESULT", "VALUES"),
        (torch.exp, lambda x: -x.exp(), lambda: T([np.inf]), "RESULT", "VALUES"),
        (torch.relu, lambda x: x.clamp(min=0), lambda: leaf(0.0, 1.0), "GRADIENT", "VALUES"),
        (torch.abs, lambda x: x.abs() + 1, lambda: T([1e30, 0.5]), "RESULT", "VALUES"),
        (torch.abs, lambda x: x + 1, lambda: T([2**62]), "RESULT", "VALUES"),
        (torch.argmax, lambda x: T(1), lambda: T([0.3, 0.3]), "RESULT", "VALUES"),
        (lambda x: x * 1j, lambda x: x * -1j, floats, "RESULT", "VALUES"),
        (torch.neg, lambda x: -x.double(), floats, "RESULT", "DTYPE"),
        (torch.neg, lambda x: -x[1:], floats, "RESULT", "SHAPE"),
        (torch.neg, lambda x: (-x, x), floats, "RESULT", "SHAPE"),
        (lambda x: x * 1, lambda x: x, floats, "RESULT", "ALIASING"),
        (torch.neg, lambda x: x.neg_().clone(), floats, "INPUT_AFTER", "VALUES"),
        (lambda x: x * x, lambda x: x * x.detach(), tracked, "GRADIENT", "VALUES"),
    ],
)
def test_a_wrong_answer_is_found(fn, compiled, inputs, kind, aspect):
    found = judge(fn, compiled, inputs)
    assert (found.kind, found.aspect) == (OutputKind[kind], Aspect[aspect])


def result(*values):
    return ProgramResult([CallResult([np.float32(values)], None, {}, None)])


def test_reruns_that_raise_excuse_nothing():
    found = first_difference(result(1, 3), result(1, 4), lambda variant: None)
    assert found.text == "at index [1] is 3.0, expected 4.0; 1 of 2 elements are off"


def test_eager_mode_is_blamed_where_strides_change_its_answer():
    def rerun(variant):
        return result(3) if variant == Variant() else None

    assert first_difference(result(3), result(4), rerun) is None


def test_a_match_needs_no_rerun():
    assert first_difference(result(np.nan, -0.0, 1), result(np.nan, 0, 1.0001), pytest.fail) is None


def test_a_really_compiled_program_passes():
    def fn(x):
        return F.layer_norm(x.t(), [4]).sin(), x[0], x.argmax()

    assert judge(fn, torch.compile(fn, backend="aot_eager_decomp_partition"), tracked) is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_may_be_finite_where_eager_mode_overflows_to_nan(dtype):
    def inputs():
        return T([1000.0, 1.0], dtype=getattr(torch, dtype), requires_grad=True)

    assert judge(lambda x: 1 / (1 + x.exp()), lambda x: (-x).sigmoid(), inputs) is None


def test_the_decomposed_variant_runs_decompositions_in_place_of_kernels(monkeypatch):
    from torch._inductor.decomposition import select_decomp_table

    assert output(F.silu, floats, decomposed=True) == pytest.approx(output(F.silu, floats), 1e-5)
    monkeypatch.setitem(select_decomp_table(), torch.ops.aten.silu.default, torch.ones_like)
    assert (output(F.silu, floats, decomposed=True) == 1).all()


def test_the_audit_sees_the_backward_pass():
    def fn(x):
        y = x * 2
        y.register_hook(lambda gradient: (gradient / 0).long().float())
        return y

    assert "casts" in run_program(fn, tracked, REFERENCE).undefined


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_either_gradient_is_right_where_two_scores_differ_by_the_margin(dtype):
    def scores():
        return (torch.arange(1.0, 300.0, dtype=dtype)[:, None] + T([1, 0])).requires_grad_()

    def loss(x):
        return F.multi_margin_loss(x, torch.zeros(len(x), dtype=torch.int64), reduction="none")

    def decomposed(x):
        return (1 - x[:, 0] + x[:, 1]).clamp_min(0) / 2

    assert judge(loss, decomposed, scores) is None
    # Away from the kink, a wrong gradient is still found.
    wrong = judge(lambda x: loss(-x), lambda x: loss(-x.detach()) + 0 * x[:, 0], scores)
    assert wrong.kind is OutputKind.GRADIENT
