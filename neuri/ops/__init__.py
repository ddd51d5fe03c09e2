"""The operator catalogue: one record per operator, one file per family."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.op import Op
from neuri.errors import unknown
from neuri.ops import (
    activations,
    argmax_topk,
    arithmetic,
    attention,
    bits,
    control_flow,
    conv_transpose,
    convolution,
    cumulative,
    data_dependent,
    einsum,
    fourier,
    gather_scatter,
    indexing,
    label_encoder,
    language_layers,
    logic,
    losses,
    matmul,
    microsoft_attention,
    microsoft_layers,
    normalization,
    opaque,
    pooling,
    quantization,
    quantized_products,
    recorded,
    recurrent,
    reductions,
    reshaping,
    resize,
    sampling,
    scan,
    sequences,
    shapes,
    softmax_batchnorm,
    torch_inplace,
    unary,
    unfolding,
)

_FAMILIES = (
    unary,
    activations,
    arithmetic,
    logic,
    reductions,
    argmax_topk,
    cumulative,
    softmax_batchnorm,
    normalization,
    matmul,
    einsum,
    convolution,
    conv_transpose,
    pooling,
    resize,
    reshaping,
    indexing,
    gather_scatter,
    shapes,
    quantization,
    quantized_products,
    attention,
    language_layers,
    recurrent,
    sampling,
    unfolding,
    fourier,
    losses,
    bits,
    data_dependent,
    sequences,
    control_flow,
    scan,
    microsoft_layers,
    microsoft_attention,
    label_encoder,
    torch_inplace,
)
CATALOGUE: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}


def get_op(name: str) -> Op:
    """The record that a Graph's node names."""
    if name not in CATALOGUE:
        if name.startswith(recorded.PREFIXES):
            return recorded.recorded(name)
        if name.startswith(opaque.PREFIX):
            return opaque.opaque(name)
        raise InvalidGraph(f"operator {name!r} is not in the catalogue")
    return CATALOGUE[name]


def op_types(case: Case) -> tuple[str, ...]:
    """Return each node's ONNX type, or its name where ONNX lacks it."""
    return tuple([get_op(node.op).kind for node in case.graph.nodes])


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
    """Return a hash of the records' source, to invalidate what was learnt about older ones."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
