"""Each reference against the expected outputs of ONNX's own node tests."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import InvalidGraph
from neuri.abstract.intervals import Undefined
from neuri.abstract.op import Call
from neuri.abstract.tensor import TensorType
from neuri.analysis.onnx_import import imported
from neuri.errors import UsageError
from neuri.ops import CATALOGUE

# The official loops all slice by their counter, which no body here does.
STANDARD = [op for op in CATALOGUE.values() if not (op.domain or op.expansion)]
TYPES = sorted({op.onnx for op in STANDARD} - {"", "Loop"})
# The specification allows two answers here, and the interval must hold the official one.
TWO_ANSWERS = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}

# Their official answers were computed in float32, and have 2e-7 for an exact zero.
ROUNDED = {"test_dft_inverse", "test_dft_inverse_opset19"}


@pytest.fixture(scope="module")
def by_type():
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    found = defaultdict(list)
    for test in tests:
        if len(test.model.graph.node) == 1:
            found[test.model.graph.node[0].op_type].append(test)
    return found


def _array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def _evaluated(test, arrays):
    """None for a test outside the catalogue's attribute space."""
    if not all(isinstance(data, np.ndarray | np.generic) for data in arrays):
        return None
    names = [info.name for info in test.model.graph.input]
    inputs = dict(zip(names, map(np.asarray, arrays), strict=True))
    try:
        (graph, _), values = imported(test.model, inputs)
    except (InvalidGraph, Undefined, UsageError):
        return None
    return [values[name] for name in graph.outputs]


@pytest.mark.parametrize("onnx_type", TYPES)
def test_reference_gives_the_official_answers(by_type, onnx_type):
    compared = 0
    for test in by_type[onnx_type]:
        for inputs, outputs in test.data_sets:
            values = _evaluated(test, list(map(_array, inputs))) or ()
            for value, expected in zip(values, map(_array, outputs), strict=False):
                known, ours = value.judged() | value.exact, value.stored()
                assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape), test.name
                if test.name in TWO_ANSWERS or not (value.dtype.is_float or value.exact):
                    assert ((value.lo <= expected) & (expected <= value.hi)).all()
                    compared += np.count_nonzero(known)
                    continue
                np.testing.assert_allclose(
                    ours[known].astype(float),
                    np.asarray(expected)[known].astype(float),
                    rtol=test.rtol,
                    atol=max(test.atol, value.dtype.eps) * (10 if test.name in ROUNDED else 1),
                    err_msg=test.name,
                )
                compared += np.count_nonzero(known)
    assert compared


def test_parts_of_a_sequence_are_the_official_ones(by_type):
    tests = by_type["SplitToSequence"]
    for test in tests:
        (x, *split), (parts,) = test.data_sets[0]
        attrs = {each.name: each.i for each in test.model.graph.node[0].attribute}
        for sizes in map(np.asarray, split):
            attrs["split"] = tuple(sizes.tolist()) if sizes.ndim else int(sizes)
        attrs["positions"] = tuple(range(len(parts)))
        call = Call(CATALOGUE["core.SplitToSequence"], attrs, [TensorType(F32, x.shape)], 21)
        assert [each.tolist() for each in call.apply(x)] == [each.tolist() for each in parts]
    assert tests
