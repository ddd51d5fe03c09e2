"""Writing a program as the `fn` and `inputs()` that a user's own file has."""

import ast
import re
from dataclasses import replace

from neuri.abstract.binding import bind
from neuri.abstract.expression import filled, is_safe
from neuri.abstract.graph import Case, Graph, InvalidGraph, Node
from neuri.formats.python.codegen import MAIN_GUARD, Step, assignment, block, check_names, steps
from neuri.formats.python.literals import UNPACK
from neuri.formats.python.torch_literals import tensor_literal
from neuri.ops import get_op
from neuri.ops.recorded import CALL, FUNCTION, GRAPH_BREAK, WRITES, recorded_node

_MAIN = f"""{MAIN_GUARD}
    calls = inputs()
    for arguments in calls if isinstance(calls, list) else [calls]:
        print(fn(*arguments))
"""
# A negative number whose digits were simplified leaves a sign before 0, True or False.
_SIGNED = re.compile(r"(?<![\w.)\]'\"])-(0|True|False)(?![\w.])")


def _plain_numbers(text: str) -> str:
    return _SIGNED.sub(lambda found: "-1" if found[1] == "True" else "0", text)


def _step(graph: Graph, node: Node) -> Step:
    return steps(replace(graph, nodes=(node,)), "torch")[0]


def as_recorded(graph: Graph, node: Node) -> Node:
    """Return a catalogue node as a recorded call. Raises InvalidGraph if it is no plain call."""
    if get_op(node.op).is_recorded:
        return node
    call, names = bind(get_op(node.op), node, graph, graph.constants | graph.pinned)
    operands = list(dict.fromkeys(filter(None, names)))
    text = call.emit(
        _step(graph, node).lowering.text, [n and f"_{operands.index(n)}" for n in names]
    )
    text = re.sub(r"\bF\.", "torch.nn.functional.", text)
    if len(node.outputs) == 1 and isinstance(call.op.infer(call), list):
        text = f"({text})[0]"
    if not is_safe(text):
        raise InvalidGraph(f"{node.op} is not one plain call in PyTorch")
    return recorded_node(text, operands, node.outputs)


def _recorded_lines(node: Node, read: set[str | None]) -> list[str]:
    expression = node.attrs.get(CALL)
    try:
        if not isinstance(expression, str) or not is_safe(expression):
            raise InvalidGraph(f"{node.op} has no plain PyTorch call, but {expression!r:.80}")
        text = filled(expression, [str(name) for name in node.inputs])
    except IndexError:
        raise InvalidGraph(f"{node.op} lacks an operand") from None
    text = _plain_numbers(text.replace("torch.nn.functional.", "F."))
    lines = ["torch._dynamo.graph_break()"] if node.attrs.get(GRAPH_BREAK) else []
    is_read = not read.isdisjoint(node.outputs)
    if isinstance(statement := ast.parse(text).body[0], ast.Assign):
        target = ast.unparse(statement.targets[0].value)  # type: ignore[attr-defined]
        return [*lines, text, *([f"{node.outputs[0]} = {target}"] if is_read else [])]
    is_bare = node.attrs.get(WRITES) and not is_read
    return [*lines, text if is_bare else f"{', '.join(node.outputs)} = {text}"]


def body_lines(graph: Graph) -> list[str]:
    """Write each node as a statement. Raises InvalidGraph for one that is not a plain call."""
    check_names(graph)
    for name in {
        *graph.outputs,
        *graph.inputs,
        *[n for node in graph.nodes for n in (*node.inputs, *node.outputs)],
    }:
        if name is not None and not name.isidentifier():
            raise InvalidGraph(f"the tensor name {name!r} cannot be a Python variable")
    if any(node.op == FUNCTION for node in graph.nodes):
        raise InvalidGraph("a function of your own runs on pt2, and only if you name its file")
    read = {*graph.outputs, *[name for node in graph.nodes for name in node.inputs]}
    lines = []
    for node in graph.nodes:
        if get_op(node.op).is_recorded:
            lines += _recorded_lines(node, read)
        else:
            lines.append(assignment(graph, _step(graph, node), {}).rpartition("  # ")[0])
    return lines


def argument_texts(graph: Graph) -> list[list[str]]:
    """Return the expression of each argument, for each time that the function is called."""
    calls = graph.arguments or ({},)
    for name, text in (item for given in calls for item in given.items()):
        if not is_safe(text, frozenset([*graph.inputs, *graph.constants])):
            raise InvalidGraph(f"the argument {name} is no plain expression, but {text!r:.80}")
    return [[_plain_numbers(given.get(name, name)) for name in graph.inputs] for given in calls]


def _tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def program_text(case: Case) -> str:
    graph = case.graph
    if graph.code:
        return graph.code.text
    calls = [_tuple(texts) for texts in argument_texts(graph)]
    words = set(re.findall(r"\w+", " ".join(calls)))
    tensors = [
        f"{name} = {tensor_literal(data, graph.types[name].dtype)}"
        for name, data in (case.inputs | graph.constants).items()
        if name in words
    ]
    returned = [f"return {calls[0]}"]
    if len(calls) > 1:
        returned = ["return [", *[f"    {call}," for call in calls], "]"]
    body = block([*body_lines(graph), f"return {', '.join(graph.outputs)}"], 1)
    is_packed = any("unpack(" in line for line in tensors)
    imports = ["import base64", "import zlib", "", "import numpy as np"] if is_packed else []
    imports += ["import torch", *(["import torch.nn.functional as F"] if "F." in body else [])]
    parts = [
        block(imports, 0),
        f"def fn({', '.join(graph.inputs)}):\n{body}",
        UNPACK if is_packed else "",
        f"def inputs():\n{block([*tensors, *returned], 1)}",
    ]
    return "\n\n".join(filter(None, parts)) + _MAIN
