"""Generate one random valid model, with its inputs and expected outputs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from neuri.abstract.usage import Usage
from neuri.backends.registry import create
from neuri.backends.sandbox import Sandbox
from neuri.backends.support import SupportCache
from neuri.cli import options
from neuri.cli.console import plural, say, warn
from neuri.cli.launch import OK, Command, launch
from neuri.cli.schema import Config
from neuri.formats.drawing import INSTALL_HINT
from neuri.formats.folder import save_test
from neuri.generators.generate import drop_unsatisfiable, generate
from neuri.generators.portable import unportable
from neuri.generators.space import Space
from neuri.ops import record


def _backend_and_gaps(config: Config) -> tuple[str | None, tuple[Usage, ...]]:
    if config.backend.type is None:
        chose = config.mgen.include is not None or config.mgen.dtype_choices is not None
        return None, () if chose else unportable()
    spec = options.backend_specs(config)[0]
    backend = create(spec)
    with Sandbox([spec], backend.timeout) as sandbox:
        return backend.name, SupportCache(backend, sandbox.versions[0]).usages()


def run(config: Config) -> int:
    options.check_model_type(config)
    folder, picture = options.path(config.mgen.save), options.picture(config)
    seed = options.seed("mgen.seed", config.mgen.seed)
    space = Space(options.generator_settings(config.mgen), *_backend_and_gaps(config))
    drop_unsatisfiable(space)
    for warning in space.warnings():
        warn(f"warning: {warning}")
    case, values = generate(space, seed)
    written = save_test(folder, case, values, picture)
    types = ", ".join(record(node.op).onnx for node in case.graph.nodes)
    say(f"{plural(len(case.graph.nodes), 'node')} from mgen.seed={seed}: {types}")
    say(f"Wrote {', '.join(sorted(written))} to {folder}")
    if "graph.dot" in written:
        warn(INSTALL_HINT)
    return OK


COMMAND = Command("model_gen", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
