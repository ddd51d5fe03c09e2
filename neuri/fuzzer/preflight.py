"""Fitting the generator's settings to a back end, before the first test."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.execution.smoke_test import opsets_taken, smoke_test
from neuri.generators.generate import drop_unsatisfiable
from neuri.generators.settings import Settings
from neuri.generators.space import Space


def _check_settings(state: SharedState, argument: tuple[Settings, str]) -> None:
    """Find the operators that can be used. A patch is the user's code, and may hang."""
    space = Space(*argument)
    drop_unsatisfiable(space, lambda: state.begin("generate"))
    state.emit((space.warnings(), tuple(space.unusable), {op.kind for op in space.choices.ops}))


def prepare(
    sandbox: Sandbox, argument: tuple[Settings, Sequence[BackendSpec]]
) -> tuple[Settings, frozenset[str]]:
    """Return the settings without what cannot be used, and the operators that are left."""
    settings, specs = argument
    events, death, _ = sandbox.run(_check_settings, (settings, create(specs[0]).name))
    if death:
        raise UsageError(f"checking the generator's settings failed: {death.outcome.message}")
    warnings, unusable, offered = events[0]
    for warning in warnings:
        logging.getLogger("neuri").warning("%s", warning)
    executor, opsets = Executor(sandbox), settings.opsets
    for spec in specs:
        smoke_test(executor, spec)
        opsets = opsets_taken(executor, spec, opsets)
    settings = replace(settings, exclude=(*settings.exclude, *unusable), opsets=opsets)
    return settings, frozenset(offered)
