"""A model's in-place writes to its own inputs."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import Call

# The views that lead from a tensor to part of it: each call, and which of its results.
Views = tuple[tuple[Call, int], ...]


class Write(NamedTuple):
    """The value `result` is written into an input, through these views of it."""

    input: str
    views: Views
    result: str


def inputs_after(
    inputs: Iterable[str], values: Mapping[str, BoundedValue], writes: Iterable[Write]
) -> dict[str, BoundedValue]:
    """Return what each input holds once the writes are done."""
    after = {name: values[name] for name in inputs}
    for name, views, result in writes:
        before, written = after[name], values[result]
        places = np.arange(before.ref.size).reshape(before.ref.shape)
        for call, position in views:
            seen = call.apply(places)
            places = seen[position] if isinstance(seen, list) else seen
        parts = [np.array(part, order="C") for part in (before.ref, before.lo, before.hi)]
        for part, new in zip(parts, (written.ref, written.lo, written.hi), strict=True):
            np.put(part, places, new)
        after[name] = BoundedValue(before.dtype, *parts)
    return after
