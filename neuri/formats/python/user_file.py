"""A user's own Python file, which defines `fn` and `inputs()`."""

import ast
from pathlib import Path

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import EAGER_ORACLE, Code, Graph, Node
from neuri.abstract.onnx_schema import OPSETS
from neuri.abstract.tensor import TensorType
from neuri.ops.recorded import FUNCTION

NEEDED = ("fn", "inputs")


def defined_names(text: str) -> set[str]:
    """Return the names that a file binds outside its functions and classes, without running it."""
    names, waiting = set[str](), list[ast.AST](ast.parse(text).body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
            waiting += ast.iter_child_nodes(node)
    return names


def function_graph(text: str, path: Path) -> Graph:
    """Return the graph whose one node stands for the file's function."""
    node, types = Node(FUNCTION, (), ("result",), {}), {"result": TensorType(F32, ())}
    code = Code(text, str(path.absolute()))
    return Graph((), {}, (node,), node.outputs, types, OPSETS[-1], oracle=EAGER_ORACLE, code=code)
