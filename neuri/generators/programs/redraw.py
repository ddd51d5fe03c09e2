"""Drawing a new call from a recorded one: other dtypes, sizes, values, scalars and forms."""

import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.dtypes import BF16, C64, F16, F32, I64, DType
from neuri.abstract.samples import Entry, Sample, SampleTensor
from neuri.abstract.tensor import Array, TensorType
from neuri.generators.programs import edits
from neuri.generators.programs.builder import Fresh

# Sizes on both sides of the vector widths.
SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 20, 33, 35)
_FLOATS = (0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.0, 0.1, 100.0, 1e-6)
_DTYPE_WEIGHTS = {F32: 5, I64: 2, F16: 2, BF16: 2, C64: 2}
_DTYPE_TEXT = re.compile(rf"torch\.({'|'.join(DType)})\b")


class Drawn(NamedTuple):
    expression: str
    operands: list[Fresh]


def decoded(tensor: SampleTensor) -> Fresh:
    dtype = DType(tensor.dtype)
    return Fresh(dtype, np.frombuffer(tensor.data, dtype.numpy).reshape(tensor.shape).copy())


def draw_dtype(random: Random, among: Sequence[DType]) -> DType:
    return random.choices(among, [_DTYPE_WEIGHTS.get(dtype, 1) for dtype in among])[0]


def random_tensor(random: Random, tensor: TensorType) -> Fresh:
    """Draw values: mostly distinct ones, and at times small whole numbers, which tie."""
    rng, (dtype, shape) = np.random.default_rng(random.getrandbits(32)), tensor
    if dtype.is_integer and random.random() < 0.3:
        data: Any = rng.integers(max(dtype.lowest, -120), min(dtype.highest, 250), shape)
    elif dtype.is_integer or random.random() < 0.25:
        data = rng.integers(-4, 10, shape)
    else:
        data = (rng.standard_normal(shape) * random.choice((1, 1, 3, 20))).round(2)
    return Fresh(dtype, edits.converted(np.asarray(data), dtype))


def with_dtype(call: Drawn, old: DType, new: DType) -> Drawn:
    operands = [
        Fresh(new, edits.converted(data, new)) if dtype is old else Fresh(dtype, data)
        for dtype, data in call.operands
    ]
    return Drawn(re.sub(rf"torch\.{old}\b", f"torch.{new}", call.expression), operands)


def with_sizes(call: Drawn, sizes: Mapping[int, int], in_expression: bool) -> Drawn:
    operands = [Fresh(dtype, edits.resized(data, sizes)) for dtype, data in call.operands]
    least = min((new for old, new in sizes.items() if 0 < new < old), default=0)
    for dtype, data in operands[1:] if least else ():
        # It may be an index into an axis that has shrunk.
        if dtype is I64 and data.size and data.min() >= 0:
            data %= least
    expression = edits.with_sizes(call.expression, sizes) if in_expression else call.expression
    return Drawn(expression, operands)


def _distinct_sizes(call: Drawn) -> list[int]:
    return sorted({size for _, data in call.operands for size in data.shape} - {0})


def other_sizes(random: Random, call: Drawn) -> Drawn:
    """Map each distinct size to a new one, so that equal sizes stay equal."""
    sizes = {old: random.choice(SIZES) for old in _distinct_sizes(call) if random.random() < 0.6}
    return with_sizes(call, sizes, random.random() < 0.5)


def _with_operand(call: Drawn, index: int, operand: Fresh) -> Drawn:
    return call._replace(operands=[*call.operands[:index], operand, *call.operands[index + 1 :]])


def other_values(random: Random, call: Drawn) -> Drawn:
    """Draw the first operand afresh, and perhaps the others of its dtype."""
    for index, (dtype, data) in enumerate(call.operands):
        if index == 0 or (dtype is call.operands[0].dtype and random.random() < 0.6):
            call = _with_operand(call, index, random_tensor(random, TensorType(dtype, data.shape)))
    return call


def other_constant(random: Random, expression: str) -> str:
    if not (found := edits.constants(expression)):
        return expression
    value, _ = found[position := random.randrange(len(found))]
    if isinstance(value, bool):
        options: Sequence[Any] = [not value]
    elif isinstance(value, int):
        options = [value + 1, value - 1, -value, 0, 1, 2, -1, -2, value * 2, float(value), True]
    else:
        options = [*_FLOATS, -value, 2, -1, 0, 1] if isinstance(value, float) else [value]
    return edits.with_constant(expression, position, repr(random.choice(options)))


def _other_keyword(random: Random, entry: Entry, expression: str) -> str:
    """Drop a keyword, or take one from another sample."""
    own, theirs = (
        edits.keywords(expression),
        edits.keywords(random.choice(entry.samples).expression),
    )
    options = [(name, text) for name, text in theirs.items() if not re.search(r"\b_\d", text)]
    if options and (not own or random.random() < 0.7):
        return edits.with_keyword(expression, *random.choice(options))
    return edits.with_keyword(expression, random.choice(list(own)), None) if own else expression


def other_operand(random: Random, call: Drawn, dtypes: Sequence[DType]) -> Drawn:
    """Give one operand another dtype or a broadcast shape, or make it a Python number."""
    dtype, data = call.operands[index := random.randrange(len(call.operands))]
    choice = random.random()
    if choice < 0.45:
        other = draw_dtype(random, dtypes)
        return _with_operand(call, index, Fresh(other, edits.converted(data, other)))
    if choice < 0.6 and index:
        number = random.choice((*_FLOATS, 0, 1, 2, -1, 3, -3, True))
        return call._replace(expression=re.sub(rf"\b_{index}\b", f"({number})", call.expression))
    if data.size and data.ndim and choice < 0.9:
        axis = random.randrange(data.ndim)
        data = random.choice((data.take([0], axis), data[0], data.ravel()[0]))
    else:
        data = data[None]
    return _with_operand(call, index, Fresh(dtype, np.array(data, order="C")))


def with_edge_values(random: Random, call: Drawn) -> Drawn:
    """Put infinities and NaN, or a dtype's extremes, into one operand."""
    dtype, data = call.operands[index := random.randrange(len(call.operands))]
    edges = [np.inf, -np.inf, np.nan, np.nan] if dtype.is_float else [dtype.lowest, dtype.highest]
    changed: Array = data.copy()
    for _ in range(random.randint(1, 3) if data.size and not dtype.is_complex else 0):
        changed.flat[random.randrange(data.size)] = random.choice(edges)
    return _with_operand(call, index, Fresh(dtype, changed))


def emptied(random: Random, call: Drawn) -> Drawn:
    sizes = _distinct_sizes(call)
    return with_sizes(call, {random.choice(sizes): 0}, False) if sizes else call


def from_sample(random: Random, entry: Entry, sample: Sample, dtypes: Sequence[DType]) -> Drawn:
    """Return the sample in one of the dtypes that its operator has."""
    call, old = Drawn(sample.expression, list(map(decoded, sample.tensors))), DType(sample.dtype)
    options = [dtype for dtype in dtypes if dtype in entry.dtypes]
    if not old.is_float and old in options:
        # A sample of integers may hold indices, which floats cannot.
        kinds = "iu" if old.is_integer else old.numpy.kind
        options = [dtype for dtype in options if dtype.numpy.kind in kinds]
    return with_dtype(call, old, draw_dtype(random, options)) if options else call


def redrawn(random: Random, entry: Entry, call: Drawn, dtypes: Sequence[DType]) -> Drawn:
    """Change a few things about a call, each with its own chance."""
    if random.random() < 0.45:
        call = other_sizes(random, call)
    if call.operands and random.random() < 0.4:
        call = other_values(random, call)
    if call.operands and random.random() < 0.25:
        call = other_operand(random, call, dtypes)
    expression = call.expression
    if random.random() < 0.3:
        expression = other_constant(random, expression)
    if random.random() < 0.25:
        expression = _other_keyword(random, entry, expression)
    if random.random() < 0.4:
        expression = _DTYPE_TEXT.sub(lambda _: f"torch.{draw_dtype(random, dtypes)}", expression)
    return Drawn(*edits.renumbered(expression, call.operands))
