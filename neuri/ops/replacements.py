"""The simple operators that the reducer tries in place of a node's own."""

from typing import NamedTuple

from neuri.abstract.dtypes import BOOL, UNSIGNED, DType
from neuri.abstract.op import Attrs, Op
from neuri.abstract.tensor import Shape
from neuri.ops import get_op


class Replacement(NamedTuple):
    op: Op
    attrs: Attrs
    result_rank: int


def self_inverse(dtype: DType) -> Op:
    """Return an elementwise operator that is its own inverse, and so loses no information."""
    if dtype in UNSIGNED:
        return get_op("core.BitwiseNot")
    return get_op("core.Not" if dtype is BOOL else "core.Neg")


def idempotent(dtype: DType) -> Op:
    """Return an operator for which `f(x, x)` is `x`."""
    return get_op("core.And" if dtype is BOOL else "core.Max")


def binary(replaced: Op) -> Op:
    """Return an operator on two numbers, of another type than `replaced`."""
    return get_op("core.Sub" if replaced.onnx == "Add" else "core.Add")


def reshape(replaced: Op, shape: Shape) -> Replacement:
    """Return a Reshape that keeps the operand's shape, or an Unsqueeze in place of a Reshape."""
    if replaced.name == "core.Reshape":
        return Replacement(get_op("core.Unsqueeze"), {"axes": (0,)}, len(shape) + 1)
    return Replacement(get_op("core.Reshape"), {"shape": shape}, len(shape))


def to_channels_first(rank: int) -> Replacement:
    return Replacement(get_op("core.Transpose"), {"perm": (0, rank - 1, *range(1, rank - 1))}, rank)
