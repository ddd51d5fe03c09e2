"""Finding a back end by name, entry point or file, and checking the user's settings for it."""

import importlib
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from neuri.abstract.dtypes import ALL, DType
from neuri.backends.base import Backend, BackendSpec
from neuri.errors import UsageError, unknown
from neuri.util.uploaded_files import local_path

BUILT_IN = ("onnxruntime", "tvm", "pt2", "torchjit", "xla", "tflite", "torch_eager", "tf_eager")
# The back end that runs each framework's models with no compiler.
EAGER = {"torch": "torch_eager", "tensorflow": "tf_eager"}
_ENTRY_POINT_GROUP = "neuri.backends"
_TARGETS = ("cpu", "cuda")


def compilers() -> list[str]:
    """The names of those that are built in or installed as plug-ins, without the eager modes."""
    own = [name for name in BUILT_IN if name not in EAGER.values()]
    return [*own, *sorted(entry_points(group=_ENTRY_POINT_GROUP).names)]


@cache
def find(name: str) -> type[Backend]:
    if name in BUILT_IN:
        return importlib.import_module(f"neuri.backends.{name}").BACKEND
    plug_ins = entry_points(group=_ENTRY_POINT_GROUP)
    if name.endswith(".py") and not Path(local_path(name)).is_file():
        raise UsageError(f"there is no back-end file {name}")
    if not name.endswith(".py") and name not in plug_ins.names:
        raise unknown("back end", name, (*BUILT_IN, *plug_ins.names))
    try:
        if name.endswith(".py"):
            found = runpy.run_path(local_path(name)).get("BACKEND")
        else:
            found = plug_ins[name].load()
    except Exception as error:
        raise UsageError(f"cannot load the back end {name}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Backend) and hasattr(found, "name")):
        raise UsageError(f"{name} must set BACKEND to a subclass of Backend that has a name")
    if found.__abstractmethods__:
        raise UsageError(
            f"the back end in {name} lacks {', '.join(sorted(found.__abstractmethods__))}"
        )
    return found


def _check_options(kind: type[Backend], options: Mapping[str, Any]) -> None:
    defaults = {"level": kind.levels[0], **kind.defaults}
    for key, value in options.items():
        if key not in defaults:
            raise unknown(f"option of {kind.name}", key, defaults)
        wanted = type(defaults[key])
        if wanted is tuple:
            fits = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        else:
            fits = type(value) is wanted or (wanted is float and type(value) is int)
        if not fits:
            expected = "a list of strings" if wanted is tuple else f"of type {wanted.__name__}"
            raise UsageError(f"option {key} of {kind.name} must be {expected}, not {value!r}")
    if options.get("level", kind.levels[0]) not in kind.levels:
        raise unknown(f"level of {kind.name}", options["level"], kind.levels)


def create(spec: BackendSpec) -> Backend:
    kind = find(spec.type)
    if spec.target not in (*_TARGETS, *kind.targets):
        raise unknown("target", spec.target, _TARGETS)
    if spec.target not in kind.targets:
        raise UsageError(f"the {kind.name} back end runs on {', '.join(kind.targets)} only")
    if spec.format not in kind.formats:
        raise UsageError(
            f"{kind.name} takes {' and '.join(kind.formats)} models, not {spec.format}"
        )
    if spec.gradients and not kind.has_gradients:
        raise UsageError(f"{kind.name} has no gradients; mgen.grad_check is for pt2 and torchjit")
    _check_options(kind, spec.options)
    return kind(spec)


def eager_of(backend: Backend) -> Backend:
    """Its models' framework with no compiler, or the back end itself if there is no other."""
    spec = backend.spec
    if spec.format == "onnx" or spec.type == EAGER[spec.format]:
        return backend
    # An exporter runs on the CPU, wherever its model then goes.
    target = spec.target if spec.format == backend.formats[0] else "cpu"
    return create(replace(spec, type=EAGER[spec.format], optmax=True, target=target, options={}))


def at_level(spec: BackendSpec, level: str, without: Sequence[str] = ()) -> BackendSpec:
    """The back end at a level of its ladder, with some of its passes switched off."""
    backend = create(spec)
    if level == backend.level and not without:
        return spec
    options = {**spec.options, "level": level}
    if without:
        options[backend.pass_switch] = (*backend.options[backend.pass_switch], *without)
    python = spec.python or (sys.executable if backend.one_level_per_process else None)
    return replace(spec, options=options, python=python)


def storable(spec: BackendSpec) -> BackendSpec:
    """Without the options that write files."""
    unstored = find(spec.type).unstored
    return replace(spec, options={k: v for k, v in spec.options.items() if k not in unstored})


def usable_dtypes(
    specs: Sequence[BackendSpec], named: Sequence[DType] | None = None
) -> tuple[DType, ...]:
    """Those of the named dtypes that the back ends take, or else their usual ones."""
    kinds = [find(spec.type) for spec in specs]
    left_out = {name for kind in kinds for name in kind.lacks + kind.rare * (named is None)}
    return tuple(dtype for dtype in (ALL if named is None else named) if dtype not in left_out)


def with_eager(specs: Sequence[BackendSpec]) -> list[BackendSpec]:
    """All that a sandbox must load for these."""
    everything = list(specs)
    for eager in map(eager_of, map(create, specs)):
        if eager.spec not in everything:
            everything.append(eager.spec)
    return everything
