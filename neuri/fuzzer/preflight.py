"""Fitting the generator's settings to a back end, before the first test."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.health import check_health, opsets_taken
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.generators.generate import drop_unsatisfiable
from neuri.generators.settings import Settings
from neuri.generators.space import Space


def _vet(state: SharedState, argument: tuple[Settings, str]) -> None:
    """In a worker, because a patch is the user's code and may hang."""
    space = Space(*argument)
    drop_unsatisfiable(space, lambda: state.begin("generate"))
    state.emit((space.warnings(), tuple(space.unusable), {op.kind for op in space.menu.ops}))


def prepare(
    sandbox: Sandbox, argument: tuple[Settings, Sequence[BackendSpec]]
) -> tuple[Settings, frozenset[str]]:
    """Return the settings without what cannot be used, and the operators that are left."""
    settings, specs = argument
    events, death, _ = sandbox.run(_vet, (settings, create(specs[0]).name))
    if death:
        raise UsageError(f"checking the generator's settings failed: {death.outcome.message}")
    warnings, unusable, offered = events[0]
    for warning in warnings:
        logging.getLogger("neuri").warning("%s", warning)
    opsets = settings.opsets
    for spec in specs:
        check_health(sandbox, spec)
        opsets = opsets_taken(sandbox, spec, opsets)
    return replace(settings, exclude=(*settings.exclude, *unusable), opsets=opsets), frozenset(
        offered
    )
