"""Writing a Graph as TensorFlow source."""

from neuri.abstract.dtypes import BF16
from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.op import Call
from neuri.abstract.source import Source
from neuri.formats.base import Program, WriteOptions
from neuri.formats.python.codegen import MAIN, assignment, block, steps, tuple_of, weights_of


def ends_in_transpose(call: Call) -> bool:
    """Whether the call is written channels-last, as operators on images are."""
    names = [tensor and "x" for tensor in call.inputs]
    text = call.emit(call.op.lowerings["tensorflow"].text, names)
    return text.startswith("tf.transpose(") and call.op.onnx != "Transpose"


def to_tensorflow(case: Case, options: WriteOptions) -> Program:
    graph = case.graph
    if any(dtype is BF16 for dtype, _ in graph.types.values()):
        raise InvalidGraph("only PyTorch models have bfloat16")
    plan = steps(graph, "tensorflow")
    weights = weights_of(graph, plan)
    texts = {name: f"self.{name}" for name in weights}
    constants = [
        f'self.{name} = tf.constant(weights["{name}"])  # {graph.types[name]}' for name in weights
    ]
    body = [assignment(graph, step, texts) for step in plan]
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
        f"{block([*body, f'return {tuple_of(list(graph.outputs))}'], 2)}\n\n"
        "def arguments(inputs):\n"
        "    return [tf.constant(inputs[spec.name]) for spec in SIGNATURE]\n"
    )
    example = {name: case.inputs[name] for name in graph.inputs}
    return Program(Source(text + MAIN, weights, example))
