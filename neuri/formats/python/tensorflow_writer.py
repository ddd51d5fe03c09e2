"""Writing a Graph as TensorFlow source."""

from neuri.abstract.dtypes import BF16
from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.op import Call
from neuri.abstract.source import Source
from neuri.formats.base import Program, WriteOptions
from neuri.formats.python.codegen import MAIN, assignment, block, steps, tuple_of, weights_of

_GRADIENTS = '''

def gradients(tape, leaves, outputs):
    """Of a weighted sum of the outputs, for each float argument and each weight."""
    outputs = [y for y in outputs if y.dtype.is_floating]
    if not outputs:
        return [tf.zeros_like(x) for x in leaves]
    numbers = [tf.reshape(tf.range(tf.size(y)), tf.shape(y)) for y in outputs]
    weights = [tf.cast(n % 7, y.dtype) / 2 - 1.25 for n, y in zip(numbers, outputs)]
    found = tape.gradient(outputs, leaves, weights, unconnected_gradients="zero")
    return [tf.convert_to_tensor(each) for each in found]
'''


def _with_tape(body: list[str], leaves: list[str], outputs: str) -> list[str]:
    return [
        f"leaves = [{', '.join(leaves)}]",
        "with tf.GradientTape() as tape:",
        *[f"    {line}" for line in ("tape.watch(leaves)", *body)],
        f"return (*{outputs}, *gradients(tape, leaves, {outputs}))",
    ]


def ends_in_transpose(call: Call) -> bool:
    """Whether the call is written channels-last, as operators on images are."""
    names = [tensor and "x" for tensor in call.inputs]
    text = call.emit(call.op.lowerings["tensorflow"].text, names)
    return text.startswith("tf.transpose(") and call.op.onnx != "Transpose"


def to_tensorflow(case: Case, options: WriteOptions) -> Program:
    graph = case.graph
    if any(dtype is BF16 for dtype, _ in graph.types.values()):
        raise InvalidGraph("TensorFlow models have no bfloat16")
    plan = steps(graph, "tensorflow")
    weights = weights_of(graph, plan)
    texts = {name: f"self.{name}" for name in weights}
    constants = [
        f'self.{name} = tf.constant(weights["{name}"])  # {graph.types[name]}' for name in weights
    ]
    body = [assignment(graph, step, texts) for step in plan]
    floats = [name for name in (*graph.inputs, *weights) if graph.types[name].dtype.is_float]
    leaves, outputs = floats if options.gradients else [], tuple_of(list(graph.outputs))
    if leaves:
        body = _with_tape(body, [texts.get(name, name) for name in leaves], outputs)
    else:
        body.append(f"return {outputs}")
    signature = [
        f'tf.TensorSpec({list(graph.types[name].shape)}, tf.{graph.types[name].dtype}, "{name}"),'
        for name in graph.inputs
    ]
    text = (
        f"import tensorflow as tf\n\nSIGNATURE = [\n{block(signature, 1)}]\n\n\n"
        "class Model(tf.Module):\n"
        "    def __init__(self, weights):\n"
        f"{block(['super().__init__()', *constants], 2)}\n"
        f"    def __call__({', '.join(['self', *graph.inputs])}):\n"
        f"{block(body, 2)}\n\n"
        "def arguments(inputs):\n"
        "    return [tf.constant(inputs[spec.name]) for spec in SIGNATURE]\n"
    )
    example = {name: case.inputs[name] for name in graph.inputs}
    return Program(Source(text + _GRADIENTS * bool(leaves) + MAIN, weights, example), (), leaves)
