"""Generating single models, outside a campaign."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from neuri.abstract.graph import Case
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.backends.registry import create
from neuri.backends.specs import eager_of
from neuri.config import settings
from neuri.config.backends import backend_specs
from neuri.config.programs import program_settings
from neuri.config.schema import Config
from neuri.config.workers import sandbox_for
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.smoke_test import run_checked
from neuri.formats.registry import get_format
from neuri.formats.storage.case_dir import Written
from neuri.fuzzer.preflight import prepare_programs
from neuri.generators.generate import drop_unsatisfiable, generate
from neuri.generators.programs.generate import generate_program
from neuri.generators.space import Space
from neuri.oracles.base import Values
from neuri.oracles.gradients import reference_gradients
from neuri.oracles.verdict import Outcome
from neuri.support.cache import SupportCache


class Model(NamedTuple):
    """A case with all that its folder holds."""

    case: Case
    values: Values
    written: Written


def _gaps(config: Config, backend: Backend, executor: Executor | None) -> tuple[Usage, ...]:
    if config.backend.type and executor:
        return SupportCache(backend, executor.version(backend.spec)).usages()
    chose = config.mgen.include is not None or config.mgen.dtype_choices is not None
    return () if chose else tuple(get_format(backend.spec.format).usually_unsupported())


def _written(case: Case, backend: Backend, executor: Executor | None) -> Written:
    spec, job, eager = backend.spec, Job.of(case, backend), eager_of(backend)
    if not get_format(spec.format).eager or executor is None or case.graph.is_program:
        return Written(spec.format, job.model)
    written = Written(spec.format, job.model, executor.native_files(eager.spec, job))
    if not spec.gradients:
        return written
    gradients = reference_gradients(
        case, lambda wide, variant=None: run_checked(executor, eager.spec, Job.of(wide, eager))
    )
    if isinstance(gradients, Outcome):
        raise UsageError(
            f"{eager.name} cannot compute the gradients: {eager.gist(gradients.message)}"
        )
    return written._replace(gradients=gradients)


def generated(config: Config, seeds: Iterable[int]) -> Iterator[Model]:
    """Yield one model for each seed."""
    specs = backend_specs(config, compiled=False)
    backend, generator = create(specs[0]), settings.generator_settings(config, specs)
    programs = program_settings(config, specs, generator.max_nodes, for_campaign=False)
    space = Space(generator, config.backend.type and backend.name)
    needs_one = config.backend.type or get_format(specs[0].format).eager
    with sandbox_for(config, specs[:1]) if needs_one else nullcontext() as sandbox:
        executor = Executor(sandbox) if sandbox else None
        space.avoid(_gaps(config, backend, executor))
        drop_unsatisfiable(space)
        for warning in space.warnings():
            logging.getLogger("neuri").warning("%s", warning)
        if programs and executor:
            programs, _ = prepare_programs(executor.sandbox, programs, specs[0])
        for seed in seeds:
            if programs and executor:
                test = generate_program(space, programs, executor.eager(specs[0]), seed, seed, 0)
            else:
                test = generate(space, seed)
            values = executor.evaluate(specs[0], test.case) if executor else test.values
            yield Model(test.case, values, _written(test.case, backend, executor))
