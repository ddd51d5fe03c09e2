"""Writing a Graph as TensorFlow source."""

from neuri.abstract.graph import Case
from neuri.abstract.source import Source
from neuri.formats.python.codegen import MAIN, assignment, block, steps, tuple_of, weights_of


def to_tensorflow(case: Case) -> Source:
    graph = case.graph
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
    return Source(text + MAIN, weights, {name: case.inputs[name] for name in graph.inputs})
