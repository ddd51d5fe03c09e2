"""Editing a recorded call's expression and data. No edit knows whether its result is valid."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from neuri.abstract.dtypes import BOOL, DType
from neuri.abstract.tensor import Array

# Keywords whose integers are axes, and never sizes.
_AXIS_KEYWORDS = re.compile(r"dims?\d?|axis\d?|dimension|start_dim|end_dim|source|destination")


def _parsed(expression: str) -> ast.stmt:
    return ast.parse(expression).body[0]


def main_call(tree: ast.AST) -> ast.Call | None:
    return next((node for node in ast.walk(tree) if isinstance(node, ast.Call)), None)


def _constants(tree: ast.AST, keyword: str = "") -> Iterator[tuple[ast.Constant, str]]:
    """Yield each number, bool and string, with the keyword that it stands under."""
    keyword = (tree.arg or "") if isinstance(tree, ast.keyword) else keyword
    if isinstance(tree, ast.Constant) and isinstance(tree.value, int | float | str):
        yield tree, keyword
    elif not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)):
        for child in ast.iter_child_nodes(tree):
            yield from _constants(child, keyword)


def constants(expression: str) -> list[tuple[Any, str]]:
    return [(node.value, keyword) for node, keyword in _constants(_parsed(expression))]


def with_constants(expression: str, change: Callable[[int, Any, str], Any]) -> str:
    """Replace each constant by `change(position, value, keyword)`."""
    tree = _parsed(expression)
    for position, (node, keyword) in enumerate(list(_constants(tree))):
        node.value = change(position, node.value, keyword)
    # Parsing again puts a negative number in brackets where it needs them.
    return ast.unparse(_parsed(ast.unparse(tree).replace("--", "")))


def with_constant(expression: str, position: int, text: str) -> str:
    """Replace one constant by an expression."""
    marked = with_constants(expression, lambda at, old, _: "PLACE" if at == position else old)
    return ast.unparse(_parsed(marked.replace("'PLACE'", f"({text})"))).replace("--", "")


def with_sizes(expression: str, sizes: Mapping[int, int]) -> str:
    """Change each integer that equals a size as that size changes."""

    def change(position: int, value: Any, keyword: str) -> Any:
        is_size = type(value) is int and not _AXIS_KEYWORDS.fullmatch(keyword)
        return sizes.get(value, value) if is_size else value

    return with_constants(expression, change)


@lru_cache(maxsize=4096)
def keywords(expression: str) -> dict[str, str]:
    call = main_call(_parsed(expression))
    return {str(each.arg): ast.unparse(each.value) for each in call.keywords} if call else {}


def with_keyword(expression: str, name: str, text: str | None) -> str:
    """Set a keyword argument, or with None take it away."""
    tree = _parsed(expression)
    if call := main_call(tree):
        call.keywords = [each for each in call.keywords if each.arg != name]
        if text is not None:
            call.keywords.append(ast.keyword(name, ast.parse(text, mode="eval").body))
    return ast.unparse(tree)


def without_last_argument(expression: str) -> str:
    tree = _parsed(expression)
    if (call := main_call(tree)) and len(call.args) > 1:
        call.args.pop()
    return ast.unparse(tree)


def as_method(expression: str, method: str) -> str | None:
    """Turn `torch.f(_0, ...)` or `_0.f(...)` into `_0.method(...)`, if it has that form."""
    tree = _parsed(expression)
    call = tree.value if isinstance(tree, ast.Expr) else None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return None
    owner = call.func.value
    if not (isinstance(owner, ast.Name) and owner.id.startswith("_")):
        if not (call.args and isinstance(call.args[0], ast.Name)):
            return None
        owner = call.args.pop(0)
    call.func = ast.Attribute(owner, method, ast.Load())
    return ast.unparse(tree)


def renumbered(expression: str, operands: Sequence[Any]) -> tuple[str, list[Any]]:
    """Return the expression with only the operands that it still uses, numbered from 0."""
    used = list(dict.fromkeys(map(int, re.findall(r"\b_(\d+)\b", expression))))
    text = re.sub(r"\b_(\d+)\b", lambda found: f"_{used.index(int(found[1]))}", expression)
    return text, [operands[at] for at in used]


def resized(data: Array, sizes: Mapping[int, int]) -> Array:
    """Give each axis its new size, repeating the data where it grows."""
    shape = tuple(sizes.get(size, size) for size in data.shape)
    if not data.size:
        return np.ones(shape, data.dtype)
    for axis, size in enumerate(shape):
        data = data.take(np.arange(size), axis, mode="wrap")
    return np.array(data, order="C")


def converted(data: Array, dtype: DType) -> Array:
    """Cast data to a dtype, keeping it varied and inside the dtype's range."""
    with np.errstate(all="ignore"):
        if data.dtype.kind == "c" and not dtype.is_complex:
            data = data.real
        if dtype is BOOL:
            data = data > 0
        elif dtype.is_integer:
            data = np.rint(np.nan_to_num(data.astype(np.float64), posinf=9, neginf=-9))
            data = np.abs(data) if dtype.lowest == 0 else data
            data = np.clip(data, max(dtype.lowest, -(2**31)), min(dtype.highest, 2**31))
        elif dtype.is_complex and data.dtype.kind != "c":
            data = data + 0.5j * np.roll(data, 1)
        return np.asarray(dtype.cast(np.asarray(data)))
