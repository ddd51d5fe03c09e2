"""Every record, written in each framework and run with no compiler, against the reference."""

from dataclasses import replace
from itertools import islice

import pytest

from neuri import ops
from neuri.abstract.dtypes import F32
from neuri.abstract.graph import Case, Idiom
from neuri.formats.base import WriteOptions
from neuri.formats.python.torch_writer import to_torch
from neuri.formats.registry import get_format
from neuri.ops import CATALOGUE
from neuri.oracles.verdict import Verdict
from tests.helpers import examined
from tests.ops.test_records import samples

LOWERED = [(op, framework) for op in CATALOGUE.values() for framework in op.lowerings]
# Where PyTorch has a form of these, it is tested as recorded calls.
ONNX_ALONE = (
    ops.attention,
    ops.bits,
    ops.data_dependent,
    ops.fourier,
    ops.label_encoder,
    ops.language_layers,
    ops.losses,
    ops.microsoft_attention,
    ops.microsoft_layers,
    ops.quantized_products,
    ops.recurrent,
    ops.sampling,
    ops.scan,
    ops.sequences,
    ops.unfolding,
)
IN_TORCH = [op for op, framework in LOWERED if framework == "torch"]


def some(op, dtypes, each, framework):
    """Return samples, but few of If and Loop: even eager PyTorch takes a second to trace each."""
    found = samples(op, dtypes, each, framework)
    is_slow = framework == "torch" and op.onnx in ("If", "Loop")
    return islice(found, 0, None, 7 * each) if is_slow else found


@pytest.mark.parametrize(("framework", "share"), [("torch", 0.9), ("tensorflow", 0.8)])
def test_most_of_the_catalogue_has_a_lowering(framework, share):
    others = len(CATALOGUE) - sum(len(family.OPS) for family in ONNX_ALONE)
    assert sum(name == framework for _, name in LOWERED) >= share * others


@pytest.mark.parametrize(("op", "framework"), LOWERED, ids=[f"{op.name}-{f}" for op, f in LOWERED])
def test_lowering_agrees_with_the_reference(op, framework):
    dtypes = set()
    for case, _, call, _ in some(op, None, 2, framework):
        in_place = replace(case.graph, idioms={case.graph.outputs[0]: Idiom.IN_PLACE})
        for graph in [case.graph, in_place] if op.lowerings[framework].in_place else [case.graph]:
            outcome = examined(Case(graph, case.inputs), get_format(framework).eager)
            assert outcome.verdict is Verdict.PASS, (call.inputs, call.attrs, outcome.message)
        dtypes.add(call.x.dtype)
    assert dtypes


@pytest.mark.parametrize("op", IN_TORCH, ids=lambda op: op.name)
def test_record_knows_whether_pytorch_returns_a_view(op):
    """An in-place write is safe only if no other live tensor shares its memory."""
    checked = 0
    for case, _, _, names in some(op, op.dtypes[-1:] + op.dtypes[:1], 6, "torch"):
        source = to_torch(case, WriteOptions()).model
        module = source.module()
        model, arguments = module.Model(source.weights), module.arguments(case.inputs)
        tensors = dict(zip(case.graph.inputs, arguments, strict=True)) | model.state_dict()
        addresses = [name and tensors[name].untyped_storage().data_ptr() for name in names]
        for result in model(*arguments):
            address = result.untyped_storage().data_ptr()
            assert op.lowerings["torch"].view in (None, address == addresses[0])
            assert address not in addresses[1:]
            checked += 1
    assert checked


@pytest.mark.parametrize("op", [o for o in IN_TORCH if F32 in o.dtypes], ids=lambda op: op.name)
def test_eager_gradients_raise_no_alarm(op):
    cases = [case for case, *_ in some(op, [d for d in op.dtypes if d.is_float], 2, "torch")]
    outcomes = [examined(case, "torch_eager", gradients=True) for case in cases]
    assert {outcome.message for outcome in outcomes} == {""}
