"""Scan. Its operands are the first states, what it slices, and what its body captures."""

from typing import Any

import numpy as np

from neuri.abstract.body import Body, Statement
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.op import Attrs, Call, Conditions, Drawn, Operand
from neuri.abstract.tensor import MAX_RANK, Dim, TensorType
from neuri.ops._composing import moved
from neuri.ops._family import define, present, some_of
from neuri.ops.control_flow import bodies_require, body_outputs, draw_chain, run_body, same_types

_MOST_STEPS = 64
_LISTS = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")
_INPUT_AXES, _INPUT_DIRECTIONS, _OUTPUT_AXES, _OUTPUT_DIRECTIONS = _LISTS


def _states(call: Call) -> int:
    return int(len(call["body"].inputs) - call["num_scan_inputs"])


def _entries(call: Call, name: str) -> tuple[int, ...]:
    """Return a list attribute, whose default is a zero for each input or output."""
    side = call["body"].inputs if "input" in name else call["body"].outputs
    return call[name] or (0,) * (len(side) - _states(call))


def _sliced(call: Call, operands: Any) -> list[tuple[Any, int, int]]:
    """List each operand that is sliced, with its axis and its direction."""
    axes, directions = _entries(call, _INPUT_AXES), _entries(call, _INPUT_DIRECTIONS)
    chosen = operands[_states(call) : len(call["body"].inputs)]
    return list(zip(chosen, axes, directions, strict=True))


def sliced_types(call: Call) -> list[TensorType]:
    """Return the types of the body's inputs, and of what it captures."""
    slices = [
        x.with_shape(x.shape[: axis % x.rank] + x.shape[axis % x.rank + 1 :])
        for x, axis, _ in _sliced(call, call.inputs)
    ]
    return [*call.inputs[: _states(call)], *slices, *call.inputs[len(call["body"].inputs) :]]


def _steps(call: Call) -> Dim:
    x, axis, _ = _sliced(call, call.inputs)[0]
    return x.shape[axis]


def _draw(draw: Draw, x: TensorType) -> Drawn:
    """Draw a scan whose state is `x`, or which slices `x` and has no state."""
    has_state = x.rank < MAX_RANK and (not x.rank or draw.chance(0.6))
    rank = x.rank + has_state
    attrs: Attrs = {"num_scan_inputs": 1}
    for name in _LISTS:
        attrs |= some_of(draw, {name: [(draw.axis(rank) if "axes" in name else 1,)]}, 0.35)
    statements = draw_chain(draw, x, "a", ("b",) if has_state else ("a",))
    last = statements[-1].results
    if not has_state:
        return attrs | {"body": Body(("a",), (), tuple(statements), last)}, [x]
    statements.append(Statement("core.Identity", last, ("kept",), {}))
    shape = list(x.shape)
    shape.insert(attrs.get(_INPUT_AXES, (0,))[0] % rank, draw.between(1, 4))
    body = Body(("a", "b"), (), tuple(statements), (*last, "kept"))
    return attrs | {"body": body}, [x, x.with_shape(shape)]


def _requires(call: Call) -> Conditions:
    yield call["num_scan_inputs"] > 0 <= _states(call)
    for x, axis, direction in _sliced(call, call.inputs):
        yield -x.rank <= axis < x.rank and direction in (0, 1)
        yield x.shape[axis] == _steps(call)
    yield _steps(call) <= _MOST_STEPS
    yield from bodies_require(call)
    results, count = body_outputs(call, "body"), _states(call)
    yield from same_types(results[:count], call.inputs[:count])
    lists = _entries(call, _OUTPUT_AXES), _entries(call, _OUTPUT_DIRECTIONS)
    for y, axis, direction in zip(results[count:], *lists, strict=True):
        yield -y.rank - 1 <= axis <= y.rank and direction in (0, 1)


def _types(call: Call) -> list[TensorType]:
    results, count = body_outputs(call, "body"), _states(call)
    for at, axis in enumerate(_entries(call, _OUTPUT_AXES), count):
        shape = list(results[at].shape)
        shape.insert(axis % (len(shape) + 1), _steps(call))
        results[at] = results[at].with_shape(shape)
    return results


def _slice(x: BoundedValue, axis: int, at: int) -> BoundedValue:
    return moved(lambda data: data.take(at, axis), x)


def _stacked(parts: tuple[BoundedValue, ...], axis: int, is_reversed: int) -> BoundedValue:
    return moved(lambda *each: np.stack(each, axis), *parts[:: -1 if is_reversed else 1])


def _scan(call: Call, *values: BoundedValue) -> list[BoundedValue]:
    count, body, rows = _states(call), call["body"], []
    states, captured = list(values[:count]), values[len(body.inputs) :]
    for step in range(_steps(call)):
        slices = [
            _slice(x, axis, -1 - step if is_reversed else step)
            for x, axis, is_reversed in _sliced(call, values)
        ]
        results = run_body(call, body, [*states, *slices, *captured])
        states = results[:count]
        rows.append(results[count:])
    lists = _entries(call, _OUTPUT_AXES), _entries(call, _OUTPUT_DIRECTIONS)
    return [*states, *map(_stacked, zip(*rows, strict=True), *lists)]


OPS = (
    define(
        "Scan",
        since=9,
        dtypes=ALL,
        operands=(Operand("values"),),
        attrs=dict.fromkeys(("body", "num_scan_inputs", *_LISTS)),
        draw=_draw,
        requires=_requires,
        infer=_types,
        work=lambda call: 64,
        bounds=_scan,
        is_composite=True,
        traits=lambda call: present({name: any(call[name] or ()) for name in _LISTS}),
        weight=1,
    ),
)
