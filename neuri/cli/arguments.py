"""Rewriting a command line, so that Hydra uses the values and the file that were typed."""

import argparse
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from neuri.cli import keys, parse
from neuri.errors import UsageError
from neuri.util.atomic_write import shipped
from neuri.util.safe_read import read_yaml

_FLAGS_WITH_VALUE = {
    *("--cfg", "--package", "--config-name", "--config-path", "--config-dir", "--info"),
    *("-c", "-p", "-cn", "-cp", "-cd", "-i"),
}
# Text that Hydra's grammar takes without quotes, or that uses the grammar on purpose.
_GRAMMAR = re.compile(
    r"""[\w/:+.\\$%*@?|, -]*|['"\[{].*|.*\$\{.*|(range|choice|glob)\(.*""", re.ASCII
)
_LIST_OF_TEXT = re.compile(r"""\[([^'"\[\]{}]*)\]""")
# Text that Hydra would take for a number or a truth value.
_LITERAL = re.compile(r"[+-]?([\d_.]+(e[+-]?[\d_]+)?|inf|nan)|true|false", re.IGNORECASE)


def _quoted(value: str, is_text: bool) -> str:
    """Quote a value that Hydra's grammar would refuse, as with accents, or change, as 1.20."""
    if items := _LIST_OF_TEXT.fullmatch(value):
        return f"[{','.join(_quoted(item.strip(), is_text) for item in items[1].split(','))}]"
    if not _GRAMMAR.fullmatch(value):
        return "'" + value.replace("'", "\\'") + "'"
    # With --multirun, commas part the values.
    parts = value.split(",")
    return ",".join(f"'{p}'" if is_text and _LITERAL.fullmatch(p) else p for p in parts)


def _with_text_as_written(value: Any, written: Any, key: str = "") -> Any:
    """Put back the text of each value that a key takes as text, and drop the empty groups."""
    if isinstance(value, dict) and isinstance(written, dict):
        return {
            name: _with_text_as_written(item, written.get(name, item), f"{key}.{name}".lstrip("."))
            for name, item in value.items()
            if item is not None or not parse.is_group(f"{key}.{name}".lstrip("."))
        }
    return written if value is not None and parse.is_text(key) else value


def _stored(path: Path) -> str:
    """Hand Hydra a user's file, and return its name there."""
    if not isinstance(document := read_yaml(path) or {}, dict):
        raise UsageError(f"{path} must hold groups of keys, as those in configs/ do")
    as_written = _with_text_as_written(document, read_yaml(path, as_text=True))
    ConfigStore.instance().store("given", as_written)
    return "given"


def _with_users_file(flags: list[str]) -> list[str]:
    """Let a user's file win over a shipped one of its name. Hydra searches `--config-dir` last."""
    parser = argparse.ArgumentParser("neuri", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", action="append", default=[])
    given, others = parser.parse_known_args(flags)
    folders, name = [Path(each).expanduser() for each in given.config_path], given.config_name
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"there is no folder {folder}")
    if name is not None:
        typed = Path(name).expanduser()
        names = [typed, Path(f"{typed}.yaml")]
        files = [folder / each for folder in folders for each in names]
        # A bare word is no path: it names a file in a given folder, or a shipped one.
        files += names if os.sep in name else [typed] * bool(typed.suffix)
        if file := next((each for each in files if each.is_file()), None):
            name, folders = _stored(file), [file.parent, *folders]
        elif os.sep in name:
            raise UsageError(f"there is no file {name}")
        others.append(f"--config-name={name}")
    searched = list(dict.fromkeys(map(os.path.abspath, [*folders, shipped("configs")])))
    places = zip(("--config-path", "--config-dir"), searched, strict=False)
    return [*others, *[f"{flag}={folder}" for flag, folder in places]]


def for_hydra(command: str, arguments: Sequence[str]) -> list[str]:
    """Check each key, and let it add to a campaign file that does not mention it."""
    flags: list[str] = []
    overrides: list[str] = []
    unused: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, value = argument.partition("=")
        is_path = previous.startswith("--config-") and "=" not in previous
        if argument.startswith("-") or is_path or (previous in _FLAGS_WITH_VALUE and not equals):
            flags.append(argument)
        elif key.lstrip("+").startswith("hydra") or key.startswith("~"):
            overrides.append(argument)
        elif not equals:
            raise UsageError(f"{argument!r} is not of the form key=value; see --help")
        else:
            parse.check_key(key := key.lstrip("+"))
            overrides.append(f"++{key}={_quoted(value, parse.is_text(key))}")
            unused += [] if keys.is_used(command, key) else [key]
    for key in unused:
        logging.getLogger("neuri").warning("%s does not use %s; see --help", command, key)
    return overrides + _with_users_file(flags)
