"""Loading the user's constraint patches, and evaluating them on a call."""

import runpy
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.extension import _collecting
from neuri.abstract.op import Call
from neuri.abstract.smt_term import Term
from neuri.errors import UsageError, closest, unknown
from neuri.ops import select
from neuri.util.atomic_write import shipped
from neuri.util.uploaded_files import local_path

_SCOPES = ("global", "onnxruntime", "tvm", "pt2", "torchjit", "xla", "tflite")


class _Attributes:
    """What a patch sees as `self`."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Any:
        call, op = self._call, self._call.op
        if name in op.aliases:
            return op.aliases[name](call)
        if name in op.attrs:
            return call[name]
        error = unknown(f"attribute of {op.name}", name, {**op.attrs, **op.aliases})
        raise AttributeError(str(error))


def _describe(error: BaseException, path: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == path]
    return f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


class Patch(NamedTuple):
    path: str
    function: Callable[..., Any]

    def __str__(self) -> str:
        return f"the patch {self.function.__name__} in {self.path}"

    def conditions(self, call: Call) -> list[Any]:
        types = [tensor for tensor in call.inputs if tensor is not None]
        try:
            result = self.function(_Attributes(call), types)
            conditions = list(result) if isinstance(result, Iterable) else [result]
        except Exception as error:
            raise UsageError(f"a patch failed: {_describe(error, self.path)}") from error
        for condition in conditions:
            value = condition.value if isinstance(condition, Term) else condition
            if not isinstance(value, bool | np.bool_):
                raise UsageError(f"{self} must return a list of conditions, but gave {value!r}")
        return [item if isinstance(item, Term) else bool(item) for item in conditions]


def locate(name: str) -> str:
    for path in (Path(local_path(name)).expanduser(), shipped("patches") / name):
        if path.is_file():
            return str(path)
    raise UsageError(f"`patch_requires=`: there is no file {name}")


def load_patches(names: Iterable[str], backend: str | None) -> dict[str, list[Patch]]:
    """Run the patch files, and return by operator the patches that hold for this back end."""
    patches: dict[str, list[Patch]] = {}
    for path in map(locate, names):
        with _collecting() as declared:
            try:
                runpy.run_path(path)
            except Exception as error:
                raise UsageError(f"cannot load a patch: {_describe(error, path)}") from error
        if not declared:
            raise UsageError(f"{path} declares no patch; decorate a function with @patch_requires")
        for scope, operator, function in declared:
            try:
                # Any other name may be a plug-in's, so only a near miss counts as a typo.
                if scope not in (*_SCOPES, backend) and closest(scope, _SCOPES, 0.75):
                    raise unknown("back end", scope, _SCOPES)
                ops = select([operator])
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from error
            for op in ops if scope in ("global", backend) else ():
                patches.setdefault(op.name, []).append(Patch(path, function))
    return patches
