"""Giving a graph the habits of real PyTorch programs."""

from dataclasses import replace

from neuri.abstract.draw import Draw
from neuri.abstract.graph import Graph, Idiom
from neuri.ops import get_op

_LAYOUT_SHARE = 0.4
# Each with the least rank that it needs. Channels-last is drawn twice as often.
_LAYOUTS = ((Idiom.STRIDED, 1), (Idiom.TRANSPOSED, 2), *[(Idiom.CHANNELS_LAST, 4)] * 2)
_SCALAR_SHARE = 0.7
# How much a program writes in place differs from one to the next.
_IN_PLACE_SHARES = (0.0, 0.3, 0.6, 0.9)


def with_idioms(graph: Graph, draw: Draw) -> Graph:
    """Draw idioms for the graph's tensors. The writer drops any that would change a result."""
    idioms: dict[str, Idiom] = {}
    for name in graph.inputs:
        rank = graph.types[name].rank
        if rank and draw.chance(_LAYOUT_SHARE):
            idioms[name] = draw.pick([layout for layout, least in _LAYOUTS if rank >= least])
    for name in graph.constants:
        if not graph.types[name].rank and draw.chance(_SCALAR_SHARE):
            idioms[name] = Idiom.SCALAR
    in_place = draw.pick(_IN_PLACE_SHARES)
    for node in graph.nodes:
        op, result = get_op(node.op), node.outputs[0]
        if op.onnx == "Cast":
            idioms[result] = Idiom.IMPLICIT
        elif op.lowerings["torch"].view and draw.chance(0.7):
            idioms[result] = Idiom.EARLY
        elif op.lowerings["torch"].in_place and draw.chance(in_place):
            idioms[result] = Idiom.IN_PLACE
    return replace(graph, idioms=idioms)
