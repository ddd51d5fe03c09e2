"""Giving a graph the habits of real PyTorch programs."""

from dataclasses import replace

from neuri.abstract.draw import Draw
from neuri.abstract.graph import Graph, Idiom
from neuri.ops import get_op

_LAYOUT_SHARE = 0.4
_SCALAR_SHARE = 0.7
# How much a program writes in place differs from one to the next.
_IN_PLACE_SHARES = (0.0, 0.3, 0.6, 0.9)


def with_idioms(graph: Graph, draw: Draw) -> Graph:
    """The writer drops each one that would change a result."""
    idioms: dict[str, Idiom] = {}
    for name in graph.inputs:
        rank = graph.types[name].rank
        if rank and draw.chance(_LAYOUT_SHARE):
            layouts = [Idiom.STRIDED] + [Idiom.TRANSPOSED] * (rank > 1)
            idioms[name] = draw.pick(layouts + [Idiom.CHANNELS_LAST] * 2 * (rank > 3))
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
