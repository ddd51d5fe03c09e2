"""One-node tests of an operator at a chosen dtype and rank."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from neuri.abstract.binding import usage_of
from neuri.abstract.draw import SMALL_DIMS
from neuri.abstract.graph import DEFAULT_OPSET
from neuri.abstract.onnx_schema import OPSETS
from neuri.abstract.tensor import TensorType
from neuri.abstract.usage import EMPTY, RUN_TIME, Usage
from neuri.formats.registry import dtypes_in, get_format
from neuri.generators.builder import Generated
from neuri.generators.context import GenContext
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.generators.swarm import SwarmConfig
from neuri.ops import get_op

_DRAWS = 800
# After so many draws a constant result is better than no probe.
_STRICT_DRAWS = 100


@cache
def _space(format_name: str) -> Space:
    return Space(Settings(1, max_elem_per_tensor=2048, opsets=OPSETS, formats=(format_name,)))


def _opset(pattern: Usage, format_name: str) -> int:
    """Choose the pattern's own opset, or else the first from the default that has its dtype."""
    if not get_format(format_name).has_opsets:
        return OPSETS[-1]
    if pattern.version:
        return max(pattern.version, OPSETS[0])
    later = [opset for opset in OPSETS if opset >= DEFAULT_OPSET]
    op = get_op(pattern.op)
    return next((n for n in later if pattern.dtype in dtypes_in(op, [format_name], [n])), later[0])


def probes(
    pattern: Usage,
    run_time_share: float = 0.0,
    seed: int = 0,
    wanted: Callable[[Usage], bool] = lambda usage: True,
    format_name: str = "onnx",
) -> Iterator[Generated]:
    """Yield a bounded number of tests that a pattern with a dtype and a rank covers.

    `run_time_share` is how often a usual constant is an input, unless the pattern asks for one.
    """
    op = get_op(pattern.op)
    context = GenContext(_space(format_name), seed, _opset(pattern, format_name))
    assert pattern.dtype is not None and pattern.rank is not None
    run_time = [trait.removeprefix(RUN_TIME) for trait in pattern.traits if RUN_TIME in trait]
    share, has_empty = 0.5 if run_time else run_time_share, EMPTY in pattern.traits
    context.swarm = SwarmConfig(unusual_share=share, static_share=share, has_empty=has_empty)
    context.draw.dims = (0, 0, *SMALL_DIMS) if has_empty else SMALL_DIMS
    is_possible = pattern.dtype in dtypes_in(op, [format_name], [context.draw.opset])
    for attempt in range(_DRAWS * is_possible):
        proposal = context.propose(op, TensorType(pattern.dtype, context.draw.shape(pattern.rank)))
        if proposal is None or not pattern.covers(Usage.of(proposal[0], run_time)):
            continue
        call, builder = proposal[0], context.new_builder()
        with np.errstate(all="ignore"):
            refusal = builder.place(
                call, [None] * len(call.inputs), op.primary_input, attempt < _STRICT_DRAWS
            )
        if refusal is None:
            generated = builder.finish()
            usage = usage_of(op, builder.nodes[0], generated.case.graph)
            if pattern.covers(usage) and wanted(usage):
                yield generated
