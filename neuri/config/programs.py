"""Turning the keys into the settings of the generator of programs."""

from collections.abc import Sequence
from pathlib import Path

from neuri.abstract.dtypes import ALL, COMPLEX, DType
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.backends.specs import usable_dtypes
from neuri.config.schema import Config
from neuri.config.values import listed, names, path
from neuri.errors import UsageError
from neuri.formats.model_file import open_model
from neuri.formats.registry import get_format
from neuri.generators.programs.settings import ProgramSettings
from neuri.ops import select

# Where the user names operators of both kinds, or brings a function.
_NAMED_SHARE = 0.9


def takes_recorded(specs: Sequence[BackendSpec]) -> bool:
    """Whether all the back ends can be given recorded calls."""
    return all(
        get_format(spec.format).has_recorded_calls
        and (create(spec).takes_programs or not spec.gradients)
        for spec in specs
    )


def _is_in_catalogue(name: str) -> bool:
    try:
        return bool(select([name]))
    except UsageError:
        # A near miss of a catalogue's name is the catalogue's to refuse.
        return name.startswith("core.") or name[:1].isupper()


def split_names(
    value: object, specs: Sequence[BackendSpec]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Part operators' names into the catalogue's and PyTorch's."""
    given = names(value)
    theirs = tuple(name for name in given if not _is_in_catalogue(name))
    if not takes_recorded(specs):
        for name in (name for name in theirs if name.startswith("torch.")):
            raise UsageError(f"{name} is PyTorch's own operator, and needs a PyTorch model")
        return given, ()
    return tuple(name for name in given if name not in theirs), theirs


def user_file(config: Config) -> Path | None:
    """Return `mgen.from_model`, if it is a file with a function of the user's own."""
    given = config.mgen.from_model and path(config.mgen.from_model)
    is_function = given and given.suffix == ".py" and (g := open_model(given).graph) and g.code
    return given if given and is_function else None


def program_settings(
    config: Config, specs: Sequence[BackendSpec], max_nodes: int, for_campaign: bool
) -> ProgramSettings | None:
    """Return None if no test is to be a program."""
    keys, function = config.mgen, user_file(config)
    if not takes_recorded(specs):
        if function:
            raise UsageError(f"{function} is PyTorch code; choose a `backend=` such as pt2")
        return None
    backends = [create(spec) for spec in specs]
    ours, theirs = split_names(keys.include, specs)
    if function or theirs:
        share = _NAMED_SHARE if ours else 1.0
    else:
        is_default = for_campaign and keys.include is None and keys.from_model is None
        share = min(each.recorded_share for each in backends) if is_default else 0.0
    if (
        share
        and names(keys.dtype_choices)
        and all(DType.parse(n).is_complex for n in names(keys.dtype_choices))
    ):
        share = 1.0
    is_native = all(each.spec.format == each.formats[0] for each in backends)
    every = (*usable_dtypes(specs, ALL), *(COMPLEX if is_native else ()))
    wanted = [DType.parse(name) for name in names(keys.dtype_choices)]
    usual = [dtype for dtype in every if dtype in COMPLEX or dtype in usable_dtypes(specs)]
    graph = function and open_model(function).graph
    settings = ProgramSettings(
        share=share,
        include=theirs or None,
        exclude=split_names(keys.exclude, specs)[1],
        mixes_catalogue=bool(ours) or not theirs,
        dtypes=tuple(dtype for dtype in wanted or usual if dtype in every),
        result_dtypes=every,
        ranks=None if keys.rank_choices is None else listed(keys.rank_choices),
        max_nodes=max_nodes,
        max_size=keys.max_elem_per_tensor,
        motifs=keys.motifs,
        whole_programs=all(each.takes_programs for each in backends),
        screens=for_campaign and backends[0].decomposes,
        writes_inputs=all(each.writes_inputs for each in backends),
        always_gradients=keys.grad_check,
        user_function=graph or None,
    )
    return settings if share else None
