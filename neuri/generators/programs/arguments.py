"""How a program is called: layouts, shared storage, Python numbers, several calls, gradients."""

from dataclasses import replace
from random import Random

import numpy as np

from neuri.abstract.dtypes import F32, I64
from neuri.abstract.graph import Case
from neuri.abstract.tensor import TensorType
from neuri.generators.programs import edits
from neuri.generators.programs.builder import Fresh, ProgramBuilder
from neuri.generators.programs.calls import live_tensors
from neuri.generators.programs.redraw import random_tensor
from neuri.ops.recorded import CALL, GRAPH_BREAK, recorded_node
from neuri.oracles.eager import is_number

# Each with the least rank that it needs.
_LAYOUTS = (
    ("{x}.mT.contiguous().mT", 2),
    ("{x}.movedim(0, -1).contiguous().movedim(-1, 0)", 3),
    ("{x}.movedim(1, -1).contiguous().movedim(-1, 1)", 4),
    ("{x}.repeat_interleave(2, -1)[..., ::2]", 1),
    ("torch.cat([{x}[:1], {x}])[1:]", 1),
    ("{x}[:1].expand_as({x})", 1),
)
_USES_OF_A_NUMBER = (
    *("_0 * _1", "_0 + _1", "_0.clamp(max=_1)", "_0.clamp(min=_1)", "_0 / _1", "_0 > _1"),
    *("torch.full_like(_0, _1)", "torch.add(_0, _0, alpha=_1)", "_0 ** _1", "_0 % _1"),
    *("torch.where(_0 > 0, _0, _1)", "torch.nn.functional.leaky_relu(_0, _1)", "_0 // _1"),
)


def _calls(builder: ProgramBuilder) -> list[dict[str, str]]:
    return [dict(given) for given in builder.graph.arguments or ({},)]


def _tensors(builder: ProgramBuilder) -> list[str]:
    last, graph = _calls(builder)[-1], builder.graph
    return [n for n in graph.inputs if graph.types[n].size and not is_number(last.get(n, n))]


def _layouts(builder: ProgramBuilder, random: Random) -> dict[str, str]:
    found = {}
    for name in _tensors(builder):
        options = [text for text, rank in _LAYOUTS if builder.graph.types[name].rank >= rank]
        if options and random.random() < 0.6:
            found[name] = random.choice(options).format(x=name)
    return found


def vary_layouts(builder: ProgramBuilder, random: Random) -> None:
    layouts = _layouts(builder, random)
    builder.with_arguments([layouts | given for given in _calls(builder)])


def call_with_other_layouts(builder: ProgramBuilder, random: Random) -> None:
    calls = _calls(builder)
    builder.with_arguments([*calls, calls[-1] | _layouts(builder, random)])


def call_at_other_sizes(builder: ProgramBuilder, random: Random) -> None:
    """Call the function at one or two other sizes first, which makes a dimension dynamic."""
    types, calls = builder.graph.types, _calls(builder)
    sizes = sorted({size for name in _tensors(builder) for size in types[name].shape})
    for size in random.sample(sizes, min(len(sizes), 2)):
        earlier = []
        for other in random.sample([size + 1, size * 2, size + 16, max(size - 1, 1), 1], 2):
            given = dict(calls[0])
            for name in _tensors(builder):
                text = given.get(name, name)
                for axis in (at for at, each in enumerate(types[name].shape) if each == size):
                    text += f".index_select({axis}, torch.arange({other}) % {size})"
                given |= {} if text == name else {name: text}
            earlier.append(given)
        if builder.with_arguments([*earlier[: random.randint(1, 2)], *calls]):
            return


def share_storage(builder: ProgramBuilder, random: Random) -> None:
    """Make two inputs views of one buffer, at once or only in a further call."""
    graph, names = builder.graph, _tensors(builder)
    pairs = [(a, b) for a in names for b in names if a < b and graph.types[a] == graph.types[b]]
    if not pairs:
        return
    pair, store = random.choice(pairs), builder.name("c", graph)
    dtype, shape = tensor = graph.types[pair[0]]
    offset = random.choice((0, 1, tensor.size // 2, tensor.size))
    whole = TensorType(dtype, (tensor.size + offset,))
    views = {
        name: f"{store}[{start}:{start + tensor.size}].view({list(shape)})"
        for name, start in zip(pair, (0, offset), strict=True)
    }
    constants = graph.constants | {store: random_tensor(random, whole).data}
    graph = replace(graph, constants=constants, types={**graph.types, store: whole})
    calls = _calls(builder)
    calls = [*(calls if random.random() < 0.6 else calls[:-1]), calls[-1] | views]
    builder.with_arguments(calls, Case(graph, builder.case.inputs))


def pass_a_number(builder: ProgramBuilder, random: Random) -> None:
    """Make a Python number an argument, with another value in each of three calls."""
    nodes = list(builder.graph.nodes)
    places = [
        (index, position, value)
        for index, node in enumerate(nodes)
        for position, (value, _) in enumerate(edits.constants(node.attrs.get(CALL, "0")))
        if CALL in node.attrs and type(value) in (int, float)
    ]
    place = random.choice(places) if places and random.random() < 0.6 else None
    value = place[2] if place else random.choice((0.5, 1.5, 2))
    is_float = isinstance(value, float)
    fresh = Fresh(F32, np.array(value, np.float32)) if is_float else Fresh(I64, np.array(value))
    tensors = live_tensors(builder)
    case, (number,) = builder.with_inputs([fresh])
    if place:
        node = nodes[place[0]]
        text = edits.with_constant(node.attrs[CALL], place[1], f"_{len(node.inputs)}")
        nodes[place[0]] = recorded_node(text, [*map(str, node.inputs), number], node.outputs)
    elif tensors:
        read = tensors[-1]
        for at in range(2):
            result = builder.name("v", case.graph, at)
            nodes.append(recorded_node(random.choice(_USES_OF_A_NUMBER), [read, number], [result]))
            read = result
    values = [value + 1.75, value + 0.25, value] if is_float else [value + 2, value + 1, value]
    last = _calls(builder)[-1]
    calls = [last | {number: repr(each)} for each in values]
    builder.with_arguments(calls, Case(replace(case.graph, nodes=tuple(nodes)), case.inputs))


def require_gradients(builder: ProgramBuilder, random: Random) -> bool:
    types = builder.graph.types
    names = [n for n in _tensors(builder) if types[n].dtype.is_float or types[n].dtype.is_complex]
    for leaves in (names, names[:1], names[1:2]):
        calls = [
            given | {name: f"{given.get(name, name)}.requires_grad_()" for name in leaves}
            for given in _calls(builder)
        ]
        if leaves and builder.with_arguments(calls):
            return True
    return False


def break_graph(builder: ProgramBuilder, random: Random) -> None:
    graph, inputs = builder.case
    if places := [at for at, node in enumerate(graph.nodes) if at and CALL in node.attrs]:
        nodes, at = list(graph.nodes), random.choice(places)
        nodes[at] = nodes[at]._replace(attrs={**nodes[at].attrs, GRAPH_BREAK: 1})
        builder.adopt(Case(replace(graph, nodes=tuple(nodes)), inputs))
