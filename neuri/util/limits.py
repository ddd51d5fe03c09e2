"""How much a file from someone else may ask for. Each limit is well above real use."""

from collections.abc import Iterable, Sequence
from itertools import islice
from math import prod
from typing import TypeVar

from neuri.errors import UsageError

T = TypeVar("T")

# A file with tensors, which is protobuf's own limit too; and any other.
MODEL_BYTES, DOCUMENT_BYTES = 2 << 30, 128 << 20
NODES = 100_000
# Subgraphs within subgraphs, in an ONNX file and in a Graph; and brackets in a text.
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
    # An empty tensor may have a huge side too, along which a reduction then allocates.
    check(what, prod(filter(None, shape)), "elements", ELEMENTS)


def nodes_of(what: object, nodes: Iterable[T]) -> list[T]:
    listed = list(islice(nodes, NODES + 1))
    check(what, len(listed), "nodes", NODES)
    return listed
