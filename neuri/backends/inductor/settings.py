"""Reading and checking the user's Inductor settings."""

import keyword
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from neuri.errors import UsageError, closest

_NAME = re.compile(r"_?[A-Za-z]\w*(\._?[A-Za-z]\w*)*", re.ASCII)
_WORD = re.compile(r"[A-Za-z]\w*", re.ASCII)
# A stored finding may come from anyone, so it may not choose a program, a file, code or a server.
_REFUSED = re.compile(
    r"(^|[._])(cxx|cc|nvcc|compiler|path|paths|dir|folder|file|filename|home|url|remote|cmd|script"
    r"|flags|libs?|library|include|class|fn|hooks?|callbacks?|custom|opt_level|backend|model_name"
    r"|inject|trace|aot_inductor|test_configs)($|[._])",
    re.IGNORECASE,
)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the settings by dotted name. Raises UsageError for one that is unsafe in a script."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{name}.")
        else:
            _check_name(name)
            _check_value(name, value)
            flat[name] = value
    return flat


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or any(map(keyword.iskeyword, name.split("."))):
        raise UsageError(f"{name!r} is not the name of an Inductor setting, as cpp.simdlen is")
    if _REFUSED.search(name):
        raise UsageError(
            f"the Inductor setting {name} is refused, as it concerns a compiler, a path or code",
            "use Inductor's environment variable for it, such as CXX",
        )


def _check_value(name: str, value: Any) -> None:
    is_number = type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    is_word = type(value) is str and _WORD.fullmatch(value)
    if not (value is None or is_number or is_word):
        raise UsageError(
            f"the Inductor setting {name} must be a bool, a number, null or one word, not {value!r}"
        )


def check_known(names: Collection[str]) -> None:
    """Raise UsageError for a setting that the installed Inductor does not have."""
    from torch._inductor import config

    known = config._config
    for name in names:
        if name not in known:
            match = closest(name, known)
            advice = f"did you mean {match!r}?" if match else "see torch/_inductor/config.py"
            raise UsageError(f"unknown Inductor setting {name!r}", advice)
