"""One small model in each format, saved by the frameworks themselves."""

from collections import Counter

import tensorflow as tf
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from benchmarks.networks import resnet18


def torch_files(folder):
    """By name, the operator counts that PyTorch gives for each."""
    model, example = resnet18(width=2), (torch.zeros(2, 3, 32, 32),)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, example, dynamic_shapes=batch)
    torch.export.save(program, folder / "model.pt2")
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    (traced := torch.jit.trace(model, example)).save(folder / "traced.pt")
    kinds = [node.kind() for node in traced.inlined_graph.nodes()]
    return {
        "model.pt2": Counter(target._schema.name for target in calls),
        "traced.pt": Counter(kind for kind in kinds if kind.startswith("aten::")),
    }


class Net(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(tf.random.stateless_normal((3, 3, 3, 4), (1, 2)))
        self.matrix = tf.Variable(tf.random.stateless_normal((4, 5), (3, 4)))

    @tf.function
    def features(self, x):
        return tf.nn.relu(tf.nn.conv2d(x, self.kernel, 2, "SAME"))

    @tf.function(input_signature=[tf.TensorSpec((1, 8, 8, 3), name="image")])
    def __call__(self, image):
        pooled = tf.reduce_mean(self.features(image), (1, 2))
        return tf.tanh(tf.tanh(pooled @ self.matrix))


def tensorflow_files(folder):
    """By name, the counts of the operators that compute."""
    net = Net()
    tf.saved_model.save(net, str(folder / "saved"), net.__call__)
    frozen = convert_variables_to_constants_v2(net.__call__.get_concrete_function())
    (folder / "frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"))
    (folder / "model.tflite").write_bytes(content := converter.convert())
    plain = OpResolverType.BUILTIN_REF
    details = Interpreter(None, content, experimental_op_resolver_type=plain)._get_ops_details()
    counts = Counter(Conv2D=1, Relu=1, Mean=1, MatMul=1, Tanh=2)
    return {
        "saved": counts,
        "frozen.pb": counts,
        "model.tflite": Counter(d["op_name"] for d in details),
    }
