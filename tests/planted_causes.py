"""ONNX Runtime with faults that depend on attributes, sizes or earlier models, as a plug-in."""

import os
import time
from pathlib import Path
from typing import ClassVar

import onnx

from neuri.backends.onnxruntime import OnnxRuntime


def _without(node, name):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend(kept)


class PlantedCauses(OnnxRuntime):
    name = "planted_causes"
    defaults: ClassVar = {**OnnxRuntime.defaults, "fault": "none", "marker": ""}
    has_run_tanh = False

    def script(self, operators):
        return None

    def _edit(self, node, fault, proto):
        marker = Path(self.options["marker"])
        if fault == "siblings" and node.op_type in ("Elu", "Celu", "LeakyRelu"):
            _without(node, "alpha")
        elif fault == "attributes" and node.op_type == "CumSum":
            _without(node, "exclusive")
            _without(node, "reverse")
        elif fault == "symptoms" and node.op_type == "Tanh":
            if proto.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
                raise RuntimeError("no table for doubles")
            node.op_type = "Sin"
        elif fault == "generic" and node.op_type in ("Tanh", "Abs"):
            raise RuntimeError("internal error")
        elif fault == "refusal" and node.op_type == "Tanh":
            raise ValueError("this converter cannot handle a Tanh")
        elif fault == "stall" and node.op_type == "Tanh" and not marker.exists():
            marker.touch()
            time.sleep(1000)

    def compile(self, model, level, enter):
        fault, proto = self.options["fault"], onnx.load_from_string(model)
        for node in proto.graph.node:
            self._edit(node, fault, proto)
        compiled = super().compile(proto.SerializeToString(), level, enter)
        has_tanh = any(node.op_type == "Tanh" for node in proto.graph.node)

        def run(inputs):
            if PlantedCauses.has_run_tanh and fault == "raises later":
                raise RuntimeError("an illegal memory access was encountered")
            if PlantedCauses.has_run_tanh and fault == "aborts later":
                os.abort()
            results = compiled(inputs)
            if PlantedCauses.has_run_tanh and fault == "wrong later":
                results = [result + 1 for result in results]
            PlantedCauses.has_run_tanh |= has_tanh
            return results

        return run


BACKEND = PlantedCauses
