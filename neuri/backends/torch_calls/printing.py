"""Writing a call of PyTorch as an expression, and evaluating one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.expression import is_safe

_METHOD = "torch.Tensor."
# A function that is in several of these is named by the first.
_NAMESPACES = (
    *("torch.nn.functional", "torch", "torch.linalg", "torch.fft", "torch.special"),
    *("torch.masked", "torch.signal.windows"),
)
_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "div": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# The methods that are written as operators.
_OPERATORS = {
    **{f"__{name}__": f"{{0}} {sign} {{1}}" for name, sign in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": f"{{1}} {sign} {{0}}" for name, sign in _ARITHMETIC.items()},
    "__neg__": "-{0}",
    "__pos__": "+{0}",
    "__invert__": "~{0}",
}
# The methods that are written as another, which does the same.
_SYNONYMS = {
    "__abs__": "abs",
    "__ipow__": "pow_",
    "__imod__": "remainder_",
    "__idiv__": "div_",
    "__iadd__": "add_",
    "__isub__": "sub_",
    "__imul__": "mul_",
    "__itruediv__": "div_",
    "__iand__": "bitwise_and_",
    "__ior__": "bitwise_or_",
    "__ixor__": "bitwise_xor_",
    "__ilshift__": "bitwise_left_shift_",
    "__irshift__": "bitwise_right_shift_",
    "__ifloordiv__": "floor_divide_",
    "type": "to",
}


class Printed(NamedTuple):
    # Such as `torch.linalg.det` or `torch.Tensor.view`.
    function: str
    expression: str
    # What `_0`, `_1` and so on stand for.
    tensors: tuple[Any, ...]


@cache
def _public_names() -> dict[int, str]:
    """Map the id of each function to its name, preferring its own name to an alias."""
    import torch

    members = [
        (space, name, value)
        for space in _NAMESPACES
        for name, value in vars(attrgetter(space)(SimpleNamespace(torch=torch))).items()
    ]
    members += [("torch.Tensor", name, getattr(torch.Tensor, name)) for name in dir(torch.Tensor)]
    members = [member for member in members if callable(member[2])]
    members.sort(key=lambda member: getattr(member[2], "__name__", "") != member[1])
    # A private name is the last resort.
    members.sort(key=lambda member: member[1].startswith("_") and not member[1].endswith("__"))
    return {id(value): f"{space}.{name}" for space, name, value in reversed(members)}


def _is_property(function: Any) -> bool:
    return getattr(function, "__name__", "") == "__get__"


def function_name(function: Any) -> str:
    """Return the name by which source reaches the function, or nothing if it has none."""
    import torch

    if _is_property(function):
        return _METHOD + getattr(function.__self__, "__name__", "")
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if isinstance(function, torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}"
    if name := _public_names().get(id(function)):
        return name
    # Python wraps some methods and functions, and a mode is shown what is inside.
    name = getattr(function, "__name__", "")
    if getattr(torch._C.TensorBase, name, None) is function:
        return _METHOD + name
    is_functional = getattr(function, "__module__", "") == "torch.nn.functional"
    public = name.removeprefix("_")
    return f"torch.nn.functional.{public}" if is_functional else ""


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float('{value}')"


class _Printer:
    """Writes arguments, and numbers the tensors among them."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []

    def value(self, value: Any) -> str:
        import torch

        if isinstance(value, torch.Tensor):
            if not any(value is tensor for tensor in self.tensors):
                self.tensors.append(value)
            return f"_{[id(tensor) for tensor in self.tensors].index(id(value))}"
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | str):
            return repr(value)
        if isinstance(value, float):
            return _number(value)
        if isinstance(value, complex):
            return f"complex({_number(value.real)}, {_number(value.imag)})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, list | range):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.value, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if value is Ellipsis:
            return "..."
        raise ValueError(f"an argument is of type {type(value).__name__}")

    def operand(self, value: Any) -> str:
        text = self.value(value)
        return f"({text})" if text.startswith("-") else text

    def index(self, index: Any) -> str:
        if isinstance(index, tuple) and index:
            items = [self.value(i) if isinstance(i, tuple) else self.index(i) for i in index]
            return ", ".join(items) + ("," if len(items) == 1 else "")
        if isinstance(index, slice):
            parts = (index.start, index.stop, index.step)
            return ":".join("" if p is None else self.value(p) for p in parts).removesuffix(":")
        return self.value(index)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        named = (f"{key}={self.value(value)}" for key, value in kwargs.items())
        return ", ".join([*map(self.value, args), *named])

    def method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        if name in _OPERATORS and not kwargs:
            return _OPERATORS[name].format(*map(self.operand, args))
        owner = self.operand(args[0])
        if name == "__getitem__":
            return f"{owner}[{self.index(args[1])}]"
        if name == "__setitem__":
            return f"{owner}[{self.index(args[1])}] = {self.value(args[2])}"
        return f"{owner}.{name}({self.arguments(args[1:], kwargs)})"


def _without_placement(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Drop the device and the like, which are decided by how the program is called."""
    import torch

    dropped = ("device", "pin_memory", "requires_grad")
    kwargs = {key: value for key, value in kwargs.items() if key not in dropped}
    if name == f"{_METHOD}to" and len(args) > 1 and isinstance(args[1], str | torch.device):
        named = dict(zip(("dtype", "non_blocking", "copy"), args[2:], strict=False))
        return args[:1], named | kwargs
    return args, kwargs


def print_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Printed:
    """Write a call as an expression. Raise ValueError, with the reason, if there is none."""
    name, printer = function_name(function), _Printer()
    if not name:
        raise ValueError(f"{getattr(function, '__name__', function)} is not a public function")
    args, kwargs = _without_placement(name, args, kwargs)
    if name.startswith(_METHOD):
        method = name.removeprefix(_METHOD)
        method = _SYNONYMS.get(method, method)
        name = _METHOD + method
        if method == "data":
            name, text = f"{_METHOD}detach", f"{printer.value(args[0])}.detach()"
        elif _is_property(function):
            text = f"{printer.value(args[0])}.{method}"
        else:
            text = printer.method(method, args, kwargs)
    else:
        text = f"{name}({printer.arguments(args, kwargs)})"
    if not is_safe(text):
        raise ValueError(f"{text[:80]} is not an expression that a graph may hold")
    return Printed(name, text, tuple(printer.tensors))


def evaluate(expression: str, tensors: Sequence[Any]) -> Any:
    """Return an expression's value, which for `_0[i] = _1` is `_0` afterwards."""
    import torch

    if not is_safe(expression):
        raise ValueError(f"{expression[:80]} is not an expression that a graph may hold")
    scope = {"torch": torch} | {f"_{i}": tensor for i, tensor in enumerate(tensors)}
    try:
        code = compile(expression, "<call>", "eval")
    except SyntaxError:
        exec(expression, scope)
        return tensors[0]
    return eval(code, scope)
