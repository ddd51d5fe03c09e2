"""From a test's number and seed to a program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from random import Random

from neuri.abstract.dtypes import F32
from neuri.errors import UsageError, unknown
from neuri.generators.builder import Generated
from neuri.generators.context import GaveUp, GenContext
from neuri.generators.programs import arguments, calls, near_misses
from neuri.generators.programs.builder import ProgramBuilder
from neuri.generators.programs.chains import Chains
from neuri.generators.programs.database import Database, load_database
from neuri.generators.programs.motifs import MOTIFS
from neuri.generators.programs.redraw import draw_dtype
from neuri.generators.programs.settings import ProgramSettings
from neuri.generators.space import Space
from neuri.ops.recorded import WRITES
from neuri.oracles.base import Eager
from neuri.oracles.eager import differs_when_decomposed


class _Kind(Enum):
    SINGLES = auto()
    MOTIF = auto()
    CHAIN = auto()
    WRITES = auto()
    LOOPS = auto()


# Independent calls share a test, since much of a compile's cost is fixed.
_SINGLES_IN_A_TEST = 5
# The share of each kind of test, after the first pass over all entries.
_SHARES = {_Kind.SINGLES: 25, _Kind.MOTIF: 25, _Kind.CHAIN: 20, _Kind.WRITES: 15, _Kind.LOOPS: 15}
_USER_SHARE = 0.8
# The share of tests that are chosen by screening, and the most calls that one of them looks at.
_SCREENED_SHARE, _SCREENED_CALLS = 0.3, 100
# A decomposition does not depend on how large a tensor is, and small ones are quicker.
_SCREENED_SIZE = 1024
_RESTARTS = 8
# Storage that inputs share matters most to a program that writes.
_SHARED_IF_WRITTEN = 0.25
_LAYOUT_SHARE, _GRADIENT_SHARE = 0.3, 0.2
# The changes to how a program is called, each with its chance.
_WAYS_OF_CALLING: tuple[tuple[Callable[[ProgramBuilder, Random], object], float], ...] = (
    (arguments.pass_a_number, 0.07),
    (arguments.share_storage, 0.05),
    (arguments.call_at_other_sizes, 0.08),
    (arguments.call_with_other_layouts, 0.02),
    (arguments.break_graph, 0.05),
    (arguments.require_gradients, _GRADIENT_SHARE),
)


def _named(database: Database, names: Sequence[str]) -> set[str]:
    """Return the entries that are named, each by its own name or by its function's."""
    chosen = set()
    for name in names:
        wanted = {name, f"torch.{name}", name.removeprefix("torch.")}
        found = {e for e, function in database.functions.items() if wanted & {e, function}}
        if not found:
            known = database.functions.values() if name.startswith("torch.") else database.names
            raise unknown("operator", name, dict.fromkeys(known))
        chosen |= found
    return chosen


@lru_cache(maxsize=8)
def _entries(path: str, include: tuple[str, ...] | None, exclude: tuple[str, ...]) -> list[str]:
    database = load_database(Path(path))
    wanted = set(database.names) if include is None else _named(database, include)
    if not (names := sorted(wanted - _named(database, exclude))):
        raise UsageError("no operator is left to use; `exclude=` removes all")
    return names


def entries_of(settings: ProgramSettings) -> list[str]:
    """List the entries that may be drawn. Raises UsageError for a name that is none."""
    return _entries(settings.database, settings.include, settings.exclude)


class _Generator:
    def __init__(self, space: Space, settings: ProgramSettings, seed: int, eager: Eager) -> None:
        self._space, self._settings, self._eager = space, settings, eager
        self._seed, self._random = seed, Random(seed)
        self._database = load_database(Path(settings.database))
        self._names = entries_of(settings)

    def _singles(self, builder: ProgramBuilder, index: int, campaign_seed: int) -> None:
        """Add the next entries in an order that goes through all of them before any comes again."""
        order = Random(campaign_seed).sample(self._names, len(self._names))
        count = min(_SINGLES_IN_A_TEST, self._settings.max_nodes)
        for at in range(index * count, (index + 1) * count):
            calls.add_single(builder, self._random, self._database[order[at % len(order)]])

    def _chains(self, builder: ProgramBuilder) -> Chains:
        context = GenContext(self._space, self._seed) if self._settings.mixes_catalogue else None
        return Chains(builder, self._random, self._database, self._names, context)

    def _motif(self, builder: ProgramBuilder) -> str:
        random, dtypes = self._random, self._settings.dtypes
        name = random.choice(list(MOTIFS))
        for dtype in (draw_dtype(random, dtypes), F32 if F32 in dtypes else dtypes[0]):
            case = near_misses.from_motif(random, MOTIFS[name], dtype)
            if len(case.graph.nodes) <= self._settings.max_nodes and near_misses.adopt_near(
                builder, random, case
            ):
                break
        if random.random() < 0.25:
            self._chains(builder).grow(len(builder.graph.nodes) + 1)
        return name

    def _around_user_function(self, builder: ProgramBuilder) -> None:
        assert self._settings.user_trace is not None
        random, case = self._random, near_misses.from_trace(self._settings.user_trace)
        options = (near_misses.resized(random, case), case)
        any(near_misses.adopt_near(builder, random, option) for option in options)
        self._chains(builder).grow(len(builder.graph.nodes) + random.randint(0, 2))

    def _vary_calls(self, builder: ProgramBuilder) -> None:
        settings, random = self._settings, self._random
        if random.random() < _LAYOUT_SHARE:
            arguments.vary_layouts(builder, random)
        writes = any(node.attrs.get(WRITES) for node in builder.graph.nodes)
        for change, share in _WAYS_OF_CALLING if settings.whole_programs else ():
            if change is arguments.require_gradients and settings.always_gradients:
                share = 1.0
            if change is arguments.share_storage and writes:
                share = _SHARED_IF_WRITTEN
            if change is arguments.pass_a_number and not settings.is_free:
                share = 0.0
            if random.random() < share:
                change(builder, random)

    def screened(self) -> Generated | None:
        """At times, look for a single call that torch.compile is likely to get wrong."""
        settings, random = self._settings, self._random
        if not settings.screens or settings.user_trace or random.random() >= _SCREENED_SHARE:
            return None
        settings = replace(settings, max_size=min(settings.max_size, _SCREENED_SIZE))
        for name in random.sample(self._names, min(_SCREENED_CALLS, len(self._names))):
            builder = ProgramBuilder(settings, self._eager)
            if not calls.add_single(builder, random, self._database[name], random.randint(1, 3)):
                continue
            if random.random() < _LAYOUT_SHARE:
                arguments.vary_layouts(builder, random)
            if settings.always_gradients or random.random() < _GRADIENT_SHARE:
                arguments.require_gradients(builder, random)
            if differs_when_decomposed(case := builder.finished(), self._eager):
                return Generated(case, dict(builder.values))
        return None

    def _kind(self, index: int) -> _Kind:
        settings = self._settings
        if index * _SINGLES_IN_A_TEST < len(self._names) or settings.max_nodes == 1:
            return _Kind.SINGLES
        may_write = settings.is_free and settings.writes_inputs
        allowed = {
            _Kind.MOTIF: may_write and settings.motifs,
            _Kind.WRITES: may_write,
            _Kind.LOOPS: settings.is_free,
        }
        kinds = [kind for kind in _Kind if allowed.get(kind, True)]
        return self._random.choices(kinds, [_SHARES[kind] for kind in kinds])[0]

    def attempt(self, index: int, campaign_seed: int) -> Generated | None:
        builder, motifs = ProgramBuilder(self._settings, self._eager), []
        if self._settings.user_trace and self._random.random() < _USER_SHARE:
            self._around_user_function(builder)
        elif (kind := self._kind(index)) is _Kind.SINGLES:
            self._singles(builder, index, campaign_seed)
        elif kind is _Kind.MOTIF:
            motifs.append((self._motif(builder), ""))
        elif kind is _Kind.WRITES:
            self._chains(builder).writes()
        elif kind is _Kind.LOOPS:
            self._chains(builder).loops()
        else:
            self._chains(builder).mixed()
        if not builder.graph.nodes:
            return None
        self._vary_calls(builder)
        return Generated(builder.finished(), dict(builder.values), motifs=tuple(motifs))


def generate_program(
    space: Space, settings: ProgramSettings, eager: Eager, seed: int, index: int, campaign_seed: int
) -> Generated:
    """Make a campaign's program number `index`. `eager` tries whether each call is valid."""
    generator = _Generator(space, settings, seed, eager)
    if generated := generator.screened():
        return generated
    for restart in range(_RESTARTS):
        if generated := generator.attempt(index + restart * 7919, campaign_seed):
            return generated
    raise GaveUp("no recorded call could be made to run within the settings")
