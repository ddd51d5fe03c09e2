"""Generate one random valid model, with its inputs and expected outputs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from contextlib import nullcontext

from neuri.abstract.graph import Case
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.backends.registry import create
from neuri.backends.specs import eager_of
from neuri.cli.config import settings
from neuri.cli.config.backends import backend_specs
from neuri.cli.config.hydra_app import OK, Command, launch
from neuri.cli.config.programs import program_settings
from neuri.cli.config.schema import Config
from neuri.cli.config.workers import sandbox_for
from neuri.cli.output.console import plural, say, shorten, warn
from neuri.errors import UsageError
from neuri.execution.executor import Executor
from neuri.execution.job import Job
from neuri.execution.smoke_test import run_checked
from neuri.formats.dot import INSTALL_HINT
from neuri.formats.registry import get_format
from neuri.formats.storage.case_dir import Written, save_test
from neuri.fuzzer.preflight import prepare_programs
from neuri.generators.generate import drop_unsatisfiable, generate
from neuri.generators.programs.generate import generate_program
from neuri.generators.space import Space
from neuri.ops import op_types
from neuri.oracles.gradients import reference_gradients
from neuri.oracles.verdict import Outcome
from neuri.support.cache import SupportCache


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


def run(config: Config) -> int:
    specs = backend_specs(config, compiled=False)
    backend = create(specs[0])
    folder, picture = settings.path(config.mgen.save), settings.picture(config)
    seed = settings.seed("mgen.seed", config.mgen.seed)
    generator = settings.generator_settings(config, specs)
    programs = program_settings(config, specs, generator.max_nodes, for_campaign=False)
    space = Space(generator, config.backend.type and backend.name)
    needs_one = config.backend.type or get_format(specs[0].format).eager
    with sandbox_for(config, specs[:1]) if needs_one else nullcontext() as sandbox:
        executor = Executor(sandbox) if sandbox else None
        space.avoid(_gaps(config, backend, executor))
        drop_unsatisfiable(space)
        for warning in space.warnings():
            warn(f"warning: {warning}")
        if programs and executor:
            programs, _ = prepare_programs(executor.sandbox, programs, specs[0])
            generated = generate_program(space, programs, executor.eager(specs[0]), seed, seed, 0)
        else:
            generated = generate(space, seed)
        case, values = generated.case, generated.values
        expected = executor.evaluate(specs[0], case) if executor else values
        names = save_test(folder, case, expected, picture, _written(case, backend, executor))
    kinds = ", ".join(op_types(case))
    say(f"{plural(len(case.graph.nodes), 'node')} from mgen.seed={seed}: {shorten(kinds, 400)}")
    say(f"Wrote {', '.join(sorted({name.partition('/')[0] for name in names}))} to {folder}")
    if "graph.dot" in names:
        warn(INSTALL_HINT)
    return OK


COMMAND = Command("model_gen", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
