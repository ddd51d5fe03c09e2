"""Making a Graph of any ONNX model, for one set of inputs."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from neuri.abstract.graph import Case, Graph, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.tensor import Array, Arrays
from neuri.formats.onnx import node_reader
from neuri.formats.onnx.extract import operands_of
from neuri.formats.onnx.node_reader import STANDARD, NodeReader, tensor_type
from neuri.ops.opaque import PREFIX, Observed, Opinions, summary
from neuri.oracles.reference import Evaluation

_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Decided(NamedTuple):
    """An opaque node's results, as `Observed` holds them."""

    results: tuple[Array, ...]
    opinions: Opinions = Opinions()
    unsure: tuple[Array, ...] = ()


# Takes an opaque node, its operands by name, and the names of the model's constants.
Decide = Callable[[onnx.NodeProto, Mapping[str, BoundedValue], Collection[str]], Decided]


def is_random(proto: onnx.NodeProto) -> bool:
    inner = (node for body in node_reader.subgraphs(proto) for node in body.node)
    is_training = proto.op_type == "Dropout" and len(proto.input) > 2
    return is_training or proto.op_type.startswith(_RANDOM) or any(map(is_random, inner))


def _unobservable(*_: object) -> Decided:
    raise InvalidGraph("it has an operator that the catalogue lacks")


def _open_dimensions(model: onnx.ModelProto) -> dict[str, tuple[str | None, ...]]:
    found = {
        info.name: tuple(
            None if dim.HasField("dim_value") else dim.dim_param or f"{info.name}_{axis}"
            for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        )
        for info in model.graph.input
    }
    return {name: labels for name, labels in found.items() if any(labels)}


def imported(
    model: onnx.ModelProto, inputs: Arrays, decide: Decide = _unobservable, lenient: bool = False
) -> tuple[Case, dict[str, BoundedValue]]:
    """Raises InvalidGraph if it has values that no Graph holds, such as strings or sequences.

    Unless `lenient`, it raises Undefined as `evaluate` does.
    """
    body = model.graph
    opset = max((item.version for item in model.opset_import if item.domain in STANDARD), default=0)
    if body.sparse_initializer:
        raise InvalidGraph("it has sparse tensors")
    constants = {t.name: numpy_helper.to_array(t) for t in body.initializer if t.name not in inputs}
    protos, read = [], {info.name for info in body.output}
    read.update(name for proto in body.node for name in operands_of(proto))
    for proto in body.node:
        if opset < 11 and proto.op_type == "Dropout" and read.isdisjoint(proto.output[1:]):
            protos.append(onnx.helper.make_node("Identity", proto.input, proto.output[:1]))
        elif (data := node_reader.constant_of(proto)) is None:
            protos.append(proto)
        else:
            constants[proto.output[0]] = data
    types = {name: tensor_type(data) for name, data in (constants | inputs).items()}
    outputs = tuple(info.name for info in body.output)
    graph = Graph(tuple(inputs), constants, (), outputs, types, opset)
    evaluation, nodes = Evaluation(graph, inputs, lenient), []
    reader = NodeReader(evaluation.types, constants, opset)

    def opaque(proto: onnx.NodeProto) -> Node:
        outer = node_reader.captured(proto)
        operands, results = (
            [n or None for n in node_reader.trimmed([*proto.input, *outer])],
            [*filter(None, proto.output)],
        )
        values = {name: evaluation.value(name) for name in operands if name}
        decided = decide(proto, values, constants.keys())
        seen = Observed(
            model=node_reader.alone(proto, model),
            captured=tuple(outer),
            operands=tuple(summary(values.get(name or "")) for name in operands),
            is_random=is_random(proto),
            **decided._asdict(),
        )
        return Node(PREFIX + proto.op_type, tuple(operands), tuple(results), {"observed": seen})

    with np.errstate(all="ignore"):
        for proto in protos:
            with contextlib.suppress(InvalidGraph):
                evaluation.add(node := reader.read(proto))
                nodes.append(node)
                continue
            evaluation.add(node := opaque(proto))
            nodes.append(node)
    dynamic = {name: labels for name, labels in _open_dimensions(model).items() if name in inputs}
    graph = replace(
        graph, nodes=tuple(nodes), types=evaluation.types, pinned=evaluation.pinned, dynamic=dynamic
    )
    return Case(graph, inputs), {name: evaluation.value(name) for name in graph.types}
