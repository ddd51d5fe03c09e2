"""Finding a back end by name, entry point or file, and checking the user's settings for it."""

import importlib
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from neuri.backends.base import Backend, BackendSpec
from neuri.backends.plug_in_files import run_file
from neuri.errors import UsageError, unknown
from neuri.util.uploaded_files import local_path

# In a campaign over all of them, each has its first turn in this order.
_COMPILERS = (
    *("onnxruntime", "opencv", "openvino", "tvm", "onnxslim", "onnxsim", "onnxscript"),
    *("torchjit", "pt2", "iree", "tflite", "xla"),
)
BUILT_IN = (*_COMPILERS, "torch_eager", "tf_eager")
_ENTRY_POINT_GROUP = "neuri.backends"
_TARGETS = ("cpu", "cuda")


def compilers() -> list[str]:
    """Name the back ends that are built in or installed as plug-ins, without the eager modes."""
    return [*_COMPILERS, *sorted(entry_points(group=_ENTRY_POINT_GROUP).names)]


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
            found = run_file(local_path(name)).get("BACKEND")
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
        elif defaults[key] is None:
            # A switch that may also be left unset.
            wanted, fits = bool, value is None or type(value) is bool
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
        raise UsageError(
            f"{kind.name} has no gradients; `grad_check=` is for pt2, torchjit and xla"
        )
    _check_options(kind, spec.options)
    return kind(spec)
