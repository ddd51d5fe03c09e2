"""Fitting the generator's settings to a back end, before the first test."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import eager_of
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.execution.smoke_test import opsets_taken, smoke_test
from neuri.generators.generate import drop_unsatisfiable
from neuri.generators.programs.database import load_database
from neuri.generators.programs.generate import entries_of
from neuri.generators.programs.settings import ProgramSettings
from neuri.generators.settings import Settings
from neuri.generators.space import Space
from neuri.support.cache import UnsupportedUsage
from neuri.support.declared import declared_gaps
from neuri.support.op_db import harvest


def _check_settings(state: SharedState, argument: tuple[Settings, str]) -> None:
    """Find the operators that can be used. A patch is the user's code, and may hang."""
    space = Space(*argument)
    drop_unsatisfiable(space, lambda: state.begin("generate"))
    state.emit((space.warnings(), tuple(space.unusable), {op.kind for op in space.choices.ops}))


class Prepared(NamedTuple):
    # Without what cannot be used.
    settings: Settings
    operators: frozenset[str]
    declared_gaps: list[UnsupportedUsage]
    # The passes that the back end can report.
    watched: list[str]


def prepare(sandbox: Sandbox, settings: Settings, specs: Sequence[BackendSpec]) -> Prepared:
    events, death, *_ = sandbox.run(_check_settings, (settings, create(specs[0]).name))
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
    gaps = declared_gaps(executor, specs[0])
    return Prepared(settings, frozenset(offered), gaps, executor.watched_passes(specs[0]))


def with_database(
    executor: Executor, spec: BackendSpec, programs: ProgramSettings
) -> ProgramSettings:
    """Return the settings with this machine's file of harvested calls, which may be made now."""
    return replace(programs, database=str(harvest(executor, eager_of(create(spec)).spec)))


def prepare_programs(
    sandbox: Sandbox, programs: ProgramSettings, spec: BackendSpec
) -> tuple[ProgramSettings, frozenset[str]]:
    """Harvest the calls and trace any function of the user's. Also name what may be drawn."""
    executor = Executor(sandbox)
    programs = with_database(executor, spec, programs)
    if programs.user_function:
        trace = executor.trace(spec, Case(programs.user_function, {}))
        programs = replace(programs, user_trace=trace, user_function=None)
    functions = load_database(Path(programs.database)).functions
    return programs, frozenset(functions[name] for name in entries_of(programs))
