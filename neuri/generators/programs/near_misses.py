"""Programs from templates: Inductor's patterns or a user's function, exact or slightly off."""

import ast
import re
from dataclasses import replace
from random import Random

import numpy as np

from neuri.abstract.dtypes import BOOL, I64, DType
from neuri.abstract.expression import is_safe
from neuri.abstract.graph import EAGER_ORACLE, Case, Graph, Node
from neuri.abstract.onnx_schema import OPSETS
from neuri.abstract.samples import Trace
from neuri.abstract.tensor import TensorType
from neuri.generators.programs import edits, redraw
from neuri.generators.programs.builder import Fresh, ProgramBuilder
from neuri.generators.programs.motifs import Motif
from neuri.ops.recorded import CALL, recorded_node

_EXACT_SHARE = 0.25


def _program(
    inputs: dict[str, Fresh], nodes: list[Node], constants: dict[str, Fresh] | None = None
) -> Case:
    tensors = inputs | (constants or {})
    graph = Graph(
        inputs=tuple(inputs),
        constants={name: data for name, (_, data) in (constants or {}).items()},
        nodes=tuple(nodes),
        outputs=(),
        types={name: TensorType(dtype, data.shape) for name, (dtype, data) in tensors.items()},
        opset=OPSETS[-1],
        oracle=EAGER_ORACLE,
    )
    return Case(graph, {name: data for name, (_, data) in inputs.items()})


def from_trace(trace: Trace) -> Case:
    """Return a traced function as a program. Its results have no types until it has been run."""
    inputs, constants = (
        {name: redraw.decoded(tensor) for name, tensor in group.items()}
        for group in (trace.inputs, trace.constants)
    )
    nodes = [recorded_node(call.expression, call.operands, call.results) for call in trace.calls]
    graph, arrays = _program(inputs, nodes, constants)
    arguments = trace.arguments if any(trace.arguments) or len(trace.arguments) > 1 else ()
    return Case(replace(graph, outputs=trace.outputs, arguments=arguments), arrays)


def _motif_input(random: Random, spec: str, sizes: dict[str, int], dtype: DType) -> Fresh:
    dims, _, kind = spec.partition(":")
    shape = tuple(int(sizes.get(dim, dim)) for dim in dims.split(",") if dim)
    if kind.startswith("index<"):
        bound = int(sizes.get(kind[6:], kind[6:]))
        rng, count = np.random.default_rng(random.getrandbits(32)), int(np.prod(shape))
        return Fresh(I64, np.resize(rng.permutation(bound), count).reshape(shape))
    own = BOOL if kind == "bool" else DType(kind) if kind else dtype
    return redraw.random_tensor(random, TensorType(own, shape))


def from_motif(random: Random, motif: Motif, dtype: DType) -> Case:
    letters = sorted(set(re.findall(r"\b[A-Z]\b", f"{motif.inputs} {motif.body}")))
    # Sizes that coincide hide a wrong axis from the shape checks.
    pool = random.sample(redraw.SIZES, random.choice((2, 3, 6)))
    sizes = {letter: random.choice(pool) for letter in letters}
    specs = dict(item.split(":", 1) for item in motif.inputs.split())
    names = {name: f"x{at}" for at, name in enumerate(specs)}
    inputs = {names[n]: _motif_input(random, spec, sizes, dtype) for n, spec in specs.items()}
    body = re.sub(r"(?<![.\w])[A-Z]\b", lambda found: str(sizes[found[0]]), motif.body)
    body = re.sub(r"(torch\.)?DTYPE", f"torch.{dtype}", body)
    nodes: list[Node] = []
    count = 0
    for statement in ast.parse(body).body:
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        results = [""]
        if isinstance(statement, ast.Assign) and not isinstance(target, ast.Subscript):
            results = [each.id for each in ast.walk(statement.targets[0]) if hasattr(each, "id")]
            statement = ast.Expr(statement.value)
        operands: list[str] = []
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node.id in names:
                operands += [] if names[node.id] in operands else [names[node.id]]
                node.id = f"_{operands.index(names[node.id])}"
        numbered = [f"v{count + at}" for at in range(len(results))]
        names, count = names | dict(zip(results, numbered, strict=True)), count + len(results)
        nodes.append(recorded_node(ast.unparse(statement), operands, numbered))
    return _program(inputs, nodes)


def _with_node(case: Case, index: int, expression: str, operands: list[str]) -> Case:
    nodes = list(case.graph.nodes)
    if is_safe(expression):
        nodes[index] = recorded_node(expression, operands, nodes[index].outputs)
    return Case(replace(case.graph, nodes=tuple(nodes)), case.inputs)


def _with_input(case: Case, name: str, fresh: Fresh) -> Case:
    types = {**case.graph.types, name: TensorType(fresh.dtype, fresh.data.shape)}
    return Case(replace(case.graph, types=types), case.inputs | {name: fresh.data})


def _near_miss(builder: ProgramBuilder, random: Random, case: Case, choice: float) -> Case:
    """Change one thing that a pattern may forget to check. `choice`, below 1, picks its kind."""
    graph = case.graph
    node = graph.nodes[index := random.randrange(len(graph.nodes))]
    expression, operands = node.attrs[CALL], list(map(str, node.inputs))
    if choice < 0.4 or not graph.inputs:
        numbered = [at for at, each in enumerate(graph.nodes) if edits.constants(each.attrs[CALL])]
        node = graph.nodes[index := random.choice(numbered or [index])]
        changed = redraw.other_constant(random, node.attrs[CALL])
        return _with_node(case, index, changed, list(map(str, node.inputs)))
    if choice < 0.48:
        return _with_node(case, index, expression, operands[::-1])
    if choice < 0.7:
        name, text = random.choice(
            [("dtype", f"torch.{redraw.draw_dtype(random, builder.settings.dtypes)}")] * 2
            + [("alpha", "2"), ("beta", "0"), ("keepdim", "True"), ("rounding_mode", "'floor'")]
        )
        return _with_node(case, index, edits.with_keyword(expression, name, text), operands)
    if choice < 0.8:
        builder.exposed.append(node.outputs[0])
        return case
    name = random.choice(graph.inputs)
    drawn = redraw.Drawn("_0", [Fresh(graph.types[name].dtype, case.inputs[name])])
    changed_input = redraw.other_operand(random, drawn, builder.settings.dtypes).operands[0]
    return _with_input(case, name, changed_input)


def adopt_near(builder: ProgramBuilder, random: Random, case: Case) -> bool:
    """Take the program as it is, or more often with a near miss or two."""
    if not builder.adopt(case):
        return False
    for _ in range(0 if random.random() < _EXACT_SHARE else random.choice((1, 1, 2))):
        # One kind is tried several times, or those that are seldom valid would be rare.
        choice = random.random()
        any(builder.adopt(_near_miss(builder, random, builder.case, choice)) for _ in range(8))
    return True


def resized(random: Random, case: Case) -> Case:
    """Return the program with other sizes and values, which may not be valid."""
    graph = case.graph
    old = {size for data in case.inputs.values() for size in data.shape}
    sizes = {size: random.choice(redraw.SIZES) for size in sorted(old) if random.random() < 0.5}
    for name in graph.inputs:
        dtype, data = graph.types[name].dtype, edits.resized(case.inputs[name], sizes)
        fresh = redraw.random_tensor(random, TensorType(dtype, data.shape))
        case = _with_input(case, name, fresh if dtype.is_float else Fresh(dtype, data))
    for index, node in enumerate(graph.nodes):
        expression = edits.with_sizes(node.attrs[CALL], sizes)
        case = _with_node(case, index, expression, list(map(str, node.inputs)))
    return case
