"""The table of oracles."""

from neuri.abstract.graph import Graph
from neuri.errors import unknown
from neuri.oracles.base import Oracle
from neuri.oracles.eager import EagerOracle
from neuri.oracles.intervals import IntervalOracle

_ORACLES: dict[str, Oracle] = {each.name: each for each in (IntervalOracle(), EagerOracle())}


def register_oracle(added: Oracle) -> None:
    """Add an oracle. A plug-in's file does so as it is loaded, and so in every process."""
    _ORACLES[added.name] = added


def oracle_of(graph: Graph) -> Oracle:
    if graph.oracle not in _ORACLES:
        raise unknown("oracle", graph.oracle, _ORACLES)
    return _ORACLES[graph.oracle]
