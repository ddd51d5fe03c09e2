"""A node of a user's model that the catalogue lacks. Its results are those that were observed."""

from collections.abc import Sequence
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


class Opinions(NamedTuple):
    """What runtimes other than the tested compiler said of a node, by their names."""

    # Those whose results it holds. If there are none, they are the compiler's, unoptimised.
    given_by: tuple[str, ...] = ()
    # Those that gave the same as the compiler, and those that did not but could not overrule it.
    confirmed_by: tuple[str, ...] = ()
    disputed_by: tuple[str, ...] = ()


class Observed(NamedTuple):
    # A model with the node, and with the opsets and functions that it needs.
    model: bytes
    # The names under which its subgraphs read its last operands.
    captured: tuple[str, ...]
    # A checksum of each operand, to check that the results still belong to them.
    operands: tuple[tuple[float, ...], ...]
    results: tuple[Array, ...]
    is_random: bool
    opinions: Opinions = Opinions()
    # For each result, a mask of the elements that are not judged. It is empty if all are.
    unsure: tuple[Array, ...] = ()


def opaque_types(graph: Graph) -> list[str]:
    names = [node.op.removeprefix(PREFIX) for node in graph.nodes if node.op.startswith(PREFIX)]
    return list(dict.fromkeys(names))


def observations(graph: Graph) -> list[tuple[str, Observed]]:
    """List each opaque node's type, with what was observed of it."""
    nodes = [node for node in graph.nodes if node.op.startswith(PREFIX)]
    return [(node.op.removeprefix(PREFIX), node.attrs["observed"]) for node in nodes]


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _origin(observed: Observed) -> str:
    given_by, confirmed_by, disputed_by = map(listed, observed.opinions)
    source = given_by or "unoptimised execution"
    if observed.is_random or (observed.unsure and all(map(np.all, observed.unsure))):
        return f"{source} (not judged)"
    remarks = [
        f"confirmed by {confirmed_by}" if confirmed_by else "",
        f"disputed by {disputed_by}" if disputed_by else "",
    ]
    return given_by or f"{source} ({', '.join(filter(None, remarks)) or 'no second opinion'})"


def origins(graph: Graph) -> str:
    """Say where the opaque nodes' results come from, as in `Det from onnx.reference and tvm`."""
    types: dict[str, dict[str, None]] = {}
    for name, observed in observations(graph):
        types.setdefault(_origin(observed), {})[name] = None
    return "; ".join(f"{', '.join(names)} from {origin}" for origin, names in types.items())


def summary(value: BoundedValue | None) -> tuple[float, ...]:
    if value is None:
        return ()
    data = np.nan_to_num(value.ref.astype(np.float64).ravel(), posinf=0, neginf=0)
    weights = np.arange(data.size) % 7 + 1
    return (*value.ref.shape, float(np.abs(data) @ weights), float(np.maximum(data, 0) @ weights))


def _types(call: Call) -> list[TensorType]:
    return [TensorType(DType(x.dtype.name), x.shape) for x in call["observed"].results]


def slack(data: Array) -> Array:
    """Return how far each float may lie from an observed one."""
    relative, absolute = TOLERANCES[data.dtype.name]
    size = np.where(np.isfinite(data), np.abs(data.astype(np.float64)), 0.0)
    return np.asarray(relative * size + absolute * max(size.max(initial=0.0), 1.0))


def around(data: Array, known: Array) -> BoundedValue:
    """Return an observed result with its interval. Only the mask `known` is judged."""
    dtype = DType(data.dtype.name)
    value = BoundedValue.given(dtype, data).only_where(known)
    if dtype not in TOLERANCES:
        return value
    return BoundedValue(dtype, value.ref, value.lo - slack(data), value.hi + slack(data))


def _bounds(call: Call, *values: BoundedValue | None) -> list[BoundedValue]:
    observed = call["observed"]
    for value, then in zip(values, observed.operands, strict=True):
        if len(now := summary(value)) != len(then) or not np.allclose(now, then, 1e-3, 1e-6):
            raise InvalidGraph(f"{call.op.onnx} was observed on other operands")
    given = [value for value in values if value is not None]
    is_known = not observed.is_random and all(
        (value.judged() if value.dtype.is_float else value.lo == value.hi).all() for value in given
    )
    unsure = observed.unsure or [np.zeros(data.shape, bool) for data in observed.results]
    pairs = zip(observed.results, unsure, strict=True)
    return [around(data, np.asarray(is_known & ~mask)) for data, mask in pairs]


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
