"""Generate one random valid model, with its inputs and expected outputs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from contextlib import nullcontext

from neuri.abstract.graph import Case
from neuri.abstract.usage import Usage
from neuri.backends.base import Backend
from neuri.backends.registry import create, eager_of
from neuri.cli.config import settings as options
from neuri.cli.config.backends import backend_specs
from neuri.cli.config.hydra_app import OK, Command, launch
from neuri.cli.config.schema import Config
from neuri.cli.config.workers import sandbox_for
from neuri.cli.output.console import plural, say, shorten, warn
from neuri.errors import UsageError
from neuri.execution.driving import native_files, run_job
from neuri.execution.job import Job
from neuri.execution.sandbox.client import Sandbox
from neuri.formats.dot import INSTALL_HINT
from neuri.formats.storage.case_dir import Written, save_test
from neuri.generators.generate import drop_unsatisfiable, generate
from neuri.generators.space import Space
from neuri.ops import get_op
from neuri.oracles.gradients import reference_gradients
from neuri.oracles.verdict import Outcome
from neuri.support.cache import SupportCache
from neuri.support.default_unsupported import unportable


def _gaps(config: Config, backend: Backend, sandbox: Sandbox | None) -> tuple[Usage, ...]:
    if config.backend.type and sandbox:
        return SupportCache(backend, sandbox.version(backend.spec)).usages()
    chose = config.mgen.include is not None or config.mgen.dtype_choices is not None
    return () if chose or backend.spec.format != "onnx" else unportable()


def _written(case: Case, backend: Backend, sandbox: Sandbox | None) -> Written:
    spec, job, eager = backend.spec, Job.of(case, backend), eager_of(backend)
    if spec.format == "onnx" or sandbox is None:
        return Written(spec.format, job.model)
    written = Written(spec.format, job.model, native_files(sandbox, eager, job))
    if not spec.gradients:
        return written
    gradients = reference_gradients(case, lambda wide: run_job(sandbox, eager, Job.of(wide, eager)))
    if isinstance(gradients, Outcome):
        raise UsageError(f"PyTorch cannot compute the gradients: {eager.gist(gradients.message)}")
    return written._replace(gradients=gradients)


def run(config: Config) -> int:
    specs = backend_specs(config, compiled=False)
    backend = create(specs[0])
    folder, picture = options.path(config.mgen.save), options.picture(config)
    seed = options.seed("mgen.seed", config.mgen.seed)
    settings = options.generator_settings(config, specs)
    space = Space(settings, config.backend.type and backend.name)
    needs_one = config.backend.type or specs[0].format != "onnx"
    with sandbox_for(config, specs[:1]) if needs_one else nullcontext() as sandbox:
        space.avoid(_gaps(config, backend, sandbox))
        drop_unsatisfiable(space)
        for warning in space.warnings():
            warn(f"warning: {warning}")
        case, values, *_ = generate(space, seed)
        names = save_test(folder, case, values, picture, _written(case, backend, sandbox))
    kinds = ", ".join(get_op(node.op).kind for node in case.graph.nodes)
    say(f"{plural(len(case.graph.nodes), 'node')} from mgen.seed={seed}: {shorten(kinds, 400)}")
    say(f"Wrote {', '.join(sorted({name.partition('/')[0] for name in names}))} to {folder}")
    if "graph.dot" in names:
        warn(INSTALL_HINT)
    return OK


COMMAND = Command("model_gen", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
