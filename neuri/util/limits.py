"""Limits on the size of untrusted files. Each is well above real use."""

from collections.abc import Iterable, Sequence
from itertools import islice
from math import prod
from typing import TypeVar

from neuri.errors import UsageError

T = TypeVar("T")

# For a file with tensors (protobuf's own limit too), and for any other file.
MODEL_BYTES, DOCUMENT_BYTES = 2 << 30, 128 << 20
NODES = 100_000
# Nesting of subgraphs in an ONNX file, of bodies in a Graph, and of brackets in a text.
SUBGRAPH_DEPTH, BODY_DEPTH, BRACKET_DEPTH = 24, 3, 100
RANK = 64
# Elements of one tensor, and of all that the reference computes for one model.
ELEMENTS, ALL_ELEMENTS = 1 << 28, 1 << 30


class TooLarge(UsageError):
    pass


def check(what: object, amount: int, unit: str, limit: int) -> None:
    if amount > limit:
        raise TooLarge(f"{what} has more than the limit of {limit:,} {unit}")


def check_tensor(what: str, shape: Sequence[int]) -> None:
    check(what, len(shape), "dimensions", RANK)
    # Skip zeros: a reduction of an empty tensor allocates along its other dimensions.
    check(what, prod(filter(None, shape)), "elements", ELEMENTS)


def nodes_of(what: object, nodes: Iterable[T]) -> list[T]:
    listed = list(islice(nodes, NODES + 1))
    check(what, len(listed), "nodes", NODES)
    return listed
