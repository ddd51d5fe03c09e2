"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import FLOATS, I32
from neuri.abstract.intervals import BoundedValue, rounded
from neuri.abstract.op import RESULTS, Attrs, Call, Conditions, Domain, Drawn, Op, Operand
from neuri.abstract.tensor import Array, Dim, Shape, TensorType
from neuri.ops._composing import (
    Step,
    either,
    filled,
    indices_within,
    joined,
    moved,
    sliced,
    steps_of,
)
from neuri.ops._family import constant, define, optional, present, same_shape, some_of, within

Activation = Callable[[BoundedValue], BoundedValue]

# Each activation's record, and which of its attributes the operator's own lists can set.
_ACTIVATIONS = {
    "Sigmoid": ("Sigmoid", ()),
    "Tanh": ("Tanh", ()),
    "Relu": ("ReLU", ()),
    "Softsign": ("Softsign", ()),
    "LeakyRelu": ("LeakyReLU", ("alpha",)),
    "HardSigmoid": ("HardSigmoid", ("alpha", "beta")),
}
_REQUIRED = ("Sigmoid", "Tanh", "Relu")
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# Intervals widen at each step, and the more so the more units there are. Beyond this product of
# the two they say nothing, so such a node of a user's model is left to other runtimes.
_MOST_UNIT_STEPS = 96
_SMALL = within(-1, 1)
# The operands' positions.
_BIAS, _LENGTHS, _STATES, _PEEPHOLES = 3, 4, 5, 7


class _Layer(NamedTuple):
    """One direction's weights, with a row for each input or unit, and the bias as a last row."""

    call: Call
    step: Step
    weights: BoundedValue
    recurrence: BoundedValue
    peepholes: BoundedValue | None
    activations: Sequence[Activation]

    def gates(self, x: BoundedValue, hidden: BoundedValue) -> list[BoundedValue]:
        """Return each gate's input. It is one sum, whose terms may be added in any order."""
        both = joined(1, _with_ones(x), _with_ones(hidden))
        return self.split(self.step("MatMul", both, joined(0, self.weights, self.recurrence)))

    def split(self, value: BoundedValue) -> list[BoundedValue]:
        size = self.call["hidden_size"]
        return [
            sliced(value, np.s_[..., at : at + size]) for at in range(0, value.ref.shape[-1], size)
        ]

    def clipped(self, value: BoundedValue) -> BoundedValue:
        if (limit := self.call["clip"]) is None:
            return value
        return moved(lambda data: np.clip(data, -limit, limit), value)

    def activated(self, number: int, value: BoundedValue) -> BoundedValue:
        return self.activations[number](self.clipped(value))


def _with_ones(x: BoundedValue) -> BoundedValue:
    return joined(1, x, filled(x.dtype, (len(x.ref), 1), 1))


def _plain_cell(layer: _Layer, x: BoundedValue, hidden: BoundedValue) -> list[BoundedValue]:
    return [layer.activated(0, *layer.gates(x, hidden))]


def _gated_cell(layer: _Layer, x: BoundedValue, hidden: BoundedValue) -> list[BoundedValue]:
    step = layer.step
    update, reset = (layer.activated(0, gate) for gate in layer.gates(x, hidden)[:2])
    if layer.call["linear_before_reset"]:
        new = layer.split(step("MatMul", _with_ones(x), layer.weights))[2]
        old = layer.split(step("MatMul", _with_ones(hidden), layer.recurrence))[2]
        total = step("Add", new, step("Mul", reset, old))
    else:
        total = layer.gates(x, step("Mul", reset, hidden))[2]
    candidate = layer.activated(1, total)
    rest = step("Sub", filled(x.dtype, (), 1), update)
    mixed = step("Add", step("Mul", rest, candidate), step("Mul", update, hidden))
    # It may be computed as candidate + update * (hidden - candidate).
    slack = (candidate.magnitude() + hidden.magnitude()) * (1 + update.magnitude()) * x.dtype.eps
    return [rounded(x.dtype, mixed.ref, mixed.lo, mixed.hi, 0, slack)]


def _memory_cell(
    layer: _Layer, x: BoundedValue, hidden: BoundedValue, memory: BoundedValue
) -> list[BoundedValue]:
    step, gates = layer.step, layer.gates(x, hidden)

    def gate(number: int, seen: BoundedValue) -> BoundedValue:
        total = gates[number]
        if layer.peepholes:
            total = step("Add", total, step("Mul", layer.split(layer.peepholes)[number], seen))
        return layer.activated(0, total)

    added = step("Mul", gate(0, memory), layer.activated(1, gates[3]))
    memory = step("Add", step("Mul", gate(2, memory), memory), added)
    # ONNX clips the input of every activation, and implementations only those of the gates.
    shown = layer.activations[2](either(layer.clipped(memory), memory))
    return [step("Mul", gate(1, memory), shown), memory]


class _Kind(NamedTuple):
    gates: int
    states: int
    activations: tuple[str, ...]
    cell: Callable[..., list[BoundedValue]]


_KINDS = {
    "RNN": _Kind(1, 1, ("Tanh",), _plain_cell),
    "GRU": _Kind(3, 1, ("Sigmoid", "Tanh"), _gated_cell),
    "LSTM": _Kind(4, 2, ("Sigmoid", "Tanh", "Tanh"), _memory_cell),
}


def _laid_out(layout: int, length: Dim, batch: Dim) -> Shape:
    return (batch, length) if layout else (length, batch)


def _length(call: Call) -> Dim:
    return call.x.shape[call["layout"]]


def _operand_shapes(kind: _Kind, attrs: Any, x: TensorType) -> list[Shape]:
    """List the shapes of all operands after the first."""
    count, size = len(_DIRECTIONS[attrs["direction"]]), attrs["hidden_size"]
    batch, rows = x.shape[1 - attrs["layout"]], kind.gates * size
    states = [(*_laid_out(attrs["layout"], count, batch), size)] * kind.states
    weights = [(count, rows, x.shape[2]), (count, rows, size), (count, 2 * rows)]
    return [*weights, (batch,), *states, *[(count, 3 * size)] * (kind.states - 1)]


def _draw_activations(draw: Draw, count: int) -> Attrs:
    if draw.chance(0.7):
        names = draw.pick((_REQUIRED, _REQUIRED, tuple(_ACTIVATIONS)))
        return {"activations": tuple([draw.pick(names) for _ in range(count)])}
    name = draw.pick(("LeakyRelu", "HardSigmoid"))
    return {"activations": (name,) * count} | {
        f"activation_{attr}": tuple([draw.pick((0.125, 0.25, 0.5)) for _ in range(count)])
        for attr in _ACTIVATIONS[name][1]
    }


def _draw(onnx: str, draw: Draw, x: TensorType) -> Drawn:
    kind, attrs = _KINDS[onnx], Attrs(hidden_size=draw.dim())
    attrs |= some_of(draw, {"direction": tuple(_DIRECTIONS)})
    attrs |= some_of(draw, {RESULTS: range(2, kind.states + 2)}, 0.7)
    attrs |= some_of(draw, {"layout": (0, 1)}, 0.25 * (draw.opset >= 14))
    attrs |= some_of(draw, {"clip": (0.5, 1.0, 3.0)}, 0.15)
    attrs |= some_of(draw, {"linear_before_reset": (0, 1, 1)}, 0.7 * (onnx == "GRU"))
    attrs |= some_of(draw, {"input_forget": (0,)}, 0.1 * (onnx == "LSTM"))
    settled: Attrs = {"direction": "forward", "layout": 0} | attrs
    if draw.chance(0.25):
        count = len(kind.activations) * len(_DIRECTIONS[settled["direction"]])
        attrs |= _draw_activations(draw, count)
    shares = (1, 1, 0.7, 0.2, 0.5, 0.5, 0.2)
    operands = [
        TensorType(I32 if at == _LENGTHS else x.dtype, shape) if draw.chance(share) else None
        for at, (shape, share) in enumerate(
            zip(_operand_shapes(kind, settled, x), shares, strict=False), 1
        )
    ]
    return attrs, [x, *operands]


def _requires(call: Call) -> Conditions:
    kind, names = _KINDS[call.op.onnx], call["activations"]
    yield call["layout"] in (0, 1) and call["direction"] in _DIRECTIONS
    yield call["hidden_size"] is not None and call[RESULTS] <= 1 + kind.states
    yield _length(call) * call["hidden_size"] <= _MOST_UNIT_STEPS
    # ONNX gives no formula for coupled gates.
    yield not call.attrs.get("input_forget") and (call["clip"] is None or call["clip"] > 0)
    yield len(call.inputs) > 2 and all(call.inputs[:3])
    for tensor, shape in zip(call.inputs[1:], _operand_shapes(kind, call, call.x), strict=False):
        yield from same_shape(tensor.shape, shape) if tensor else ()
    if names is not None:
        count = len(kind.activations) * len(_DIRECTIONS[call["direction"]])
        yield len(names) == count and all(name in _ACTIVATIONS for name in names)
    for attr in ("alpha", "beta"):
        # ONNX does not say whether an activation that takes no such number uses one up.
        if (numbers := call[f"activation_{attr}"]) is not None:
            yield len(numbers) == len(names) and all(attr in _ACTIVATIONS[n][1] for n in names)


def _types(call: Call) -> list[TensorType]:
    state = _operand_shapes(_KINDS[call.op.onnx], call, call.x)[_STATES - 1]
    shape = (state[0], _length(call), *state[1:]) if call["layout"] else (_length(call), *state)
    return [call.x.with_shape(each) for each in (shape, state, state)[: call[RESULTS]]]


def _layer(call: Call, direction: int, values: Sequence[Any]) -> _Layer:
    step, kind = steps_of(call), _KINDS[call.op.onnx]
    count = len(kind.activations)

    def activation(at: int) -> Activation:
        name = call["activations"][at] if call["activations"] else kind.activations[at % count]
        record, attrs = _ACTIVATIONS[name]
        lists = {attr: call[f"activation_{attr}"] for attr in attrs}
        return partial(step, record, **{attr: given[at] for attr, given in lists.items() if given})

    bias = values[_BIAS] or filled(call.x.dtype, (2, 2 * kind.gates * call["hidden_size"]))

    def with_bias(half: int) -> BoundedValue:
        return moved(
            lambda rows, both: np.vstack([rows[direction].T, both[direction].reshape(2, -1)[half]]),
            values[1 + half],
            bias,
        )

    peepholes = values[_PEEPHOLES] and sliced(values[_PEEPHOLES], direction)
    activations = [activation(at) for at in range(direction * count, (direction + 1) * count)]
    return _Layer(call, step, with_bias(0), with_bias(1), peepholes, activations)


def _stacked(values: Sequence[BoundedValue], axis: int = 0) -> BoundedValue:
    return moved(lambda *parts: np.stack(parts, axis), *values)


def _unrolled(call: Call, *given: Any) -> list[BoundedValue]:
    kind = _KINDS[call.op.onnx]
    values: list[Any] = [*given, *[None] * _PEEPHOLES]

    def time_first(value: BoundedValue) -> BoundedValue:
        return moved(lambda data: data.swapaxes(0, call["layout"]), value)

    x = time_first(values[0])
    length, batch, _ = x.ref.shape
    lengths: Array = np.full(batch, length)
    if values[_LENGTHS]:
        lengths = indices_within(values[_LENGTHS], 1, length)
    is_active = (np.arange(length)[:, None] < lengths)[..., None]
    zeros = filled(x.dtype, (2, batch, call["hidden_size"]))
    firsts = [time_first(s) if s else zeros for s in values[_STATES : _STATES + kind.states]]
    sequences, lasts = [], []
    for direction, is_reversed in enumerate(_DIRECTIONS[call["direction"]]):
        layer, states = _layer(call, direction, values), [sliced(s, direction) for s in firsts]
        hidden = {}
        for time in range(length)[:: -1 if is_reversed else 1]:
            pairs = zip(kind.cell(layer, sliced(x, time), *states), states, strict=True)
            states = [moved(partial(np.where, is_active[time]), *pair) for pair in pairs]
            # ONNX does not say what comes out after a sequence has ended.
            hidden[time] = states[0].only_where(is_active[time])
        sequences.append(_stacked([hidden[time] for time in range(length)]))
        lasts.append(states)
    sequence = _stacked(sequences, 1)
    if call["layout"]:
        sequence = moved(lambda data: np.moveaxis(data, 2, 0), sequence)
    finals = [_stacked(states, call["layout"]) for states in zip(*lasts, strict=True)]
    return [sequence, *finals][: call[RESULTS]]


def _traits(call: Call) -> list[str]:
    return present(
        {
            "batch first": call["layout"],
            "clip": call["clip"],
            "activations": call["activations"],
            "lengths": optional(call, _LENGTHS),
            "no bias": not optional(call, _BIAS),
            "peepholes": optional(call, _PEEPHOLES),
            "linear_before_reset": call.attrs.get("linear_before_reset"),
        }
        | {name: name not in _REQUIRED for name in call["activations"] or ()}
    )


def _recurrent(onnx: str, *more: Operand, **attrs: int) -> Op:
    lists = ("activations", "activation_alpha", "activation_beta")
    return define(
        onnx,
        dtypes=FLOATS,
        ranks=range(3, 4),
        operands=(
            Operand("x"),
            *[constant(name, _SMALL) for name in ("weights", "recurrence", "bias")],
            Operand("lengths", lambda call: Domain(1, _length(call)), traps=True),
            Operand("hidden"),
            *more,
        ),
        attrs=dict.fromkeys(("hidden_size", "clip", *lists))
        | {"direction": "forward", "layout": 0, RESULTS: 1, **attrs},
        sizes={"hidden_size": 1},
        draw=partial(_draw, onnx),
        requires=_requires,
        infer=_types,
        work=lambda call: _KINDS[onnx].gates * (call.x.shape[2] + call["hidden_size"]),
        bounds=_unrolled,
        is_composite=True,
        may_be_partly_undefined=True,
        traits=_traits,
        weight=4,
    )


OPS = (
    _recurrent("RNN"),
    _recurrent("GRU", linear_before_reset=0),
    _recurrent("LSTM", Operand("memory"), constant("peepholes", _SMALL), input_forget=0),
)
