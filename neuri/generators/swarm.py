"""Swarm testing: each test draws what it concentrates on, so that rare features meet."""

from enum import Enum, auto
from typing import NamedTuple

from neuri.abstract.draw import SMALL_DIMS, Draw
from neuri.abstract.graph import DEFAULT_OPSET
from neuri.abstract.op import Op
from neuri.generators.space import Space

# Multiples of a vector width, and one less or more.
_VECTOR_DIMS = (1, 1, 2, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65)


class Values(Enum):
    PLAIN = auto()
    # Some elements are the least or the greatest that their type holds.
    LIMITS = auto()
    NONFINITE = auto()


class SwarmConfig(NamedTuple):
    values: Values = Values.PLAIN
    # The shares of new operands, usual constants and static operands that become inputs.
    input_share: float = 0.4
    unusual_share: float = 0.12
    static_share: float = 0.04
    # The share of intermediate results that are outputs too.
    exposed_share: float = 0.08
    # Operators that are drawn half of the time, where they fit.
    favourites: tuple[Op, ...] = ()
    has_motifs: bool = False
    has_empty: bool = False


def _opset(space: Space, draw: Draw) -> int:
    """Draw an opset, favouring the older ones, which most compiler rewrites target."""
    opset = draw.pick(space.opsets)
    return draw.pick(space.opsets) if opset > DEFAULT_OPSET + 1 else opset


def _dims(draw: Draw, has_empty: bool) -> tuple[int, ...]:
    if has_empty:
        return (0, 0, *SMALL_DIMS)
    if draw.chance(0.7):
        return SMALL_DIMS
    # Where sizes coincide, a mistake about axes still gives a shape that fits.
    return _VECTOR_DIMS if draw.chance(0.5) else (1, *[draw.between(2, 4)] * 4)


def draw_swarm(space: Space, draw: Draw) -> SwarmConfig:
    """Draw one test's swarm configuration, and set the opset and sizes of `draw`."""
    settings = space.settings
    # The frameworks treat empty tensors and NaN in their own ways, and not in ONNX's.
    has_edges = settings.method == "concolic" and space.has_edge_values
    has_empty = has_edges and draw.chance(0.03)
    draw.opset, draw.dims = _opset(space, draw), _dims(draw, has_empty)
    values = Values.PLAIN
    if settings.method == "concolic" and draw.chance(0.12):
        values = Values.NONFINITE if has_edges and draw.chance(0.5) else Values.LIMITS
    unusual_share, static_share = draw.pick(((0.0, 0.0), (0.12, 0.02), (0.12, 0.02), (0.4, 0.2)))
    count = draw.between(2, 6) * draw.chance(0.3)
    return SwarmConfig(
        values,
        draw.pick((0.15, 0.4, 0.4, 0.7)),
        unusual_share,
        static_share,
        draw.pick((0.0, 0.08, 0.2)),
        tuple([space.choices.pick(draw) for _ in range(count)]),
        has_motifs=bool(settings.model_motifs) or (settings.motifs and draw.chance(0.5)),
        has_empty=has_empty,
    )
