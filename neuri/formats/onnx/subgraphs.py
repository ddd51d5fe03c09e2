"""Converting a node's bodies to ONNX subgraphs, which read outer tensors by name."""

from typing import Any

import numpy as np

from neuri.abstract.binding import bind, unbind
from neuri.abstract.body import Body
from neuri.abstract.graph import Graph, Node
from neuri.abstract.op import Call, StaticOperand
from neuri.abstract.tensor import Arrays, TensorType
from neuri.ops import get_op
from neuri.ops.control_flow import bodies, body_types, calls_in

_NESTING = ("core.If", "core.Loop", "core.Scan")


def _subgraph(call: Call, body: Body, outer: list[str], prefix: str, is_dynamic: bool) -> Graph:
    operands, constants, nodes = body_types(call), Arrays(), []
    names = {name: prefix + name for name in body.inputs}
    names.update(zip(body.captured, outer, strict=True))
    types = dict(zip(names.values(), operands, strict=True))

    def define(param: StaticOperand, value: Any) -> str:
        data = constants[name := f"{prefix}c{len(constants)}"] = np.array(value, param.dtype.numpy)
        types[name] = TensorType(param.dtype, data.shape)
        return name

    calls = calls_in(body, operands, call.opset).calls
    for statement, inner in zip(body.statements, calls, strict=True):
        results = tuple(prefix + name for name in statement.results)
        nodes.append(unbind(inner, [n and names[n] for n in statement.operands], results, define))
        names.update(zip(statement.results, results, strict=True))
        types.update(zip(results, inner.outputs, strict=True))
    inputs, outputs = (tuple(names[name] for name in side) for side in (body.inputs, body.outputs))
    # Each open dimension gets a name of its own, which promises nothing about the others.
    labels = {n: tuple(f"{n}_{axis}" for axis in range(t.rank)) for n, t in types.items()}
    dynamic = labels if is_dynamic else {}
    return Graph(inputs, constants, tuple(nodes), outputs, types, call.opset, dynamic=dynamic)


def with_subgraphs(node: Node, graph: Graph) -> Node:
    """Return the node with a Graph for each Body, and without the captured operands."""
    if node.op not in _NESTING:
        return node
    call, _ = bind(get_op(node.op), node, graph, graph.constants | graph.pinned)
    attrs, inputs = dict(node.attrs), node.inputs
    for name, body in bodies(call):
        inputs = node.inputs[: len(node.inputs) - len(body.captured)]
        outer = [str(operand) for operand in node.inputs[len(inputs) :]]
        prefix = f"{node.outputs[0]}_{name.partition('_')[0]}_"
        attrs[name] = _subgraph(call, body, outer, prefix, graph.is_dynamic)
    return node._replace(inputs=inputs, attrs=attrs)
