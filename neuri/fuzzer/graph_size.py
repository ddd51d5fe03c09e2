"""Keeping graphs small while a slow back end's gaps are still being learnt.

One refused node wastes a whole compile, and finding it in a large graph takes several more.
"""

# Graphs are as large as they can be with about this share of them refused.
_REFUSED_SHARE = 0.1
_FEWEST_NODES = 4
# With each test, those before it count for this much less.
_DECAY = 0.98
# A cold start counts as so many refusals, among so many nodes.
_COLD_START = 2.0, 100.0


class GraphSize:
    def __init__(self, most_nodes: int, is_cold: bool) -> None:
        self._most = most_nodes
        self._refusals, self._nodes = _COLD_START if is_cold else (0.0, 10.0 * most_nodes)

    def count(self, nodes: int, is_refused: bool) -> None:
        self._refusals = self._refusals * _DECAY + is_refused
        self._nodes = self._nodes * _DECAY + nodes

    @property
    def nodes(self) -> int:
        """The most nodes, halved until few enough graphs are refused."""
        size = self._most
        while size // 2 >= _FEWEST_NODES and size * self._refusals > _REFUSED_SHARE * self._nodes:
            size //= 2
        return size
