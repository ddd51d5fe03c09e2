"""Shorthands for writing an operator in PyTorch and TensorFlow."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from neuri.abstract.op import Call, Conditions, Lowering


def torch_function(name: str, **fields: Any) -> Lowering:
    """`torch.name(x)`, which has the in-place method `x.name_()`."""
    return Lowering(f"torch.{name}({{0}})", in_place=f"{{0}}.{name}_()", **fields)


def torch_operator(symbol: str, method: str = "", **fields: Any) -> Lowering:
    """A Python operator, which takes scalars and mixed dtypes. `method` is its in-place form."""
    in_place = f"{{0}}.{method}({{1}})" if method else None
    return Lowering(f"{{0}} {symbol} {{1}}", in_place=in_place, promotes=True, **fields)


def folded(template: str, alone: str) -> Callable[..., str]:
    """Fold the two-operand `template` over the operands. `alone` is the text for just one."""
    return lambda call, *names: (
        reduce(template.format, names) if len(names) > 1 else alone.format(*names)
    )


def one_result(call: Call) -> Conditions:
    return [len(call.outputs) == 1]


def subscript(x: str, entries: Sequence[str]) -> str:
    """`x[:, 1:3]`, without the trailing whole axes."""
    entries = list(entries)
    while len(entries) > 1 and entries[-1] == ":":
        entries.pop()
    return f"{x}[{', '.join(entries)}]"


def span(start: int, end: int | None, step: int) -> str:
    return f"{start}:{'' if end is None else end}" + (f":{step}" if step != 1 else "")


def output_shape(call: Call) -> list[int]:
    return list(call.outputs[0].shape)


def channels_last(call: Call, x: str, operation: Callable[[str], str]) -> str:
    """Wrap `operation` in transposes, since TensorFlow's CPU kernels want the channels last."""
    rank = call.x.rank
    inner = operation(f"tf.transpose({x}, {[0, *range(2, rank), 1]})")
    return f"tf.transpose({inner}, {[0, rank - 1, *range(1, rank - 1)]})"
