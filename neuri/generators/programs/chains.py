"""Programs of several calls that read each other's results."""

from collections.abc import Sequence
from random import Random

from neuri.generators.context import GenContext
from neuri.generators.programs import calls
from neuri.generators.programs.builder import ProgramBuilder
from neuri.generators.programs.database import Database

_LONGEST = 6
_LOOPS_IN_A_TEST = 5
_TRIES_PER_CALL = 8


class Chains:
    """Adds chains to a program. Catalogue operators come from `context`, if there is one."""

    def __init__(
        self,
        builder: ProgramBuilder,
        random: Random,
        database: Database,
        names: Sequence[str],
        context: GenContext | None,
    ) -> None:
        self._builder, self._random, self._context = builder, random, context
        self._database, self._names = database, names

    def _is_shorter(self, length: int) -> bool:
        return len(self._builder.graph.nodes) < min(length, self._builder.settings.max_nodes)

    def _last_result(self) -> str:
        return self._builder.graph.nodes[-1].outputs[0]

    def _write_through_view(self, name: str) -> None:
        """Add a view, and often a write to it and then a read of what it was taken from."""
        builder, random = self._builder, self._random
        has_view = calls.add_view(builder, random, name) and random.random() < 0.6
        if has_view and calls.add_write(builder, random, self._last_result()):
            calls.add_common(builder, random, name)

    def _extend(self) -> None:
        builder, random = self._builder, self._random
        if not (live := calls.live_tensors(builder)):
            return
        name = live[-1] if random.random() < 0.65 else random.choice(live)
        choice = random.random() if builder.settings.is_free else random.uniform(0.5, 1)
        if choice < 0.17:
            self._write_through_view(name)
        elif choice < 0.25:
            calls.add_write(builder, random, name)
        elif choice < 0.28:
            calls.add_update(builder, random, name)
        elif choice < 0.5:
            calls.add_common(builder, random, name)
        elif choice < 0.62 and self._context:
            calls.add_catalogue(builder, self._context, name)
        else:
            calls.add_reader(builder, random, self._database[random.choice(self._names)], name)

    def grow(self, length: int) -> None:
        """Add calls of any kind, until the program has so many."""
        for _ in range(_TRIES_PER_CALL * length):
            if self._is_shorter(length):
                self._extend()

    def mixed(self) -> None:
        """Add a chain of calls of any kind."""
        builder, random = self._builder, self._random
        if builder.settings.is_free and random.random() < 0.5:
            calls.add_input(builder, random)
        else:
            calls.add_single(builder, random, self._database[random.choice(self._names)])
        self.grow(random.randint(2, _LONGEST))

    def writes(self) -> None:
        """Add writes, views and changed copies, mostly of one input, whose order must be kept."""
        builder, random = self._builder, self._random
        first, length = calls.add_input(builder, random), random.randint(3, _LONGEST)
        steps = calls.add_write, calls.add_update, calls.add_view, calls.add_common
        for _ in range(_TRIES_PER_CALL * length):
            if self._is_shorter(length):
                names = [first] if random.random() < 0.6 else calls.live_tensors(builder)
                (step,) = random.choices(steps, (9, 5, 3, 3))
                step(builder, random, random.choice(names))

    def loops(self) -> None:
        """Add short independent chains that become generated loops, in dtypes drawn evenly."""
        builder, random = self._builder, self._random
        # A compiler leaves complex numbers to eager mode's kernels.
        allowed = builder.settings.dtypes
        dtypes = [dtype for dtype in allowed if not dtype.is_complex] or list(allowed)
        for _ in range(_LOOPS_IN_A_TEST):
            name = calls.add_input(builder, random, random.choice(dtypes))
            for _ in range(random.randint(2, 4)):
                has_room = self._is_shorter(builder.settings.max_nodes)
                if has_room and calls.add_common(builder, random, name):
                    name = self._last_result()
                if not builder.graph.types[name].size:
                    break
