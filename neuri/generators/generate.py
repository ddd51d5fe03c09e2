"""From a space and a seed to a test."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from neuri.abstract.graph import Case
from neuri.generators import concolic, symbolic
from neuri.generators.builder import Generated
from neuri.generators.context import GaveUp, GenContext
from neuri.generators.dynamic_shapes import with_open_dimensions
from neuri.generators.space import Space
from neuri.generators.swarm import draw_swarm

_RESTARTS = 8
_PATCH_TRIES = 60


def _is_dynamic(context: GenContext, generated: Generated) -> bool:
    """Draw whether the model is dynamic: often with a Shape node, which would be folded away."""
    if context.swarm.has_empty or not (share := context.space.settings.dynamic_share):
        return False
    has_shape = any(node.op == "core.Shape" for node in generated.case.graph.nodes)
    return context.draw.chance(max(share, 0.5 * has_shape))


def _for_formats(context: GenContext, case: Case) -> Case:
    """Give the case its formats' idioms, and the first one's oracle."""
    graph, formats = case.graph, context.space.formats
    for each in formats:
        graph = each.add_idioms(graph, context.draw)
    if graph.oracle != formats[0].oracle:
        graph = replace(graph, oracle=formats[0].oracle)
    return Case(graph, case.inputs)


def generate(space: Space, seed: int) -> Generated:
    """Make one test, which depends on the space and the seed alone."""
    context, method = GenContext(space, seed), space.settings.method
    with np.errstate(all="ignore"):
        for _ in range(_RESTARTS):
            context.swarm = draw_swarm(space, context.draw)
            if method == "concolic":
                generated = concolic.grow(context)
            else:
                generated = symbolic.grow(context, concrete_start=method == "symbolic-cinit")
            if generated is None:
                continue
            generated = generated._replace(case=_for_formats(context, generated.case))
            if _is_dynamic(context, generated):
                return with_open_dimensions(context, generated)
            return generated
    raise GaveUp(
        f"cannot build a graph of {space.settings.max_nodes} nodes; "
        f"most tries were stopped by {context.main_obstacle()}"
    )


def drop_unsatisfiable(space: Space, on_progress: Callable[[], None] = lambda: None) -> None:
    """Take out the operators whose patches nothing meets, so that no graph waits for z3 on them."""
    for op in [op for op in space.choices.ops if op.name in space.patches]:
        context = GenContext(space, seed=0)
        context.forget_deadline()
        for _ in range(_PATCH_TRIES):
            on_progress()
            if context.propose_first(op):
                break
        else:
            space.drop(op, f"no use of it was found that satisfies {context.main_obstacle()}")
