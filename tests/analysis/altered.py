"""ONNX Runtime with one operator's results multiplied at every level, as a plug-in file."""

from typing import ClassVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from neuri.backends.onnxruntime import OnnxRuntime


class Altered(OnnxRuntime):
    name = "altered"
    # With `attribute`, only the nodes that have it are altered.
    defaults: ClassVar = {**OnnxRuntime.defaults, "op": "Det", "factor": 1.0, "attribute": ""}

    def _is_altered(self, node):
        names = ["", *[attribute.name for attribute in node.attribute]]
        return node.op_type == self.options["op"] and self.options["attribute"] in names

    def compile(self, model, level, enter):
        proto, nodes = onnx.load_from_string(model), []
        for node in proto.graph.node:
            nodes.append(node)
            if self._is_altered(node):
                result, node.output[0] = node.output[0], f"{node.output[0]}_right"
                factor = np.float32(self.options["factor"])
                proto.graph.initializer.append(numpy_helper.from_array(factor, f"{result}_by"))
                nodes.append(helper.make_node("Mul", [node.output[0], f"{result}_by"], [result]))
        graph = proto.graph
        altered = helper.make_graph(nodes, "altered", graph.input, graph.output, graph.initializer)
        graph.CopyFrom(altered)
        return super().compile(proto.SerializeToString(), level, enter)

    def script(self, operators):
        """Leave it to neuri, since ONNX Runtime's own script would lack the fault."""
        return None


BACKEND = Altered
