"""Choosing sizes for the dimensions that a model's inputs leave open."""

from collections.abc import Mapping, Sequence
from typing import Any

from neuri.errors import UsageError, unknown
from neuri.formats.inventory.entries import Port

_DEFAULT = 1


def _check(name: str, value: Any, inputs: Mapping[str, Port], labels: Sequence[str]) -> None:
    is_shape = isinstance(value, list)
    if not all(type(size) is int and size >= 0 for size in (value if is_shape else [value])):
        raise UsageError(f"`sizes=`: {name} must be a size or a list of sizes, not {value!r}")
    if not is_shape and name not in labels:
        if name in inputs:
            raise UsageError(f"`sizes=`: {name} is an input, and takes a list of sizes")
        raise UsageError(f"`sizes=`: {unknown('open dimension', name, dict.fromkeys(labels))}")
    if is_shape and name not in inputs:
        raise UsageError(f"`sizes=`: {unknown('model input', name, inputs)}")
    if is_shape and not fits(inputs[name], value):
        raise UsageError(f"`sizes=`: {name} is {inputs[name].describe()}, and cannot be {value}")


def fits(port: Port, shape: Sequence[int]) -> bool:
    if port.shape is None:
        return True
    pairs = zip(port.shape, shape, strict=False)
    return len(shape) == len(port.shape) and all(type(d) is not int or d == n for d, n in pairs)


def chosen_shapes(
    inputs: Sequence[Port], sizes: Mapping[str, Any]
) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """Return the shape of each input of known rank, and a note on any default sizes.

    `sizes` maps the name of a dimension to a size, or that of an input to a shape.
    """
    by_name = {port.name: port for port in inputs}
    labels = [dim for port in inputs for dim in port.shape or () if isinstance(dim, str)]
    named, shapes, left = dict[Any, int](), {}, []
    for name, value in sizes.items():
        _check(name, value, by_name, labels)
        if isinstance(value, list):
            shapes[name] = tuple(value)
            named |= dict(zip(by_name[name].shape or (), value, strict=False))
        else:
            named[name] = value
    for port in inputs:
        name, dims = port.name, port.shape
        if name not in shapes and dims is not None:
            given = [d if isinstance(d, int) else d and named.get(d) for d in dims]
            left += [d or f"axis {i} of {name}" for i, d in enumerate(dims) if given[i] is None]
            shapes[name] = tuple(size if isinstance(size, int) else _DEFAULT for size in given)
    note = f"{', '.join(map(str, dict.fromkeys(left)))}: size {_DEFAULT}, unless `sizes=` says"
    return shapes, [note] if left else []
