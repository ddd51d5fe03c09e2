"""Deriving one back end's settings from another's."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from neuri.abstract.dtypes import ALL, DType
from neuri.backends.base import Backend, BackendSpec
from neuri.backends.registry import create, find
from neuri.formats.registry import get_format


def eager_of(backend: Backend) -> Backend:
    """Return the back end that runs its models with no compiler, or itself if there is none."""
    spec, eager = backend.spec, get_format(backend.spec.format).eager
    if not eager or spec.type == eager:
        return backend
    # An exporter runs on the CPU, wherever its model then goes.
    target = spec.target if spec.format == backend.formats[0] else "cpu"
    return create(replace(spec, type=eager, optmax=True, target=target, options={}))


def with_eager(specs: Sequence[BackendSpec]) -> list[BackendSpec]:
    """Return the back ends and their eager modes: all that a sandbox must load for them."""
    everything = list(specs)
    for eager in map(eager_of, map(create, specs)):
        if eager.spec not in everything:
            everything.append(eager.spec)
    return everything


def at_level(spec: BackendSpec, level: str, without: Sequence[str] = ()) -> BackendSpec:
    """Return the back end at an optimisation level, with some of its passes switched off."""
    backend = create(spec)
    if level == backend.level and not without:
        return spec
    options = {**spec.options, "level": level}
    if without:
        options[backend.pass_switch] = (*backend.options[backend.pass_switch], *without)
    python = spec.python or (sys.executable if backend.one_level_per_process else None)
    return replace(spec, options=options, python=python)


def unoptimised(spec: BackendSpec) -> BackendSpec:
    return at_level(spec, find(spec.type).levels[0])


def with_shortcut(spec: BackendSpec) -> BackendSpec:
    """Return the back end with the options that make it quicker, unless the user has set them."""
    return replace(spec, options={**find(spec.type).shortcut, **spec.options})


def without_shortcut(spec: BackendSpec) -> BackendSpec:
    shortcut = find(spec.type).shortcut.items()
    return replace(
        spec, options=dict(item for item in spec.options.items() if item not in shortcut)
    )


def storable(spec: BackendSpec) -> BackendSpec:
    """Return the back end without the options that write files."""
    unstored = find(spec.type).unstored
    return replace(spec, options={k: v for k, v in spec.options.items() if k not in unstored})


def usable_dtypes(
    specs: Sequence[BackendSpec], named: Sequence[DType] | None = None
) -> tuple[DType, ...]:
    """Return those of the named dtypes that the back ends take, or else their usual ones."""
    kinds = [find(spec.type) for spec in specs]
    left_out = {name for kind in kinds for name in kind.lacks}
    if named is None:
        left_out.update(name for kind in kinds for name in kind.rare)
    for spec in specs:
        left_out.update(set(ALL) - set(get_format(spec.format).dtypes))
    return tuple(dtype for dtype in (ALL if named is None else named) if dtype not in left_out)
