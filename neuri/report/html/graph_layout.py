"""A graph's boxes and arrows for the page.

Graphviz draws better, but it may be missing, and a process for each finding is too slow.
"""

from collections import defaultdict
from typing import NamedTuple

from neuri.abstract.graph import Graph
from neuri.formats.dot import leaf_lines, node_lines

_CHARACTER, _LINE, _PADDING, _GAP_ACROSS, _GAP_DOWN = 6.7, 14, 8, 14, 34
_LONGEST_LINE, _MOST_NODES = 44, 100


class Box(NamedTuple):
    # `input`, `constant`, `node` or `output`.
    role: str
    lines: list[str]
    x: float = 0.0
    y: float = 0.0

    @property
    def width(self) -> float:
        return round(max(map(len, self.lines)) * _CHARACTER + 2 * _PADDING, 1)

    @property
    def height(self) -> float:
        return len(self.lines) * _LINE + _PADDING


class Picture(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    # SVG paths.
    arrows: list[str]


def _box(role: str, lines: list[str]) -> Box:
    cut = [t if len(t) <= _LONGEST_LINE else t[: _LONGEST_LINE - 3] + "..." for t in lines]
    return Box(role, cut)


def _wiring(graph: Graph) -> tuple[list[Box], list[list[int]]]:
    """Return the boxes in topological order, and the boxes that each one reads."""
    boxes: list[Box] = []
    reads: list[list[int]] = []
    source: dict[str, int] = {}

    def add(box: Box, operands: list[int]) -> int:
        boxes.append(box)
        reads.append(operands)
        return len(boxes) - 1

    for node in graph.nodes:
        for name in filter(None, node.inputs):
            if name not in source:
                role = "constant" if name in graph.constants else "input"
                source[name] = add(_box(role, leaf_lines(graph, name)), [])
        made = [f"\u2192 {graph.types[name]}" for name in node.outputs if name not in graph.outputs]
        box = _box("node", [*node_lines(node), *made])
        source |= dict.fromkeys(node.outputs, add(box, [source[n] for n in node.inputs if n]))
    for name in graph.outputs:
        if name in source:
            add(_box("output", [f"{name}: {graph.types[name]}"]), [source[name]])
    return boxes, reads


def _rows(reads: list[list[int]]) -> list[list[int]]:
    """Group boxes into rows: each below all that it reads, a leaf just over its first reader."""
    depths: list[int] = []
    for operands in reads:
        depths.append(max((depths[at] + 1 for at in operands), default=0))
    for leaf in (at for at, operands in enumerate(reads) if not operands):
        below = [depth for depth, operands in zip(depths, reads, strict=True) if leaf in operands]
        depths[leaf] = min(below, default=1) - 1
    rows = defaultdict(list)
    for at, depth in enumerate(depths):
        rows[depth].append(at)
    return [rows[depth] for depth in sorted(rows)]


def lay_out(graph: Graph) -> Picture | None:
    """Lay out a graph, or return None if it is empty or too large to read."""
    if not 0 < len(graph.nodes) <= _MOST_NODES:
        return None
    boxes, reads = _wiring(graph)
    rows = _rows(reads)
    widths = [sum(boxes[at].width + _GAP_ACROSS for at in row) for row in rows]
    width, y = max(widths), 2.0
    for row, row_width in zip(rows, widths, strict=True):
        x = (width - row_width + _GAP_ACROSS) / 2
        for at in row:
            boxes[at] = boxes[at]._replace(x=round(x, 1), y=y)
            x += boxes[at].width + _GAP_ACROSS
        y += max(boxes[at].height for at in row) + _GAP_DOWN
    arrows = []
    for box, operands in zip(boxes, reads, strict=True):
        # Operands arrive in their order, from the left.
        for position, at in enumerate(operands, 1):
            start_x, start_y = boxes[at].x + boxes[at].width / 2, boxes[at].y + boxes[at].height
            end_x, bend = (
                box.x + box.width * position / (len(operands) + 1),
                box.y - _GAP_DOWN * 0.7,
            )
            curve = (
                f"{start_x:.0f},{start_y + 16:.0f} {end_x:.0f},{bend:.0f} {end_x:.0f},{box.y:.0f}"
            )
            arrows.append(f"M{start_x:.0f},{start_y:.0f} C{curve}")
    return Picture(round(width), y - _GAP_DOWN + 2, boxes, arrows)
