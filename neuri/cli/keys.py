"""What each key means and which commands use it, for `--help` and docs/commands.md."""

import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec

_WIDTH = 100
_LINK = re.compile(r"\[([^\[\]]*)\]\([^)]*\)")


class Key(msgspec.Struct, forbid_unknown_fields=True):
    # This and the default are Markdown.
    meaning: str
    example: str
    # Their names, with spaces between them.
    commands: str
    default: str = ""


@cache
def by_heading() -> dict[str, dict[str, Key]]:
    text = Path(__file__).with_suffix(".yaml").read_bytes()
    return msgspec.yaml.decode(text, type=dict[str, dict[str, Key]])


def _used_by(command: str, keys: dict[str, Key]) -> dict[str, Key]:
    return {name: key for name, key in keys.items() if command in key.commands.split()}


def is_used(command: str, typed: str) -> bool:
    """Return whether the command uses the key, the group that holds it, or a key within it."""
    return any(
        f"{typed}.".startswith(own := f"{name.removesuffix('.*')}.") or own.startswith(f"{typed}.")
        for keys in by_heading().values()
        for name in _used_by(command, keys)
    )


def _paragraph(markdown: str) -> str:
    text, indent = _LINK.sub(r"\1", markdown).replace("`", ""), " " * 6
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)


def help_lines(command: str, summary: str) -> Iterator[str]:
    yield f"usage: neuri {command} [key=value ...]\n\n{summary.strip()}"
    for heading, keys in by_heading().items():
        if used := _used_by(command, keys):
            yield f"\n{heading}"
        for name, key in used.items():
            yield f"  {name}"
            yield _paragraph(f"{key.meaning}.")
            yield _paragraph(f"{key.default and f'Default: {key.default}. '}Example: {key.example}")
    yield "\n--config-name FILE reads keys from a YAML file, and --cfg job prints their values."
    yield "--hydra-help has Hydra's other flags, such as --multirun."


def with_tables(page: str) -> str:
    """Return the page with everything from its first table of keys on written afresh."""
    lines = []
    for heading, keys in by_heading().items():
        lines += ["", f"### {heading}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, key in keys.items():
            lines.append(f"| `{name}` | {key.default} | {key.meaning} |".replace("|  |", "| |"))
    return "\n".join([page.partition("\n\n### ")[0], *lines, ""])


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text()))
