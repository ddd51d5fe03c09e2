"""Generate one random valid model, with its inputs and expected outputs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from neuri.api.generation import generated
from neuri.cli.hydra_app import OK, Command, launch
from neuri.cli.output.console import plural, say, shorten, warn
from neuri.config import settings
from neuri.config.schema import Config
from neuri.formats.dot import INSTALL_HINT
from neuri.formats.storage.case_dir import save_test
from neuri.ops import op_types


def run(config: Config) -> int:
    folder, picture = settings.path(config.mgen.save), settings.picture(config)
    seed = settings.seed(config.mgen.seed)
    ((case, values, written),) = generated(config, [seed])
    names = save_test(folder, case, values, picture, written)
    kinds = ", ".join(op_types(case))
    say(f"{plural(len(case.graph.nodes), 'node')} from mgen.seed={seed}: {shorten(kinds, 400)}")
    say(f"Wrote {', '.join(sorted({name.partition('/')[0] for name in names}))} to {folder}")
    if "graph.dot" in names:
        warn(INSTALL_HINT)
    return OK


COMMAND = Command("model_gen", run, Config(), __doc__)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
