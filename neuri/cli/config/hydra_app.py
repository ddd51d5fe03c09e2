"""Running a command under Hydra, so that it leaves nothing behind and ends with its exit code."""

import argparse
import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neuri.cli.config import parse
from neuri.cli.config.schema import Config
from neuri.cli.output.console import show_warnings, warn
from neuri.errors import UsageError, unknown
from neuri.util.atomic_write import shipped
from neuri.util.safe_read import read_yaml

OK, BUG, USAGE, UNSUPPORTED, INTERRUPTED = 0, 1, 2, 3, 130
_BY_SEVERITY = (INTERRUPTED, BUG, USAGE, UNSUPPORTED)
_FLAGS_WITH_VALUE = {
    *("--cfg", "--package", "--config-name", "--config-path", "--config-dir", "--info"),
    *("-c", "-p", "-cn", "-cp", "-cd", "-i"),
}
# Text that Hydra's grammar takes without quotes, or that uses the grammar on purpose.
_GRAMMAR = re.compile(
    r"""[\w/:+.\\$%*@?|, -]*|['"\[{].*|.*\$\{.*|(range|choice|glob)\(.*""", re.ASCII
)
_LIST_OF_TEXT = re.compile(r"""\[([^'"\[\]{}]*)\]""")


class Command(NamedTuple):
    name: str
    run: Callable[[Config], int]
    defaults: Config
    help: str
    takes_several_backends: bool = False


def worst_exit_code(codes: Sequence[int]) -> int:
    return next((code for code in _BY_SEVERITY if code in codes), OK)


def _quoted(value: str) -> str:
    """Quote a path with accents or brackets, which Hydra's grammar would refuse."""
    if items := _LIST_OF_TEXT.fullmatch(value):
        return f"[{','.join(_quoted(item.strip()) for item in items[1].split(','))}]"
    return value if _GRAMMAR.fullmatch(value) else "'" + value.replace("'", "\\'") + "'"


def _config_name(path: Path) -> str:
    """Return a file's name for Hydra, which looks only for `.yaml` files in given folders."""
    if not isinstance(document := read_yaml(path) or {}, dict):
        raise UsageError(f"{path} must hold groups of keys, as those in configs/ do")
    if path.suffix == ".yaml":
        return path.name
    ConfigStore.instance().store("given", document)
    return "given"


def _with_users_folder_first(flags: list[str], folders: list[str]) -> list[str]:
    """Let a user's file win over a shipped one of its name. Hydra searches `--config-dir` last."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", default=next(iter(folders), None))
    parser.add_argument("--config-path", "-cp")
    given, others = parser.parse_known_args(flags)
    if not given.config_dir or given.config_path:
        return [f"--config-dir={folder}" for folder in folders] + flags
    first = os.path.abspath(folders[0] if folders else given.config_dir)
    is_second = folders and os.path.abspath(given.config_dir) != first
    second = given.config_dir if is_second else shipped("configs")
    return [f"--config-path={first}", f"--config-dir={second}", *others]


def _rewrite(arguments: Sequence[str]) -> list[str]:
    """Check each key, and let it add to a campaign file that does not mention it."""
    flags: list[str] = []
    overrides: list[str] = []
    folders: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, value = argument.partition("=")
        if argument.startswith("-") or (previous in _FLAGS_WITH_VALUE and not equals):
            if previous in ("--config-path", "-cp"):
                argument = os.path.abspath(argument)
            if previous in ("--config-name", "-cn") and os.path.isfile(argument):
                folders.append(os.path.dirname(os.path.abspath(argument)))
                argument = _config_name(Path(argument))
            flags.append(argument)
        elif key.lstrip("+").startswith("hydra") or key.startswith("~"):
            overrides.append(argument)
        elif not equals:
            raise UsageError(f"{argument!r} is not of the form key=value; see --help")
        else:
            parse.check_key(key.lstrip("+"))
            overrides.append(f"++{key.lstrip('+')}={_quoted(value)}")
    return overrides + _with_users_folder_first(flags, folders)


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

    template = f"{command.help}\n\nKeys, as key=value, with their defaults:\n\n$CONFIG\n"
    template += "Hydra's --cfg job, --config-name and --multirun work too; see --hydra-help."
    node = parse.as_typed(command.defaults) | {"hydra": {"help": {"template": template}}}
    ConfigStore.instance().store("neuri", node)
    with tempfile.TemporaryDirectory() as scratch:
        quiet = [
            f"hydra.run.dir='{scratch}'",
            f"hydra.sweep.dir='{scratch}'",
            "hydra.output_subdir=null",
            "hydra.job.chdir=false",
            "hydra/job_logging=none",
            "hydra/hydra_logging=none",
        ]
        sys.argv = [f"neuri {command.name}", *quiet, *_rewrite(arguments)]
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
    show_warnings()
    given = sys.argv[1:] if arguments is None else arguments
    with _ending_like_ctrl_c(signal.SIGTERM):
        return _guarded(lambda: _compose_and_run(command, given))
