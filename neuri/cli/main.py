"""The `neuri` console script."""

import importlib
import sys

from neuri import __version__
from neuri.errors import unknown

_COMMANDS = {
    "fuzz": "fuzz a back end and save the findings",
    "model_gen": "generate one model",
    "model_exec": "run and judge a model, or replay a finding",
    "model_reduce": "reduce a failing model, and name the pass at fault",
    "model_check": "say which of a model's operators a back end supports",
    "model_debug": "time a model's nodes, and name the first that goes wrong",
    "model_convert": "write a model in another format",
    "report": "write a report folder's page afresh",
    "recheck": "say which of a report folder's findings are fixed",
    "bisect_builds": "find the first build of a compiler that has a finding",
    "mark_known": "mark findings as known bugs",
    "dtype_test": "show which operators and dtypes a back end supports",
    "doctor": "check the installation, and say what to fix",
}
_USAGE = "\n".join(
    [
        "usage: neuri COMMAND [key=value ...]\n",
        *[f"  {name:<15}{summary}" for name, summary in _COMMANDS.items()],
        "\n`neuri COMMAND --help` describes its keys.",
    ]
)


def main() -> int:
    name, *arguments = sys.argv[1:] or [""]
    if name in ("-h", "--help", "--version"):
        print(f"neuri {__version__}" if name == "--version" else _USAGE)
        return 0
    if name not in _COMMANDS:
        print(f"error: {unknown('command', name, _COMMANDS)}" if name else _USAGE, file=sys.stderr)
        return 2
    try:
        module = importlib.import_module(f"neuri.cli.{name}")
    except KeyboardInterrupt:
        return 130
    return int(module.launch(module.COMMAND, arguments))
