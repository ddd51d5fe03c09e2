"""Turning the typed keys into the settings that the lower layers take."""

import math
import os
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neuri.abstract.dtypes import DType
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.cli.schema import BackendKeys, Config, GeneratorKeys
from neuri.errors import UsageError, unknown
from neuri.formats import drawing
from neuri.generators.settings import Settings

DEFAULT_BACKEND = "onnxruntime"
_MODEL_TYPES = ("onnx", "torch", "tensorflow")
_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


def listed(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)


def path(text: Any) -> Path:
    if not str(text):
        raise UsageError("a path is empty")
    return Path(str(text)).expanduser()


def duration(text: str) -> float:
    """Seconds, from `90`, `30s`, `10m` or `1h30m`."""
    match = re.fullmatch(
        rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s?)?", text.strip()
    )
    parts = zip(match.groups("0") if match else (), _UNITS.values(), strict=False)
    seconds = sum(float(amount) * unit for amount, unit in parts)
    if seconds <= 0:
        raise UsageError(
            f"fuzz.time must be a time above zero, such as 90, 30s, 10m or 1h30m, not {text!r}"
        )
    return seconds


def seed(key: str, value: int | None) -> int:
    if value is not None and value < 0:
        raise UsageError(f"{key} must be 0 or more, not {value}")
    return random.SystemRandom().getrandbits(32) if value is None else value


def positive(key: str, value: Any) -> Any:
    if value is not None and not 0 < value < math.inf:
        raise UsageError(f"{key} must be above zero, not {value}")
    return value


def jobs(config: Config) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(positive("fuzz.jobs", config.fuzz.jobs) or cores or 1)


def test_timeout(config: Config, specs: Sequence[BackendSpec], factor: float = 1) -> float:
    given = positive("fuzz.test_timeout", config.fuzz.test_timeout)
    return float(given or factor * sum(create(spec).timeout for spec in specs))


def picture(config: Config) -> str | None:
    if config.debug.viz_fmt not in drawing.FORMATS:
        raise unknown("debug.viz_fmt", config.debug.viz_fmt, drawing.FORMATS)
    return config.debug.viz_fmt if config.debug.viz else None


def generator_settings(keys: GeneratorKeys) -> Settings:
    def names(value: Any) -> tuple[str, ...]:
        return tuple(map(str, listed(value)))

    choices: dict[str, Any] = {}
    if keys.rank_choices is not None:
        choices["rank_choices"] = listed(keys.rank_choices)
    if keys.dtype_choices is not None:
        choices["dtype_choices"] = tuple(map(DType.parse, names(keys.dtype_choices)))
    return Settings(
        max_nodes=keys.max_nodes,
        method=keys.method,
        include=None if keys.include is None else names(keys.include),
        exclude=names(keys.exclude),
        max_elem_per_tensor=keys.max_elem_per_tensor,
        patch_requires=names(keys.patch_requires),
        timeout_ms=keys.timeout_ms,
        **choices,
    )


def check_model_type(config: Config) -> None:
    kind = config.model.type
    if kind is not None and kind not in _MODEL_TYPES:
        raise unknown("model.type", kind, _MODEL_TYPES)
    if kind not in (None, "onnx"):
        raise UsageError(f"this release has no {kind} models yet; use model.type=onnx")


def _spec(keys: BackendKeys, kind: str) -> BackendSpec:
    kind = str(path(kind).absolute()) if kind.endswith(".py") else kind
    spec = BackendSpec(kind, keys.optmax, keys.target, keys.options)
    create(spec)
    return spec


def backend_specs(config: Config) -> tuple[BackendSpec, ...]:
    """The back end under test, then the one to compare with if there is one."""
    check_model_type(config)
    specs = [_spec(config.backend, config.backend.type or DEFAULT_BACKEND)]
    if second := config.cmp.with_:
        if second.type is None:
            raise UsageError("cmp.with needs a type, as in cmp.with='{type:tvm}'")
        specs.append(_spec(second, second.type))
    return tuple(specs)
