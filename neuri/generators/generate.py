"""From a space and a seed to a test."""

from collections.abc import Callable

import numpy as np

from neuri.abstract.graph import Case
from neuri.generators import concolic, symbolic
from neuri.generators.builder import Generated
from neuri.generators.context import GaveUp, GenContext
from neuri.generators.dynamic_shapes import with_open_dimensions
from neuri.generators.space import Space
from neuri.generators.swarm import draw_policy
from neuri.generators.torch_idioms import with_idioms

_RESTARTS = 8
_PATCH_TRIES = 60


def _is_dynamic(search: GenContext, generated: Generated) -> bool:
    """Shape arithmetic on static shapes is only folded away."""
    if search.policy.has_empty or not (share := search.space.settings.dynamic_share):
        return False
    has_shape = any(node.op == "core.Shape" for node in generated.case.graph.nodes)
    return search.draw.chance(max(share, 0.5 * has_shape))


def generate(space: Space, seed: int) -> Generated:
    """The result depends on the space and the seed alone."""
    search, method = GenContext(space, seed), space.settings.method
    with np.errstate(all="ignore"):
        for _ in range(_RESTARTS):
            search.policy = draw_policy(space, search.draw)
            if method == "concolic":
                generated = concolic.grow(search)
            else:
                generated = symbolic.grow(search, concrete_start=method == "symbolic-cinit")
            if generated is None:
                continue
            if "torch" in space.formats:
                graph, inputs = generated.case
                generated = generated._replace(case=Case(with_idioms(graph, search.draw), inputs))
            return (
                with_open_dimensions(search, generated)
                if _is_dynamic(search, generated)
                else generated
            )
    raise GaveUp(
        f"cannot build a graph of {space.settings.max_nodes} nodes; "
        f"most tries were stopped by {search.main_obstacle()}"
    )


def drop_unsatisfiable(space: Space, on_progress: Callable[[], None] = lambda: None) -> None:
    """Take out the operators whose patches nothing meets, so that no graph waits for z3 on them."""
    for op in [op for op in space.menu.ops if op.name in space.patches]:
        search = GenContext(space, seed=0)
        search.forget_deadline()
        for _ in range(_PATCH_TRIES):
            on_progress()
            if search.propose_first(op):
                break
        else:
            space.drop(op, f"no use of it was found that satisfies {search.main_obstacle()}")
