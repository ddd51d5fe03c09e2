"""Single edits that make a program simpler. Eager mode then says which of them are valid."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from neuri.abstract.dtypes import BOOL, F32, DType
from neuri.abstract.graph import Case, Node
from neuri.abstract.tensor import Array, TensorType
from neuri.formats.python.program_writer import as_recorded
from neuri.generators.programs import edits
from neuri.ops.recorded import CALL, GRAPH_BREAK, recorded_node
from neuri.reduction.needs import Need, argument, other_than_float32

_GRADIENT = ".requires_grad_()"


def _with_nodes(case: Case, nodes: Sequence[Node]) -> Case:
    return Case(replace(case.graph, nodes=tuple(nodes)), case.inputs).computing(case.graph.outputs)


def with_call(case: Case, index: int, expression: str, operands: Sequence[str | None]) -> Case:
    nodes = list(case.graph.nodes)
    node = recorded_node(*edits.renumbered(expression, operands), nodes[index].outputs)
    if nodes[index].attrs.get(GRAPH_BREAK):
        node = node._replace(attrs={**node.attrs, GRAPH_BREAK: 1})
    return _with_nodes(case, [*nodes[:index], node, *nodes[index + 1 :]])


def _with_inputs(case: Case, arrays: Mapping[str, tuple[DType, Array]]) -> Case:
    types = {name: TensorType(dtype, data.shape) for name, (dtype, data) in arrays.items()}
    inputs = case.inputs | {name: data for name, (_, data) in arrays.items()}
    return Case(replace(case.graph, types={**case.graph.types, **types}), inputs)


def _with_arguments(case: Case, calls: Sequence[Mapping[str, str]]) -> Case:
    calls = [{name: text for name, text in given.items() if text != name} for given in calls]
    graph = replace(case.graph, arguments=tuple(calls) if len(calls) > 1 or any(calls) else ())
    return Case(graph, case.inputs).computing(graph.outputs)


def all_recorded(case: Case) -> Case:
    """Return the program with each catalogue operator as the PyTorch call that it is written as."""
    return _with_nodes(case, [as_recorded(case.graph, node) for node in case.graph.nodes])


def plainer_calling(case: Case) -> Iterator[Case]:
    """Propose fewer calls, no gradients, contiguous inputs, and no graph break."""
    calls, nodes = case.graph.arguments, case.graph.nodes
    if calls:
        yield _with_arguments(case, ())
    for at in range(len(calls) if len(calls) > 1 else 0):
        yield _with_arguments(case, [*calls[:at], *calls[at + 1 :]])
    for name in dict.fromkeys(name for given in calls for name in given):
        has_gradient = _GRADIENT in calls[-1].get(name, "")
        for text in [name, name + _GRADIENT] if has_gradient else [name]:
            yield _with_arguments(case, [{**given, name: text} for given in calls])
        if has_gradient:
            plain = [{**g, name: g.get(name, name).removesuffix(_GRADIENT)} for g in calls]
            yield _with_arguments(case, plain)
    if any(node.attrs.get(GRAPH_BREAK) for node in nodes):
        yield _with_nodes(case, [recorded_node(n.attrs[CALL], n.inputs, n.outputs) for n in nodes])  # type: ignore[arg-type]


def fewer_outputs(case: Case) -> Iterator[Case]:
    outputs = case.graph.outputs
    for name in outputs if len(outputs) > 1 else ():
        yield case.computing([name])
    for name in outputs if len(outputs) > 2 else ():
        yield case.computing(other for other in outputs if other != name)


def bypasses(case: Case) -> Iterator[Case]:
    """Propose that a call's readers read one of its operands instead."""
    graph = case.graph
    for node in graph.nodes if len(graph.nodes) > 1 else ():
        for source in dict.fromkeys(filter(None, node.inputs)):
            result, others = node.outputs[0], [other for other in graph.nodes if other is not node]
            is_fit = graph.types[source] == graph.types[result] and len(node.outputs) == 1
            if is_fit and not (source in graph.inputs and result in graph.outputs):
                rewired = replace(graph, nodes=tuple(others)).renamed({result: source})
                yield Case(rewired, case.inputs).computing(dict.fromkeys(rewired.outputs))


def ordinary_values(case: Case) -> Iterator[Case]:
    """Propose finite values, and no empty tensor."""
    tensors = {name: (case.graph.types[name].dtype, data) for name, data in case.inputs.items()}
    odd = {name: each for name, each in tensors.items() if not np.isfinite(each[1]).all()}
    if odd:
        finite = {n: (t, np.array(np.nan_to_num(x, True, 1, 9, -9))) for n, (t, x) in odd.items()}
        yield _with_inputs(case, finite)
    if empty := {name: each for name, each in tensors.items() if not each[1].size}:
        yield _with_inputs(case, {n: (t, edits.resized(x, {0: 2})) for n, (t, x) in empty.items()})


def plainer_calls(case: Case) -> Iterator[Case]:
    """Propose each call without a keyword or its last argument, and not in place."""
    for index, node in enumerate(case.graph.nodes):
        expression = node.attrs[CALL]
        options = [edits.with_keyword(expression, key, None) for key in edits.keywords(expression)]
        options.append(edits.without_last_argument(expression))
        options.append(re.sub(r"(?<=[a-z\d])_\(", "(", expression, count=1))
        for text in options:
            if text != expression:
                yield with_call(case, index, text, node.inputs)


def _in_float32(case: Case) -> Iterator[tuple[DType, Case]]:
    types = case.graph.types
    for dtype in sorted({types[name].dtype for name in case.inputs} - {F32}):
        chosen = {name: data for name, data in case.inputs.items() if types[name].dtype is dtype}
        arrays = {name: (F32, edits.converted(data, F32)) for name, data in chosen.items()}
        yield dtype, _with_inputs(case, arrays)


def commoner_dtypes(case: Case) -> Iterator[Case]:
    return (converted for _, converted in _in_float32(case))


def without_needs(case: Case) -> Iterator[tuple[Need, Case]]:
    """Propose the program without each keyword or dtype that it may need."""
    for index, node in enumerate(case.graph.nodes):
        for key in edits.keywords(node.attrs[CALL]) if CALL in node.attrs else ():
            text = edits.with_keyword(node.attrs[CALL], key, None)
            yield argument(key, node.op), with_call(case, index, text, node.inputs)
    for dtype, converted in _in_float32(case):
        yield other_than_float32(dtype), converted


def _resized(case: Case, sizes: Mapping[int, int], in_calls: bool) -> Case:
    types = case.graph.types
    case = _with_inputs(
        case,
        {name: (types[name].dtype, edits.resized(x, sizes)) for name, x in case.inputs.items()},
    )
    for index, node in enumerate(case.graph.nodes if in_calls else ()):
        case = with_call(case, index, edits.with_sizes(node.attrs[CALL], sizes), node.inputs)
    return case


def smaller(case: Case) -> Iterator[Case]:
    """Propose smaller sizes, all at once and then each alone, and then a lower rank."""
    sizes = sorted({size for data in case.inputs.values() for size in data.shape if size > 2})
    wishes = [dict.fromkeys(sizes, 2)] if sizes else []
    wishes += [{size: 2} for size in reversed(sizes) if len(sizes) > 1 and size > 4]
    for wish in wishes:
        yield _resized(case, wish, in_calls=False)
        yield _resized(case, wish, in_calls=True)
    top = max((data.ndim for data in case.inputs.values()), default=0)
    highest = {name: x for name, x in case.inputs.items() if x.ndim == top > 1 and x.size}
    if highest:
        types = case.graph.types
        yield _with_inputs(case, {n: (types[n].dtype, x[0].copy()) for n, x in highest.items()})


def plainer_values(case: Case) -> Iterator[Case]:
    """Propose small whole numbers for all inputs at once, and then for each large one."""
    counting = {}
    for name, data in case.inputs.items():
        dtype, numbers = case.graph.types[name].dtype, np.arange(data.size).reshape(data.shape)
        numbers = numbers % 2 == 0 if dtype is BOOL else numbers % 9 + 1
        counting[name] = dtype, np.asarray(dtype.cast(np.asarray(numbers)))
    yield _with_inputs(case, counting)
    for name in counting if len(counting) > 1 else ():
        if case.inputs[name].size > 8:
            yield _with_inputs(case, {name: counting[name]})
