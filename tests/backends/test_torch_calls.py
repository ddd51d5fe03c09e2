"""Printing calls of PyTorch, and tracing a function into them."""

import numpy as np
import pytest

from neuri.abstract.expression import is_safe
from neuri.backends.torch_calls import trace
from neuri.backends.torch_calls.replay import replay, starting_tensors
from neuri.backends.torch_calls.tensors import DTYPES, rebuilt, stored, tensors_in

torch = pytest.importorskip("torch")


def grid(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_tensors_survive_being_stored(dtype, shape):
    tensor = grid(*shape).to(getattr(torch, dtype)).t()
    copy = rebuilt(stored(tensor))
    assert (copy.dtype, copy.shape, copy.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


@pytest.mark.parametrize(
    ("source", "function", "expression"),
    [
        ("torch.add(a, b, alpha=2)", "torch.add", "torch.add(_0, _1, alpha=2)"),
        ("torch.mm(a, a)", "torch.mm", "torch.mm(_0, _0)"),
        ("torch.linalg.det(a)", "torch.linalg.det", "torch.linalg.det(_0)"),
        ("F.pad(a, (1, 0))", "torch.nn.functional.pad", None),
        ("F.threshold(a, 1, 2)", "torch.nn.functional.threshold", None),
        ("F.max_pool1d(a, 2)", "torch.nn.functional.max_pool1d", None),
        ("F.logsigmoid(a)", "torch.nn.functional.logsigmoid", None),
        ("torch.ops.aten.neg.default(a)", "torch.ops.aten.neg", "torch.ops.aten.neg(_0)"),
        ("a.view(1, 4)", "torch.Tensor.view", "_0.view(1, 4)"),
        ("a[1:, None, ..., ::2]", "torch.Tensor.__getitem__", "_0[1:, None, ..., ::2]"),
        ("2.0 - a", "torch.Tensor.__rsub__", "2.0 - _0"),
        ("(-2) ** a", "torch.Tensor.__rpow__", "(-2) ** _0"),
        ("a.mT", "torch.Tensor.mT", "_0.mT"),
        ("a.data", "torch.Tensor.detach", "_0.detach()"),
        ("a.__setitem__(0, b[0, 0].item())", "torch.Tensor.__setitem__", "_0[0] = 0.0"),
        ("a.clamp(max=torch.inf)", "torch.Tensor.clamp", "_0.clamp(max=float('inf'))"),
        ("a.to('cpu', torch.int8)", "torch.Tensor.to", "_0.to(dtype=torch.int8)"),
        ("torch.ones(a.shape, device='cpu')", "torch.ones", "torch.ones((2, 2))"),
    ],
)
def test_call_is_printed_as_it_is_written(source, function, expression):
    fn = eval(f"lambda a, b: {source}", {"torch": torch, "F": torch.nn.functional})
    call = trace(fn, (grid(2, 2), grid(2, 2))).calls[-1]
    assert (call.function, call.expression) == (function, expression or call.expression)


def test_every_operator_of_python_is_traced():
    def fn(a, b):
        results = [a + 1, 1 + a, a - b, a * b, a / b, 2 / a, a // b, 7 // a, a % b, 7 % a, a**2]
        results += [a @ b, a & b, 1 | a, a ^ b, a << 1, 9 >> a, -a, +a, ~a, abs(a), a == b, a > 2]
        a += 1
        a **= 2
        a //= b
        a %= 5
        a |= b
        a <<= 1
        return [*results, *a]

    traced = trace(fn, (torch.tensor([1, 2]), torch.tensor([3, 4])))
    assert list(traced.inputs) == ["x0", "x1"]


def test_writes_and_several_results_get_new_names():
    def fn(p, at):
        p.add_(1)
        p[at] = torch.full((p.shape[1],), 2.0)
        values, indices = p.max(0)
        return values, indices, p

    traced = trace(fn, lambda: (grid(2, 3), torch.tensor([1])))
    assert [call[1:] for call in traced.calls] == [
        ("_0.add_(1)", ("x0",), ("v0",)),
        ("torch.full((3,), 2.0)", (), ("v1",)),
        ("_0[_1] = _2", ("v0", "x1", "v1"), ("v2",)),
        ("_0.max(0)", ("v2",), ("v3", "v4")),
    ]
    assert (traced.outputs, traced.arguments) == (("v3", "v4", "v2"), ({},))
    assert traced.inputs["x0"] == stored(grid(2, 3))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (
            lambda: grid(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
            "x0.contiguous(memory_format=torch.channels_last)",
        ),
        (lambda: grid(2, 3).t(), "x0.mT.contiguous().mT"),
        (
            lambda: grid(2, 3, 4).permute(1, 2, 0),
            "x0.permute([2, 0, 1]).contiguous().permute([1, 2, 0])",
        ),
        (lambda: grid(1).expand(4000), "x0[:1].expand(4000)"),
        (lambda: grid(9)[1::2], "c0.as_strided((4,), (2,), 1)"),
        (lambda: grid(3).requires_grad_(), "x0.requires_grad_()"),
        (lambda: (grid(3) * 1j).conj(), "x0.conj()"),
    ],
)
def test_argument_keeps_its_strides_and_gradient(make, text):
    traced, wanted = trace(torch.sin, (make(),)), make()
    assert traced.arguments == ({"x0": text},)
    assert is_safe(text, frozenset({"x0", "c0"}))
    made = starting_tensors(traced, traced.arguments[0])["x0"]
    assert torch.equal(made, wanted)
    assert made.stride() == wanted.stride()


def test_each_call_keeps_its_data_sizes_and_shared_storage():
    def fn(p, q):
        p.sub_(4.0)
        return p * q

    def inputs():
        store, twice = grid(9), grid(2)
        return [(grid(3), -grid(3)), (store[:5], store[3:8]), (twice, twice)]

    traced = trace(fn, inputs)
    assert traced.arguments[-1] == {"x1": "x0"}
    for arguments, args in zip(traced.arguments, inputs(), strict=True):
        assert torch.equal(replay(traced, arguments)[0], fn(*args))


def test_earlier_call_is_left_out_if_the_trace_cannot_run_on_it():
    traced = trace(lambda p: p.view(p.shape[0], 1), [(grid(2),), (grid(3),)])
    assert (traced.arguments, traced.constants) == (({},), {})


def test_parameters_and_buffers_become_inputs():
    def model():
        torch.manual_seed(0)
        nn = torch.nn
        return nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU(True), nn.Linear(3, 2))

    def inputs():
        return [(grid(2, 2, 4),), (grid(3, 2, 4).sin(),)]

    traced, fresh = trace(model(), inputs), model()
    assert len(traced.inputs) == 1 + len(fresh.state_dict())
    for arguments, args in zip(traced.arguments, inputs(), strict=True):
        torch.testing.assert_close(replay(traced, arguments), tensors_in(fresh(*args)))


def under_autocast(p):
    with torch.autocast("cpu"):
        return p @ p


@pytest.mark.parametrize(
    ("fn", "inputs", "reason"),
    [
        (lambda p: p.view(7), (grid(2),), "it raises RuntimeError"),
        (lambda p: p.sum().item(), (grid(2),), "it returns float"),
        (lambda p: p, (grid(2),), "no call"),
        (lambda p: p.to_sparse(), (grid(2),), "cannot be recorded"),
        (torch.neg, (grid(2).to_sparse(),), "sparse"),
        (torch.neg, grid(2), "neither a tuple"),
        (torch.add, [(grid(2), 1), (grid(2), grid(2))], "number of tensors"),
        (under_autocast, (grid(2, 2),), "other results"),
    ],
)
def test_what_cannot_be_traced_says_why(fn, inputs, reason):
    with pytest.raises(ValueError, match=reason):
        trace(fn, inputs)
