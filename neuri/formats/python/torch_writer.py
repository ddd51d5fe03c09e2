"""Writing a Graph as PyTorch source."""

import re
from dataclasses import replace

from neuri.abstract.dtypes import BF16
from neuri.abstract.graph import Case, Graph, Idiom, InvalidGraph
from neuri.abstract.source import Source
from neuri.formats.base import Program, WriteOptions
from neuri.formats.python.codegen import MAIN, Step, assignment, block, steps, tuple_of, weights_of
from neuri.formats.python.program_writer import argument_texts, body_lines, program_text
from neuri.formats.python.torch_idioms import Idioms
from neuri.ops.recorded import needs_tensors

_GRADIENTS = '''

def gradients(model, arguments, outputs):
    """Of a weighted sum of the outputs, for each float argument and each parameter."""
    leaves = [x for x in (*arguments, *model.parameters()) if x.requires_grad]
    outputs = [y for y in outputs if y.requires_grad]
    if not outputs:
        return [torch.zeros_like(x) for x in leaves]
    weights = [(torch.arange(y.numel()) % 7 / 2 - 1.25).reshape(y.shape).to(y) for y in outputs]
    return torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
'''


def _tensor(graph: Graph, data: str, name: str, more: str = "") -> str:
    dtype = ", dtype=torch.bfloat16" if graph.types[name].dtype is BF16 else ""
    return f'torch.tensor({data}["{name}"]{dtype}{more})'


def _argument(graph: Graph, name: str, gradients: bool) -> str:
    (dtype, shape), idiom = graph.types[name], graph.idioms.get(name)
    text = _tensor(graph, "inputs", name, ", device=device")
    if idiom is Idiom.CHANNELS_LAST and len(shape) in (4, 5):
        text += f".to(memory_format=torch.channels_last{'_3d' if len(shape) == 5 else ''})"
    elif idiom is Idiom.TRANSPOSED and len(shape) > 1:
        text += ".mT.contiguous().mT"
    elif idiom is Idiom.STRIDED and shape:
        text += ".repeat_interleave(2, -1)[..., ::2]"
    if gradients and dtype.is_float:
        text += ".requires_grad_()"
    return f"{name} = {text}  # {graph.types[name]}"


def _constant(graph: Graph, name: str) -> str:
    tensor, note = _tensor(graph, "weights", name), f"  # {graph.types[name]}"
    if graph.types[name].dtype.is_float:
        return f"self.{name} = torch.nn.Parameter({tensor}){note}"
    return f'self.register_buffer("{name}", {tensor}){note}'


def _body(graph: Graph, plan: list[Step], idioms: Idioms, texts: dict[str, str]) -> list[str]:
    # The lines of each node, under the name of its first result.
    lines: dict[str, list[str]] = {}
    for step in plan:
        result, first = step.node.outputs[0], step.operands[0] or ""
        idiom = idioms.followed.get(result)
        if idiom is Idiom.IN_PLACE and step.lowering.in_place:
            operands = [name and texts.get(name, name) for name in step.operands]
            lines[result] = [step.call.emit(step.lowering.in_place, operands)]
        elif idiom is Idiom.EARLY:
            lines[first].insert(-1, assignment(graph, step, texts))
        elif idiom is not Idiom.IMPLICIT:
            lines[result] = [assignment(graph, step, texts)]
        if idiom in (Idiom.IN_PLACE, Idiom.IMPLICIT):
            texts[result] = texts.get(first, first)
    returned = tuple_of([texts.get(name, name) for name in graph.outputs])
    return [*[line for group in lines.values() for line in group], f"return {returned}"]


def _model_text(
    graph: Graph, constants: list[str], body: list[str], arguments: list[str], gradients: bool
) -> str:
    no_grad = "    torch.set_grad_enabled(False)\n    print("
    return (
        "import torch\nimport torch.nn.functional as F\n\n\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self, weights):\n"
        f"{block(['super().__init__()', *constants], 2)}\n"
        f"    def forward({', '.join(['self', *graph.inputs])}):\n"
        f"{block(body, 2)}\n\n"
        'def arguments(inputs, device="cpu"):\n'
        f"{block(arguments, 1)}"
    ) + (_GRADIENTS + MAIN if gradients else MAIN.replace("    print(", no_grad))


def _program_as_model(case: Case, options: WriteOptions) -> Source:
    """Write a program for a back end that traces a model once."""
    graph = case.graph
    body = [*body_lines(graph), f"return {tuple_of(list(graph.outputs))}"]
    texts, *more = argument_texts(graph)
    pairs = zip(graph.inputs, texts, strict=True)
    is_plain = all(
        re.search(rf"\b{x}\b", text) and "requires_grad" not in text for x, text in pairs
    )
    if more or options.gradients or not is_plain:
        raise InvalidGraph("several calls, shared storage, numbers and gradients need pt2")
    if not options.writes_inputs and needs_tensors(graph):
        raise InvalidGraph("the back end takes no writes, and only contiguous inputs")
    arguments = [*[_argument(graph, x, False) for x in graph.inputs], f"return {tuple_of(texts)}"]
    return Source(_model_text(graph, [], body, arguments, False), {}, dict(case.inputs))


def to_torch(case: Case, options: WriteOptions) -> Program:
    graph, gradients = case.graph, options.gradients
    if graph.is_program and options.variant is not None:
        path, calls = graph.code.path if graph.code else "", len(graph.arguments) or 1
        return Program(Source(program_text(case), {}, {}, options.variant, path, calls))
    if graph.is_program:
        return Program(_program_as_model(case, options))
    plan = steps(graph, "torch")
    # Autograd refuses most in-place writes, and a Python number has no gradient.
    idioms = Idioms(replace(graph, idioms={}) if gradients else graph, plan, options.writes_inputs)
    weights = weights_of(graph, plan)
    texts = {name: f"self.{name}" for name in weights}
    for name, idiom in idioms.followed.items():
        if idiom is Idiom.SCALAR:
            number = weights.pop(name).item()
            texts[name] = f"({number})" if number < 0 else str(number)
    constants = [_constant(graph, name) for name in weights]
    arguments = [_argument(graph, name, gradients) for name in graph.inputs]
    arguments.append(f"return {tuple_of(list(graph.inputs))}")
    text = _model_text(graph, constants, _body(graph, plan, idioms, texts), arguments, gradients)
    example = {name: case.inputs[name] for name in graph.inputs}
    floats = [name for name in (*graph.inputs, *weights) if graph.types[name].dtype.is_float]
    return Program(Source(text, weights, example), idioms.writes, floats if gradients else ())
