"""ONNX Runtime with a planted fault, as a plug-in file."""

import ctypes
import os
import signal
import time
from typing import ClassVar

import onnx

from neuri.backends.onnxruntime import OnnxRuntime


class Planted(OnnxRuntime):
    name = "planted"
    compiled, first = 0, b""
    defaults: ClassVar = {**OnnxRuntime.defaults, "fault": "none", "op": "Tanh", "weights": ()}

    def load(self):
        if self.options["fault"] == "import":
            raise ImportError("libplanted.so: cannot open shared object file")
        return super().load()

    def compile(self, model, level, enter):
        fault, proto = self.options["fault"], onnx.load_from_string(model)
        nodes = [node for node in proto.graph.node if node.op_type == self.options["op"]]
        if self.options["weights"]:
            # One node alone, known by the shape of its weights, since a reduction renames.
            shapes = {tensor.name: list(tensor.dims) for tensor in proto.graph.initializer}
            wanted = list(map(int, self.options["weights"]))
            nodes = [node for node in nodes if wanted in map(shapes.get, node.input)]
        if fault == "everything":
            raise RuntimeError("no device")
        if fault == "stale":
            model = Planted.first = Planted.first or model
        Planted.compiled += 1
        if fault == "third" and Planted.compiled % 3 == 0:
            raise RuntimeError("worn out")
        if not nodes:
            return super().compile(model, level, enter)
        if fault == "segfault":
            ctypes.string_at(0)
        elif fault == "exit":
            os._exit(7)
        elif fault == "memory":
            Planted.hoard = b"x" * (1 << 29)
            time.sleep(1000)
        elif fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "disk":
            with open("/dev/full", "wb", buffering=0) as full:
                full.write(model)
        elif fault == "exception":
            raise RuntimeError(f"bad node '{nodes[0].name}' of {len(model)} bytes at {id(self):#x}")
        elif fault == "unsupported" or (fault == "optimiser" and level != "none"):
            raise NotImplementedError(f"no kernel for {nodes[0].op_type}")
        elif fault == "hang":
            return lambda inputs: time.sleep(1000)
        elif fault == "slow":
            time.sleep(2.5 * len(nodes))
        elif fault == "bias":
            for node in nodes:
                del node.input[2:]
        elif fault == "wrong" or (fault == "open" and b"N0" in model):
            for node in nodes:
                node.op_type = "Softsign"
        return super().compile(proto.SerializeToString(), level, enter)

    def unsupported(self, stage, error):
        return isinstance(error, NotImplementedError) or super().unsupported(stage, error)


BACKEND = Planted
