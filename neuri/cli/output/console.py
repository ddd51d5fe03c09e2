"""Printing. Text from models and compilers is never taken for markup."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neuri.config.keywords import KEYWORDS

_NAMED_SETTING = re.compile(r"`(\w+)((?:\.\w+)?)=([^`]*)`")
_has_no_reader = False


def _discard_output() -> None:
    """Go on without standard output, whose reader has gone, as `head` does."""
    global _has_no_reader
    _has_no_reader = True
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def has_no_reader() -> bool:
    return _has_no_reader


def open_standard_streams() -> None:
    """Put the null device in place of a stream that the command was started without."""
    global _has_no_reader
    _has_no_reader = False
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, open(descriptor, "w" if descriptor else "r"))  # noqa: SIM115


class _Console(Console):
    def on_broken_pipe(self) -> None:
        _discard_output()


def console() -> Console:
    # Off a terminal, a table is as wide as it needs to be.
    return _Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
    )


def printable(text: str) -> str:
    """Escape control codes, which a name in a model may hold."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[str] = ()
) -> Table:
    """Make a table. The columns under the headings in `numbers` are aligned to the right."""
    made = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        made.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        made.add_row(*[Text(printable(with_keys(str(cell)))) for cell in row])
    return made


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[str] = ()
) -> None:
    console().print(table(headings, rows, numbers))


def with_keys(text: str) -> str:
    """Put the key that a user types in place of each keyword that a message names."""

    def key(named: re.Match[str]) -> str:
        keyword, entry, value = named.groups()
        if keyword not in KEYWORDS:
            return named[0]
        return ".".join(KEYWORDS[keyword]).rstrip("_") + entry + (value and f"={value}")

    return _NAMED_SETTING.sub(key, text)


def _lines(text: str) -> str:
    return "\n".join(map(printable, with_keys(text).expandtabs().split("\n")))


def say(text: str = "") -> None:
    try:
        print(_lines(text), flush=True)
    except BrokenPipeError:
        _discard_output()


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        print(_lines(text), file=sys.stderr, flush=True)


def invocation() -> str:
    """Return how to type `neuri` here. After `make`, it is in a `.venv` that is not active."""
    script = Path(sys.executable).with_name("neuri")
    if shutil.which("neuri") or not script.exists():
        return "neuri"
    here = Path.cwd()
    return shlex.quote(str(script.relative_to(here) if script.is_relative_to(here) else script))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shorten(text: str, width: int) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= width else line[: width - 3] + "..."


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(f"{record.levelname.lower()}: {self.format(record)}")


def show_warnings() -> None:
    logger = logging.getLogger("neuri")
    logger.handlers, logger.propagate = [_Warnings()], False
