"""Running a command under Hydra, so that it leaves nothing behind and ends with its exit code."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neuri.cli import keys, parse
from neuri.cli.arguments import for_hydra
from neuri.cli.output.console import open_standard_streams, say, show_warnings, warn
from neuri.config.schema import Config
from neuri.errors import UsageError, unknown
from neuri.util.atomic_write import shipped

OK, BUG, USAGE, UNSUPPORTED, INTERRUPTED = 0, 1, 2, 3, 130
_BY_SEVERITY = (INTERRUPTED, BUG, USAGE, UNSUPPORTED)


class Command(NamedTuple):
    name: str
    run: Callable[[Config], int]
    defaults: Config
    help: str
    takes_several_backends: bool = False


def worst_exit_code(codes: Sequence[int]) -> int:
    return next((code for code in _BY_SEVERITY if code in codes), OK)


def _compose_and_run(command: Command, arguments: Sequence[str]) -> int:
    codes = []

    def run(composed: DictConfig) -> int:
        tree: Any = OmegaConf.to_container(composed, resolve=True)
        return command.run(parse.parse(tree, command.defaults, command.takes_several_backends))

    def task(composed: DictConfig) -> None:
        # Hydra would print an exception in words of its own.
        codes.append(_guarded(lambda: run(composed)))
        if INTERRUPTED in codes:
            raise KeyboardInterrupt

    if {"--help", "-h"} & set(arguments):
        say("\n".join(keys.help_lines(command.name, command.help)))
        return OK
    ConfigStore.instance().store("neuri", parse.as_typed(command.defaults))
    with tempfile.TemporaryDirectory() as scratch:
        quiet = [
            f"hydra.run.dir='{scratch}'",
            f"hydra.sweep.dir='{scratch}'",
            "hydra.output_subdir=null",
            "hydra.job.chdir=false",
            "hydra/job_logging=none",
            "hydra/hydra_logging=none",
        ]
        sys.argv = [f"neuri {command.name}", *quiet, *for_hydra(command.name, arguments)]
        # Otherwise Hydra prints its own errors and exits with 1, which here means a compiler bug.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        hydra.main(str(shipped("configs")), "neuri", version_base="1.3")(task)()
    return worst_exit_code(codes)


def _refuse(error: object) -> int:
    warn(f"error: {error}")
    return USAGE


@contextmanager
def _ending_like_ctrl_c(number: signal.Signals) -> Iterator[None]:
    previous = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _guarded(run: Callable[[], int]) -> int:
    try:
        return run()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Its reader has gone, as `head` does. Python would complain again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return INTERRUPTED
    except MemoryError:
        return _refuse("this machine has too little memory for that")
    except MissingConfigException as error:
        names = [path.stem for path in shipped("configs").glob("*.yaml")]
        name = error.missing_cfg_file
        return _refuse(unknown("config", name, names) if name else str(error).splitlines()[0])
    except UsageError as error:
        return _refuse(error)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        override = getattr(error, "override", "").lstrip("+")
        text = " ".join(str(error).split("See https")[0].split())
        return _refuse(f"cannot read {override}: {text}" if override else text)
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else error)
    except Exception:
        # Python would exit with 1, and a script would take that for a compiler bug.
        logging.getLogger("neuri").exception("this is a fault in neuri itself")
        return USAGE


def launch(command: Command, arguments: Sequence[str] | None = None) -> int:
    open_standard_streams()
    show_warnings()
    given = sys.argv[1:] if arguments is None else arguments
    with _ending_like_ctrl_c(signal.SIGTERM):
        return _guarded(lambda: _compose_and_run(command, given))
