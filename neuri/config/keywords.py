"""The settings as Python keywords.

A message names a setting as a keyword in backticks, as in `max_nodes=` or `method=concolic`. The
commands show it as the key that their users type.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from neuri.config.schema import BackendKeys, Config, FuzzKeys, GeneratorKeys
from neuri.errors import UsageError, unknown

# For each keyword, its group and its name there.
Keywords = Mapping[str, tuple[str, str]]


def _of(group: str, keys: type, *left_out: str) -> Keywords:
    fields = dataclasses.fields(keys)
    return {each.name: (group, each.name) for each in fields if each.name not in left_out}


OF_A_BACKEND: Keywords = {
    **_of("backend", BackendKeys, "type"),
    "backend": ("backend", "type"),
    "model_type": ("model", "type"),
}
OF_A_MODEL: Keywords = {
    "path": ("model", "path"),
    "sizes": ("model", "sizes"),
    "inputs": ("cmp", "raw_input"),
    "oracle": ("cmp", "oracle"),
    "seed": ("mgen", "seed"),
}
OF_THE_GENERATOR = _of("mgen", GeneratorKeys, "save")
OF_A_CAMPAIGN: Keywords = {
    **_of("fuzz", FuzzKeys, "seed", "fail_on_finding"),
    "compare_with": ("cmp", "with_"),
    "known_folder": ("known", "folder"),
    "viz": ("debug", "viz"),
    "viz_fmt": ("debug", "viz_fmt"),
    "junit": ("out", "junit"),
}
KEYWORDS: Keywords = {
    **OF_A_BACKEND,
    **OF_A_MODEL,
    **OF_THE_GENERATOR,
    **OF_A_CAMPAIGN,
    "builds": ("bisect", "builds"),
}
# A number of seconds will do for these.
_DURATIONS = ("time", "reduce_time", "cluster_wait")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    is_list = isinstance(value, list | tuple | range | set | frozenset)
    return list(map(_plain, value)) if is_list else value


def configured(config: Config, given: Mapping[str, Any], allowed: Sequence[Keywords]) -> Config:
    """Return the settings with these keywords applied. Raises UsageError for a wrong one."""
    places = {name: place for group in allowed for name, place in group.items()}
    for name, value in given.items():
        if name not in places:
            raise unknown("keyword", name, places)
        group, field = places[name]
        keys = getattr(config, group)
        value = str(value) if name in _DURATIONS and value is not None else _plain(value)
        try:
            changed = msgspec.convert(dataclasses.asdict(keys) | {field: value}, type(keys))
        except msgspec.ValidationError as error:
            raise UsageError(f"`{name}=`: {str(error).partition(' - at ')[0]}") from error
        config = dataclasses.replace(config, **{group: changed})
    return config
