"""Between the keys that a user types and the typed Config, with a suggestion for each typo."""

import dataclasses
from collections.abc import Iterator
from functools import cache
from typing import Any, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neuri.config.schema import ALL_BACKENDS, BackendKeys, CompareKeys, Config
from neuri.errors import UsageError, closest, unknown

_OPEN_ENDED = ("backend.options", "cmp.with.options", "model.sizes")
_LISTS_OF_NUMBERS = ("mgen.rank_choices", "mgen.opset")


def as_typed(config: Config) -> dict[str, Any]:
    """Return the configuration under the names that a user types."""
    tree = dataclasses.asdict(config)
    tree["cmp"] = {name.rstrip("_"): value for name, value in tree["cmp"].items()}
    return tree


def _paths(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        path = f"{prefix}{name}"
        yield path, value
        if isinstance(value, dict) and path not in _OPEN_ENDED:
            yield from _paths(value, f"{path}.")


@cache
def _known() -> dict[str, Any]:
    return dict(_paths(as_typed(Config(cmp=CompareKeys(with_=BackendKeys())))))


def is_group(key: str) -> bool:
    return isinstance(_known().get(key), dict) and key != "cmp.with"


def is_text(key: str) -> bool:
    """Return whether the key takes text or a list of it, as a path or a name."""
    group, _, name = key.replace("cmp.with.", "backend.").partition(".")
    declared = get_type_hints(Config).get(group)
    hint = get_type_hints(declared).get(name) if declared else None
    return hint in (str, str | None) or (hint is Any and key not in _LISTS_OF_NUMBERS)


def check_key(key: str) -> None:
    if key in _known() or key.startswith(tuple(f"{path}." for path in _OPEN_ENDED)):
        return
    leaves = [path for path in _known() if "." in path]
    # A right name under the wrong section, or under none, is the commonest slip.
    last = key.rpartition(".")[2]
    misplaced = [path for path in leaves if path.endswith(f".{last}")]
    if misplaced and not closest(key, leaves, 0.85):
        raise UsageError(f"unknown key {key!r}; did you mean {closest(key, misplaced, 0)!r}?")
    raise unknown("key", key, leaves)


def _check_backend_type(key: str, keys: BackendKeys | None, takes_several: bool) -> None:
    """Refuse `all` and lists where one back end is needed, and make any other value text."""
    if not keys or keys.type is None:
        return
    if isinstance(keys.type, dict):
        raise UsageError(f"{key} takes a name, as in {key}=tvm")
    if not isinstance(keys.type, list):
        keys.type = str(keys.type)
    if not takes_several and (keys.type == ALL_BACKENDS or isinstance(keys.type, list)):
        raise UsageError(f"{key} takes one back end here; backend.type takes several in fuzz")


def parse(tree: dict[str, Any], defaults: Config, takes_several_backends: bool = False) -> Config:
    for path, value in _paths(tree):
        if not (isinstance(value, dict) and value and path not in _known()):
            check_key(path)
        section = _known().get(path)
        holds_keys = isinstance(value, dict) or (value is None and path == "cmp.with")
        if isinstance(section, dict) and not holds_keys:
            example = f"{path}.{next(iter(section), 'NAME')}=..."
            raise UsageError(f"{path} is a group of keys; set them as in {example}")
    if "with" in tree.get("cmp", {}):
        tree["cmp"]["with_"] = tree["cmp"].pop("with")
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(defaults), tree))
    except OmegaConfBaseException as error:
        key = str(error.full_key).replace("with_", "with")
        raise UsageError(f"{key}: {str(error).splitlines()[0]}") from error
    assert isinstance(config, Config)
    _check_backend_type("backend.type", config.backend, takes_several_backends)
    _check_backend_type("cmp.with.type", config.cmp.with_, takes_several=False)
    return config
