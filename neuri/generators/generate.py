"""From a space and a seed to a test."""

from collections.abc import Callable

import numpy as np

from neuri.abstract.graph import Case
from neuri.generators import concolic, symbolic
from neuri.generators.builder import Generated
from neuri.generators.idioms import with_idioms
from neuri.generators.search import GaveUp, Search
from neuri.generators.space import Space

_RESTARTS = 8
_PATCH_TRIES = 60


def generate(space: Space, seed: int) -> Generated:
    """The result depends on the space and the seed alone."""
    search, method = Search(space, seed), space.settings.method
    with np.errstate(all="ignore"):
        for _ in range(_RESTARTS):
            if method == "concolic":
                generated = concolic.grow(search)
            else:
                generated = symbolic.grow(search, concrete_start=method == "symbolic-cinit")
            if generated is not None and "torch" in space.formats:
                (graph, inputs), values = generated
                return Generated(Case(with_idioms(graph, search.draw), inputs), values)
            if generated is not None:
                return generated
    raise GaveUp(
        f"cannot build a graph of {space.settings.max_nodes} nodes; "
        f"most tries were stopped by {search.main_obstacle()}"
    )


def drop_unsatisfiable(space: Space, on_progress: Callable[[], None] = lambda: None) -> None:
    """Take out the operators whose patches nothing meets, so that no graph waits for z3 on them."""
    for op in [op for op in space.menu.ops if op.name in space.patches]:
        search = Search(space, seed=0)
        search.forget_deadline()
        for _ in range(_PATCH_TRIES):
            on_progress()
            if search.propose_first(op):
                break
        else:
            space.drop(op, f"no use of it was found that satisfies {search.main_obstacle()}")
