"""Why a compiler may be right though other runtimes agree against it."""

from collections.abc import Callable

import numpy as np

from neuri.abstract.intervals import TOLERANCES
from neuri.abstract.tensor import Array, Arrays
from neuri.analysis.lone_node import LoneNode
from neuri.formats.onnx.node_reader import plain_attributes
from neuri.ops.opaque import slack

# Returns a node's results, or why there are none.
Ask = Callable[[LoneNode], Arrays | str]


def _repeats_an_index(node: LoneNode) -> bool:
    kind, attrs = node.proto.op_type, plain_attributes(node.proto)
    if kind not in ("Scatter", "ScatterElements", "ScatterND", "MaxUnpool"):
        return False
    data, indices = (node.operands[name] for name in node.proto.input[:2])
    if attrs.get("reduction", "none") != "none" or not (indices.size and data.size):
        return False
    if kind == "ScatterND":
        rows = indices.reshape(-1, indices.shape[-1]) % data.shape[: indices.shape[-1]]
        return len(np.unique(rows, axis=0)) < len(rows)
    if kind == "MaxUnpool":
        return len(np.unique(indices)) < indices.size
    axis = attrs.get("axis", 0)
    return not np.diff(np.sort(indices % data.shape[axis], axis), axis=axis).all()


def left_open(node: LoneNode) -> str:
    """Say why these operands may have more than one right result, if they may."""
    if any(np.isnan(x).any() for x in node.operands.values() if x.dtype.kind == "f"):
        return "ONNX seldom says what NaN gives"
    if node.proto.op_type == "TopK" and plain_attributes(node.proto).get("sorted") == 0:
        return "their order is open"
    dtypes = {data.dtype.name for data in node.operands.values()}
    if node.proto.op_type in ("QLinearConv", "QLinearMatMul") and {"uint8", "int8"} <= dtypes:
        return "sums of uint8 by int8 saturate on some processors"
    return "an index is written twice" if _repeats_an_index(node) else ""


def _is_off(data: Array, expected: Array) -> Array:
    if expected.dtype.name not in TOLERANCES:
        return np.asarray(data != expected)
    return np.asarray(~(np.abs(data.astype(np.float64) - expected) <= slack(expected)))


def unstable(node: LoneNode, expected: Arrays, ask: Ask) -> Arrays | None:
    """Mark the elements that rounding can move, as at a jump or after cancellation.

    Returns None if it can change a shape, or if the runtime gives no answer.
    """
    masks = {name: _is_off(data, data) for name, data in expected.items()}
    for moved in node.rounded_otherwise():
        answer = ask(moved)
        if isinstance(answer, str) or any(answer[n].shape != x.shape for n, x in masks.items()):
            return None
        masks = {n: np.asarray(x | _is_off(answer[n], expected[n])) for n, x in masks.items()}
    return masks


def excused(node: LoneNode, own: Array, expected: Array) -> Array:
    """Mark where the compiler's result differs in a way that ONNX leaves to it."""
    floats = [data for data in node.operands.values() if data.dtype.kind == "f"]
    if (own.dtype, own.shape) == (expected.dtype, expected.shape):
        if floats and own.dtype.name in ("int8", "uint8"):
            # A quantised kernel may rescale in fixed point, and so be a step off.
            return np.asarray(np.abs(own.astype(np.int16) - expected) == 1)
        if own.dtype.kind == "f" and not all(np.isfinite(data).all() for data in floats):
            return np.asarray(~np.isfinite(own))
    return np.zeros(expected.shape, bool)


def ignored_options(node: LoneNode, expected: Arrays, ask: Ask) -> list[str]:
    """Name the attributes and optional operands without which the runtime answers the same."""

    def is_same(answer: Arrays | str) -> bool:
        return not isinstance(answer, str) and all(
            np.array_equal(answer[name], data, equal_nan=True) for name, data in expected.items()
        )

    ignored: list[str] = []
    for option in node.options():
        if is_same(ask(node.without([*ignored, option]))):
            ignored.append(option)
    return ignored
