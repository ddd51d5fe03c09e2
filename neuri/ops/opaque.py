"""A node of a user's model that the catalogue lacks. Its results are those that were observed."""

from functools import cache
from typing import NamedTuple

import numpy as np

from neuri import ops
from neuri.abstract.dtypes import ALL, DType
from neuri.abstract.graph import Graph, InvalidGraph
from neuri.abstract.intervals import TOLERANCES, BoundedValue
from neuri.abstract.op import Call, Op
from neuri.abstract.tensor import Array, TensorType

PREFIX = "opaque."
_ANY_RANK = range(65)


class Observed(NamedTuple):
    # A model with the node, and with the opsets and functions that it needs.
    model: bytes
    # The names under which its subgraphs read its last operands.
    captured: tuple[str, ...]
    # A checksum of each operand, to check that the results still belong to them.
    operands: tuple[tuple[float, ...], ...]
    results: tuple[Array, ...]
    is_random: bool


def opaque_types(graph: Graph) -> list[str]:
    names = [node.op.removeprefix(PREFIX) for node in graph.nodes if node.op.startswith(PREFIX)]
    return list(dict.fromkeys(names))


def summary(value: BoundedValue | None) -> tuple[float, ...]:
    if value is None:
        return ()
    data = np.nan_to_num(value.ref.astype(np.float64).ravel(), posinf=0, neginf=0)
    weights = np.arange(data.size) % 7 + 1
    return (*value.ref.shape, float(np.abs(data) @ weights), float(np.maximum(data, 0) @ weights))


def _types(call: Call) -> list[TensorType]:
    return [TensorType(DType(x.dtype.name), x.shape) for x in call["observed"].results]


def _around(tensor: TensorType, data: Array, is_known: bool) -> BoundedValue:
    value = BoundedValue.given(tensor.dtype, data).only_where(np.full(data.shape, is_known))
    if tensor.dtype not in TOLERANCES:
        return value
    relative, absolute = TOLERANCES[tensor.dtype]
    size = np.where(np.isfinite(value.ref), np.abs(value.ref), 0.0)
    slack = relative * size + absolute * max(size.max(initial=0.0), 1.0)
    return BoundedValue(tensor.dtype, value.ref, value.lo - slack, value.hi + slack)


def _bounds(call: Call, *values: BoundedValue | None) -> list[BoundedValue]:
    observed = call["observed"]
    for value, then in zip(values, observed.operands, strict=True):
        if len(now := summary(value)) != len(then) or not np.allclose(now, then, 1e-3, 1e-6):
            raise InvalidGraph(f"{call.op.onnx} was observed on other operands")
    given = [value for value in values if value is not None]
    is_known = not observed.is_random and all(
        (value.judged() if value.dtype.is_float else value.lo == value.hi).all() for value in given
    )
    return [_around(*pair, is_known) for pair in zip(call.outputs, observed.results, strict=True)]


@cache
def opaque(name: str) -> Op:
    onnx = name.removeprefix(PREFIX)
    return Op(
        name=name,
        onnx=onnx,
        is_opaque=True,
        # No schema applies.
        since=1 << 30,
        dtypes=ALL,
        ranks=_ANY_RANK,
        # Its first operand may be omitted, and its last never is.
        primary_input=-1,
        attrs={"observed": None},
        infer=_types,
        bounds=_bounds,
        reference=lambda call, *arrays: list(call["observed"].results),
        empty=lambda call: True,
        reshape_like=any(op.reshape_like for op in ops.CATALOGUE.values() if op.onnx == onnx),
    )
