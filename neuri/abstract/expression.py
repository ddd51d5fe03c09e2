"""The expressions of recorded calls: a small, safe part of Python.

An expression is a call such as `torch.add(_0, _1, alpha=2)` or `_0.add_(_1)`, whose operands are
`_0`, `_1` and so on. It may also index, use operators and conditions, or be one assignment such as
`_0[1:] = _1`. A graph may come from anyone, so nothing else is written into source.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from functools import lru_cache

_NAMESPACES = {
    "torch",
    "torch.fft",
    "torch.linalg",
    "torch.masked",
    "torch.nn.functional",
    "torch.ops.aten",
    "torch.signal.windows",
    "torch.special",
}
_BUILT_INS = {"complex", "float", "int", "len", "list", "range", "slice", "sum", "tuple"}
_VALUES = re.compile(
    r"(u?int|b?float|complex)\d+|float8_e\dm\d[a-z]*|bool|half|float|double|int|long|inf|nan|pi"
    r"|strided|(contiguous|preserve)_format|channels_last(_3d)?"
)
_PROPERTIES = {"H", "T", "dtype", "imag", "indices", "mH", "mT", "ndim", "real", "shape", "values"}
# The name of an operator: not a class, nothing private, and of the special methods only Python's.
_OPERATOR = re.compile(
    r"(_foreach_)?[a-z][a-z0-9_]*|__(getitem|abs|neg|pos|invert|eq|ne|lt|le|gt|ge)__"
    r"|__[ir]?(add|sub|mul|(true|floor)?div|mod|pow|matmul|and|x?or|[lr]shift)__"
)
# Words in the names of functions that reach files, code, raw memory, devices or global state.
_UNSAFE_WORDS = {
    *("dump", "dumps", "file", "load", "save", "tofile"),
    *("classproperty", "compile", "dispatch", "encode", "fork", "format", "function", "hook"),
    *("import", "init", "ir", "library", "module", "parse", "register", "script", "comment"),
    *("dlpack", "frombuffer", "memory", "numpy", "ptr", "sparse", "storage", "subclass"),
    *("cuda", "fbgemm", "ipu", "mkldnn", "mtia", "stream", "xpu"),
    *("autocast", "environment", "get", "rng", "seed", "set", "use"),
}
_UNSAFE_NAMES = {
    *("apply_", "backward", "map2_", "map_", "new", "type", "typename", "vmap", "wait", "warn"),
    *("dist_backward", "enable_grad", "inference_mode", "no_grad", "to_here", "while_loop"),
    "thread_safe_generator",
}
# A word, or an equation of einsum.
_TEXT = re.compile(r"[\w-]*|([A-Za-z, ]|\.\.\.|->)*", re.ASCII)
_OPERAND = re.compile(r"\b_(\d+)\b")
_PLAIN = (
    *(ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.List, ast.Slice, ast.Subscript),
    *(ast.Tuple, ast.UnaryOp, ast.boolop, ast.cmpop, ast.expr_context, ast.operator, ast.unaryop),
)
_LONGEST = 4000


def dotted_name(node: ast.AST) -> str:
    """Return `torch.a.b` for such a chain of attributes, and nothing for any other node."""
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) and node.id in _NAMESPACES else ""


def _is_operator(name: str) -> bool:
    is_unsafe = name in _UNSAFE_NAMES or not _UNSAFE_WORDS.isdisjoint(name.split("_"))
    return bool(_OPERATOR.fullmatch(name)) and not is_unsafe


def _is_safe(node: ast.AST, names: frozenset[str] | None, is_called: bool = False) -> bool:
    if isinstance(node, ast.Constant):
        value = node.value
        if isinstance(value, str):
            return bool(_TEXT.fullmatch(value)) and not _OPERAND.search(value)
        return not isinstance(value, bytes)
    if isinstance(node, ast.Name):
        is_operand = _OPERAND.fullmatch(node.id) if names is None else node.id in names
        return bool(is_operand) or (is_called and node.id in _BUILT_INS)
    if isinstance(node, ast.Attribute):
        if name := dotted_name(node):
            # Only a dtype or the like may be named without being called, and never a module.
            is_value = name.count(".") == 1 and bool(_VALUES.fullmatch(node.attr))
            is_function = is_called and name.rpartition(".")[0] in _NAMESPACES
            return is_value or (is_function and _is_operator(node.attr))
        is_allowed = _is_operator(node.attr) if is_called else node.attr in _PROPERTIES
        return is_allowed and _is_safe(node.value, names)
    if isinstance(node, ast.Call):
        arguments = [*node.args, *[keyword.value for keyword in node.keywords]]
        is_named = isinstance(node.func, (ast.Name, ast.Attribute))
        return (
            is_named
            and _is_safe(node.func, names, is_called=True)
            and all(keyword.arg for keyword in node.keywords)
            and all(_is_safe(argument, names) for argument in arguments)
        )
    return isinstance(node, _PLAIN) and all(_is_safe(n, names) for n in ast.iter_child_nodes(node))


@lru_cache(maxsize=4096)
def is_safe(text: str, names: frozenset[str] | None = None) -> bool:
    """Whether the text is an expression. Its operands are `names`, or else `_0`, `_1` and so on."""
    is_one_line = text.isascii() and text.isprintable() and "#" not in text and ";" not in text
    if len(text) > _LONGEST or not is_one_line:
        return False
    try:
        (statement,) = ast.parse(text).body
        if isinstance(statement, ast.Assign) and names is None:
            (target,) = statement.targets
            parts = [target, statement.value]
            return isinstance(target, ast.Subscript) and all(_is_safe(n, names) for n in parts)
        return isinstance(statement, ast.Expr) and _is_safe(statement.value, names)
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        return False


def filled(text: str, operands: Sequence[str]) -> str:
    """Put the operands' names in the place of `_0`, `_1` and so on."""
    return _OPERAND.sub(lambda found: operands[int(found[1])], text)
