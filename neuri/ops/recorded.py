"""Recorded calls: nodes that hold a PyTorch expression, and have no reference but eager mode."""

import ast
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from neuri.abstract.dtypes import DType
from neuri.abstract.expression import dotted_name
from neuri.abstract.graph import Graph, InvalidGraph, Node
from neuri.abstract.op import Op

PREFIXES = ("torch.", "python.")
# The one node of a user's own function, whose code is in `Graph.code`.
FUNCTION = "python.fn"
# A node's attributes: its expression; whether it writes to an operand; whether the compiled graph
# is broken before it.
CALL, WRITES, GRAPH_BREAK = "call", "writes", "graph_break"

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.MatMult: "matmul",
    ast.USub: "neg",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "bitwise_left_shift",
    ast.RShift: "bitwise_right_shift",
    ast.Invert: "bitwise_not",
    ast.UAdd: "positive",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


def _no_reference(*_: Any) -> Any:
    raise InvalidGraph("only PyTorch can compute a recorded call")


@cache
def recorded(name: str) -> Op:
    return Op(
        name=name,
        onnx="",
        dtypes=tuple(DType),
        attrs={CALL: None, WRITES: 0, GRAPH_BREAK: 0},
        infer=_no_reference,
        reference=_no_reference,
        bounds=_no_reference,
        is_recorded=True,
    )


def _function(node: ast.AST) -> str:
    """Name the outermost operation of an expression."""
    if isinstance(node, ast.Assign):
        return "torch.Tensor.__setitem__"
    if isinstance(node, ast.Subscript):
        is_tensor = isinstance(node.value, ast.Name)
        return "torch.Tensor.__getitem__" if is_tensor else _function(node.value)
    if isinstance(node, ast.Call):
        is_wrapper = isinstance(node.func, ast.Name) and node.args
        return _function(node.args[0] if is_wrapper else node.func)
    if isinstance(node, ast.Attribute):
        return dotted_name(node) or f"torch.Tensor.{node.attr}"
    if isinstance(node, ast.Expr):
        return _function(node.value)
    operator = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", None)
    name = _OPERATORS.get(type(operator))  # type: ignore[arg-type]
    return f"torch.{name}" if name else f"python.{type(node).__name__.lower()}"


def _writes(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr.endswith("_") and not node.attr.endswith("__")
    if isinstance(node, ast.keyword):
        return node.arg == "out" or (node.arg == "inplace" and ast.unparse(node.value) == "True")
    return isinstance(node, ast.Assign)


@lru_cache(maxsize=4096)
def _described(expression: str) -> tuple[str, bool]:
    (statement,) = ast.parse(expression).body
    return _function(statement), any(map(_writes, ast.walk(statement)))


def recorded_node(expression: str, operands: Sequence[str], results: Sequence[str]) -> Node:
    """Make the node of an expression, named after the function that it calls."""
    name, writes = _described(expression)
    attrs = {CALL: expression, WRITES: 1} if writes else {CALL: expression}
    return Node(name, tuple(operands), tuple(results), attrs)


def needs_tensors(graph: Graph) -> bool:
    """Whether a program writes, or is called on views. An exported model gets only plain arrays."""
    return any(graph.arguments) or any(WRITES in node.attrs for node in graph.nodes)
