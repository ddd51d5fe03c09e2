"""One-node tests of an operator at a chosen dtype and rank."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from neuri.abstract.binding import usage_of
from neuri.abstract.dtypes import DType
from neuri.abstract.op import Op
from neuri.abstract.tensor import TensorType
from neuri.abstract.usage import Usage
from neuri.generators.builder import Generated
from neuri.generators.search import Search
from neuri.generators.settings import Settings
from neuri.generators.space import Space

_DRAWS = 150


@cache
def _space() -> Space:
    return Space(Settings(max_nodes=1, max_elem_per_tensor=2048))


def probes(
    op: Op, dtype: DType, rank: int, run_time_share: float, seed: int = 0
) -> Iterator[tuple[Usage, Generated]]:
    """A bounded stream of them. `run_time_share` is how often a usual constant is an input."""
    search = Search(_space(), seed)
    for attempt in range(_DRAWS):
        proposal = search.propose(op, TensorType(dtype, search.draw.shape(rank)))
        if proposal is None or (proposal[0].x.dtype, proposal[0].x.rank) != (dtype, rank):
            continue
        call, builder = proposal[0], search.new_builder()
        builder.param_share = builder.unusual_share = run_time_share
        with np.errstate(all="ignore"):
            refusal = builder.place(call, [None] * len(call.inputs), op.lead, attempt < _DRAWS // 2)
        if refusal is None:
            generated = builder.finish()
            yield usage_of(op, builder.nodes[0], generated.case.graph), generated
