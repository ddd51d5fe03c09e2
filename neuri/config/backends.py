"""Turning the keys of back ends and model types into specs, inferring what is left out."""

import shutil
import sys
from dataclasses import replace

from neuri.backends.base import BackendSpec
from neuri.backends.registry import BUILT_IN, create, find
from neuri.config.schema import BackendKeys, Config
from neuri.config.settings import path
from neuri.errors import UsageError, unknown
from neuri.formats.registry import FORMATS, get_format


def type_of(name: str) -> str:
    return str(path(name).absolute()) if name.endswith(".py") else name


def interpreter(setting: str, text: str | None) -> str | None:
    """Return the Python of an environment, given as its interpreter or its folder."""
    if text is None:
        return None
    given = path(text)
    program = given / "bin" / "python" if given.is_dir() else given
    # A Path drops the `./` that tells a file here from a name on PATH.
    found = shutil.which(program.absolute() if "/" in text else program)
    if found is None:
        raise UsageError(f"{setting}: {text} is not a program or a virtual environment")
    # Not resolved: a link to the interpreter is what selects a virtual environment.
    return str(path(found).absolute())


def check_backend_keys(config: Config) -> None:
    """Refuse a typo before any file is read."""
    if config.cmp.with_ and config.cmp.with_.type is None:
        raise UsageError("`compare_with=` needs a type, as in `compare_with='{type:tvm}'`")
    for keys in (config.backend, config.cmp.with_):
        if keys and keys.type:
            kind = find(type_of(keys.type))
            if kind.formats[0] not in FORMATS:
                raise unknown(f"model type of {kind.name}", kind.formats[0], FORMATS)
    # A plug-in may have added this one.
    if config.model.type is not None:
        get_format(config.model.type)


def _spec(keys: BackendKeys, name: str, model_type: str | None, insist: bool) -> BackendSpec:
    """Make one spec. Unless we `insist`, a back end that lacks the model type gets its own."""
    kind = find(type_of(name))
    formats, options = kind.formats, dict(keys.options)
    for key, value in keys.options.items():
        if key in kind.paths and value and isinstance(value, str):
            options[key] = str(path(value).absolute())
        elif isinstance(kind.defaults.get(key), tuple) and isinstance(value, str):
            options[key] = [value]
    chosen = model_type if model_type and (insist or model_type in formats) else formats[0]
    python = interpreter("`python=`", keys.python)
    return BackendSpec(type_of(name), keys.optmax, keys.target, options, chosen, python=python)


def backend_specs(
    config: Config, file_type: str | None = None, compiled: bool = True
) -> tuple[BackendSpec, ...]:
    """Return the back end under test, then the one to compare with if there is one.

    `file_type` is that of a model at hand. Unless `compiled`, a framework defaults to eager mode.
    """
    check_backend_keys(config)
    stated, gradients = config.model.type, config.mgen.grad_check
    default = next(each for each in FORMATS.values() if each.has_gradients or not gradients)
    model_type = stated or file_type or (default.name if gradients else None)
    form = get_format(model_type) if model_type else default
    name = config.backend.type or (form.compiler if compiled else form.eager or form.compiler)
    specs = [replace(_spec(config.backend, name, model_type, bool(stated)), gradients=gradients)]
    if (keys := config.cmp.with_) and keys.type:
        first, second = specs[0], _spec(keys, keys.type, specs[0].format, insist=False)
        kind = find(second.type)
        second = replace(second, gradients=gradients and kind.has_gradients)
        if kind.one_level_per_process and second.type == first.type and not second.python:
            second = replace(second, python=sys.executable)
        specs.append(second)
    for spec in specs:
        create(spec)
    return tuple(specs)


def specs_for_file(
    config: Config, model_type: str, file_format: str | None
) -> tuple[BackendSpec, ...]:
    """Return the back ends for a file. Only some take a framework's own `file_format`."""
    takers = get_format(model_type).file_backends.get(file_format or "", ())
    if takers and not config.backend.type:
        config = replace(config, backend=replace(config.backend, type=takers[0]))
    specs = backend_specs(config, model_type)
    for spec in specs:
        if takers and spec.type in BUILT_IN and spec.type not in takers:
            raise UsageError(f"{file_format} is for {', '.join(takers)}, not {spec.type}")
    return specs
