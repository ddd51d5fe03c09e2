"""If and Loop. Their bodies hold other records' operators."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuri import ops
from neuri.abstract.body import Body, Statement
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import ALL, BF16, BOOL, I32, I64
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.op import Attrs, Call, Conditions, Drawn, Lowering, Operand, StaticOperand
from neuri.abstract.tensor import MAX_RANK, TensorType
from neuri.ops._family import define, partner_shape, same_shape, within

_MOST_TRIPS = 64
_CONTIGUOUS = ".clone(memory_format=torch.contiguous_format)"
_BRANCHES = ("then_branch", "else_branch")
# What a drawn body is made of. Each keeps its operand's type, and is defined for every value.
_ON_FLOATS = ("Add", "Sub", "Mul", "Max", "Neg", "Abs", "ReLU", "Tanh", "Sigmoid", "Floor")
_ON_INTEGERS = ("Add", "Sub", "Max", "Min", "Abs")
_ON_BOOLS = ("And", "Or", "Xor", "Not")
_BINARY = {"Add", "Sub", "Mul", "Max", "Min", "And", "Or", "Xor"}
# Positive, so that a loop counter that steps by one of them reaches its limit.
_POSITIVE = Operand("values", within(1, 4))


def _walk(
    body: Body, operands: Sequence[Any], step: Callable[[Statement, list[Any]], Sequence[Any]]
) -> list[Any]:
    known = dict(zip((*body.inputs, *body.captured), operands, strict=True))
    for statement in body.statements:
        results = step(statement, [name and known[name] for name in statement.operands])
        known.update(zip(statement.results, results, strict=True))
    return [known[name] for name in body.outputs]


class TypedBody(NamedTuple):
    # One for each statement.
    calls: list[Call]
    outputs: list[TensorType]


def calls_in(body: Body, types: Sequence[TensorType], opset: int) -> TypedBody:
    """Infer a body's types from those of its operands."""
    calls = []

    def step(statement: Statement, inputs: list[Any]) -> Sequence[Any]:
        calls.append(Call(ops.get_op(statement.op), dict(statement.attrs), inputs, opset))
        return calls[-1].outputs

    return TypedBody(calls, _walk(body, types, step))


def run_body(call: Call, body: Body, values: Sequence[BoundedValue]) -> list[BoundedValue]:
    types = [TensorType(value.dtype, value.ref.shape) for value in values]
    calls = iter(calls_in(body, types, call.opset).calls)
    return _walk(body, values, lambda _, operands: call.evaluate_statement(next(calls), operands))


def _expressions(call: Call, name: str, operands: Sequence[str], framework: str) -> list[str]:
    calls = iter(calls_in(call[name], body_types(call), call.opset).calls)

    def step(statement: Statement, texts: list[Any]) -> Sequence[Any]:
        inner = next(calls)
        return [f"({inner.emit(inner.op.lowerings[framework].text, texts)})"]

    return _walk(call[name], operands, step)


def bodies(call: Call) -> Iterator[tuple[str, Body]]:
    return ((name, value) for name, value in call.attrs.items() if isinstance(value, Body))


def body_types(call: Call) -> list[TensorType]:
    """Return the types of the bodies' inputs, and of what they capture."""
    if call.op.onnx == "Scan":
        return ops.scan.sliced_types(call)
    counters = [TensorType(I64, ()), TensorType(BOOL, ())] if call.op.onnx == "Loop" else []
    return [*counters, *call.inputs[1:]]


def _inner_calls(call: Call) -> list[Call]:
    types = body_types(call)
    return [inner for _, body in bodies(call) for inner in calls_in(body, types, call.opset).calls]


def body_outputs(call: Call, name: str) -> list[TensorType]:
    return calls_in(call[name], body_types(call), call.opset).outputs


def same_types(ones: Sequence[TensorType], others: Sequence[TensorType]) -> Conditions:
    for one, other in zip(ones, others, strict=True):
        yield one.dtype is other.dtype
        yield from same_shape(one.shape, other.shape)


def bodies_require(call: Call) -> Conditions:
    for inner in _inner_calls(call):
        yield inner.x.dtype in inner.op.dtypes and inner.x.rank in inner.op.ranks
        yield inner.operands_agree() and (inner.conforms() or inner.x.dtype is BF16)
        yield from inner.op.requires(inner)


def _lowerable(framework: str) -> Callable[[Call], Conditions]:
    def requires(call: Call) -> Conditions:
        for inner in _inner_calls(call):
            yield len(inner.outputs) == 1 and all(inner.lowerable(framework))
        yield call.op.onnx == "If" or not _scanned(call)

    return requires


def draw_chain(draw: Draw, x: TensorType, start: str, others: Sequence[str]) -> list[Statement]:
    choices = _ON_FLOATS if x.dtype.is_float else _ON_BOOLS if x.dtype is BOOL else _ON_INTEGERS
    statements = []
    for index in range(draw.between(1, 3)):
        name = draw.pick(choices)
        operands = (start, draw.pick(others)) if name in _BINARY else (start,)
        statements.append(Statement(f"core.{name}", operands, (start := f"t{index}",), {}))
    return statements


def _partner(draw: Draw, x: TensorType) -> TensorType:
    return x.with_shape(partner_shape(draw, x.shape, enlarge=False))


def _draw_if(draw: Draw, x: TensorType) -> Drawn:
    def branch() -> Body:
        statements = draw_chain(draw, x, "a", ("a", "b", "b"))
        return Body((), ("a", "b"), tuple(statements), statements[-1].results)

    return {name: branch() for name in _BRANCHES}, [TensorType(BOOL, ()), x, _partner(draw, x)]


def _if_requires(call: Call) -> Conditions:
    yield call.inputs[0] == TensorType(BOOL, ())
    yield from bodies_require(call)
    yield from same_types(*[body_outputs(call, name) for name in _BRANCHES])


def _holds(condition: BoundedValue) -> bool:
    if condition.lo != condition.hi:
        raise Undefined("a branch that rounding decides")
    return bool(condition.ref)


def _if(call: Call, condition: BoundedValue, *values: BoundedValue) -> list[BoundedValue]:
    return run_body(call, call[_BRANCHES[not _holds(condition)]], values)


def _torch_if(call: Call, condition: str, *operands: str) -> str:
    names = [f"a{index}" for index in range(len(operands))]
    # The branches must return new tensors, and with the same strides.
    fresh = f"{_CONTIGUOUS}, "
    branches = (fresh.join([*_expressions(call, name, names, "torch"), ""]) for name in _BRANCHES)
    then, otherwise = (f"lambda {', '.join(names)}: ({results})" for results in branches)
    copies = "".join(f"{operand}.clone(), " for operand in operands)
    return f"torch.cond({condition}, {then}, {otherwise}, ({copies}))"


def _tf_if(call: Call, condition: str, *operands: str) -> str:
    then, otherwise = (", ".join(_expressions(call, n, operands, "tensorflow")) for n in _BRANCHES)
    # tf.cond unpacks a list of one tensor, and leaves a dict alone.
    return f'tf.cond({condition}, lambda: {{"y": [{then}]}}, lambda: {{"y": [{otherwise}]}})["y"]'


def _carried(call: Call) -> int:
    return len(call["body"].inputs) - 2


def _scanned(call: Call) -> int:
    return len(call["body"].outputs) - 1 - _carried(call)


def _draw_loop(draw: Draw, x: TensorType) -> Drawn:
    """Draw a loop with a fixed number of trips, or with a counter that steps up to a limit."""
    statements, condition = draw_chain(draw, x, "a", ("b",)), TensorType(BOOL, ())
    result, attrs = statements[-1].results[0], Attrs(trips=draw.pick((0, 1, 1, 2, 3, 5)))
    if draw.chance(0.6):
        scans = ("kept",) if attrs["trips"] > 0 and x.rank < MAX_RANK and draw.chance(0.3) else ()
        statements += [Statement("core.Identity", ("go",), ("again",), {})]
        if scans:
            statements.append(Statement("core.Identity", (result,), scans, {}))
        body = Body(("i", "go", "a"), ("b",), tuple(statements), ("again", result, *scans))
        first = condition if not scans and draw.chance(0.3) else None
        return attrs | {"body": body}, [first, x, _partner(draw, x)]
    statements += [
        Statement("core.Add", ("n", "step"), ("next",), {}),
        Statement("core.Less", ("next", "limit"), ("again",), {}),
    ]
    body = Body(
        ("i", "go", "a", "n"), ("b", "step", "limit"), tuple(statements), ("again", result, "next")
    )
    start, step, limit = [TensorType(draw.pick((I32, I64)), ())] * 3
    attrs = attrs if draw.chance(0.3) else {}
    return attrs | {"body": body}, [condition, x, start, _partner(draw, x), step, limit]


def _loop_requires(call: Call) -> Conditions:
    yield call.inputs[0] in (None, TensorType(BOOL, ()))
    yield from bodies_require(call)
    again, *results = body_outputs(call, "body")
    yield again == TensorType(BOOL, ())
    yield call["trips"] is not None or (call.inputs[0] is not None and not _scanned(call))
    yield from same_types(results[: _carried(call)], call.inputs[1 : 1 + _carried(call)])


def _loop_types(call: Call) -> list[TensorType]:
    _, *results = body_outputs(call, "body")
    count = _carried(call)
    scans = [tensor.with_shape((call["trips"], *tensor.shape)) for tensor in results[count:]]
    return [*results[:count], *scans]


def stacked(values: Sequence[BoundedValue]) -> BoundedValue:
    parts = [np.stack([getattr(value, part) for value in values]) for part in ("ref", "lo", "hi")]
    return BoundedValue(values[0].dtype, *parts)


def _loop(call: Call, condition: BoundedValue | None, *values: BoundedValue) -> list[BoundedValue]:
    count, trips = _carried(call), call["trips"]
    carried, captured, scans = list(values[:count]), values[count:], list[list[BoundedValue]]()
    go = condition or BoundedValue.exactly(BOOL, np.True_)
    while (trips is None or len(scans) < trips) and _holds(go):
        if len(scans) == _MOST_TRIPS:
            raise Undefined("a loop that may not end")
        number = BoundedValue.exactly(I64, np.int64(len(scans)))
        go, *results = run_body(call, call["body"], [number, go, *carried, *captured])
        carried = results[:count]
        scans.append(results[count:])
    # With no first condition, ONNX's text ignores the body's, and implementations do not.
    if (_scanned(call) or condition is None) and len(scans) != trips:
        raise Undefined("a loop that ends early")
    return [*carried, *map(stacked, zip(*scans, strict=True))]


def _loop_parts(
    call: Call, operands: Sequence[str], framework: str, suffix: str = ""
) -> tuple[str, str, str]:
    """Return the text of the loop's variables, of their next values, and of its condition."""
    state = ["i", "go", *[f"a{index}" for index in range(_carried(call))]]
    results = _expressions(call, "body", [*state, *operands[_carried(call) :]], framework)
    results = [text + suffix for text in results]
    test = "go" if call["trips"] is None else f"go & (i < {call['trips']})"
    return ", ".join(state), ", ".join(["i + 1", *results]), test


def _torch_loop(call: Call, condition: str | None, *operands: str) -> str:
    state, step, test = _loop_parts(call, operands, "torch", _CONTIGUOUS)
    place = f"device={operands[0]}.device"
    first = [f"torch.tensor(0, {place})", f"{condition or f'torch.tensor(True, {place})'}.clone()"]
    first += [x + _CONTIGUOUS for x in operands[: _carried(call)]]
    loop = f"lambda {state}: ({test}).clone(), lambda {state}: ({step}), ({', '.join(first)})"
    return f"torch.while_loop({loop})[2:]"


def _tf_loop(call: Call, condition: str | None, *operands: str) -> str:
    state, step, test = _loop_parts(call, operands, "tensorflow")
    first = ["tf.constant(0, tf.int64)", condition or "tf.constant(True)"]
    first += operands[: _carried(call)]
    loop = f"lambda {state}: {test}, lambda {state}: ({step}), ({', '.join(first)})"
    return f"tf.while_loop({loop})[2:]"


def _everywhere(call: Call, *values: BoundedValue | None) -> list[Any]:
    """Mark every element, since rounding inside a body is not followed into gradients."""
    return [value and np.ones(value.ref.shape, bool) for value in values]


_CONTROL: dict[str, Any] = {
    "since": 11,
    "dtypes": ALL,
    "primary_input": 1,
    "nondifferentiable": _everywhere,
    "is_composite": True,
    "weight": 1,
}

OPS = (
    define(
        "If",
        operands=(Operand("condition"), Operand("values")),
        attrs=dict.fromkeys(_BRANCHES),
        draw=_draw_if,
        requires=_if_requires,
        infer=lambda call: body_outputs(call, "then_branch"),
        bounds=_if,
        torch=Lowering(_torch_if, _lowerable("torch")),
        tf=Lowering(_tf_if, _lowerable("tensorflow")),
        **_CONTROL,
    ),
    define(
        "Loop",
        operands=(StaticOperand("trips"), Operand("condition"), _POSITIVE),
        attrs={"trips": None, "body": None},
        draw=_draw_loop,
        requires=_loop_requires,
        infer=_loop_types,
        work=lambda call: 64,
        bounds=_loop,
        traits=lambda call: ["scan output"] if _scanned(call) else [],
        torch=Lowering(_torch_loop, _lowerable("torch")),
        tf=Lowering(_tf_loop, _lowerable("tensorflow")),
        **_CONTROL,
    ),
)
