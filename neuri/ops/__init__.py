"""The operator catalogue: one record per operator, one file per family."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from neuri.abstract.graph import InvalidGraph
from neuri.abstract.op import Op
from neuri.errors import unknown
from neuri.ops import (
    activations,
    arithmetic,
    control,
    convolution,
    cumulative,
    einsum,
    indexing,
    linear,
    logic,
    normalization,
    opaque,
    pooling,
    quantization,
    ranking,
    reductions,
    reshaping,
    resize,
    scatter,
    shapes,
    standardization,
    transposed,
    unary,
    updates,
)

_FAMILIES = (
    unary,
    activations,
    arithmetic,
    logic,
    reductions,
    ranking,
    cumulative,
    normalization,
    standardization,
    linear,
    einsum,
    convolution,
    transposed,
    pooling,
    resize,
    reshaping,
    indexing,
    scatter,
    shapes,
    quantization,
    control,
    updates,
)
CATALOGUE: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}


def record(name: str) -> Op:
    """The record that a Graph's node names."""
    if name not in CATALOGUE:
        if name.startswith(opaque.PREFIX):
            return opaque.opaque(name)
        raise InvalidGraph(f"operator {name!r} is not in the catalogue")
    return CATALOGUE[name]


def select(names: Iterable[str]) -> list[Op]:
    """The records that a user names, as `core.ReLU` or by ONNX type, in any letter case."""
    chosen: set[str] = set()
    for name in names:
        wanted = name.lower().removeprefix("core.")
        matches = [
            op.name
            for op in CATALOGUE.values()
            if wanted in (op.name.lower().removeprefix("core."), op.kind.lower())
        ]
        if not matches:
            onnx_types = dict.fromkeys(op.kind for op in CATALOGUE.values())
            raise unknown("operator", name, CATALOGUE if "." in name else onnx_types)
        chosen.update(matches)
    return [op for op in CATALOGUE.values() if op.name in chosen]


@cache
def fingerprint() -> str:
    """Changes whenever a record does, so that nothing learnt about the old ones is trusted."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
