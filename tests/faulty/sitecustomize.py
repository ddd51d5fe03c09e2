"""On PYTHONPATH, this gives ONNX Runtime the fault PLANTED_FAULT wherever Neg reads a Tanh."""

import os
import random

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime

FAULT = os.environ.get("PLANTED_FAULT")
HOSTILE = '</pre><script>document.title = "owned"</script> ``` """ @all \\N &amp; \x1b[31m'


class Session(onnxruntime.InferenceSession):
    is_heap_damaged = False

    def __init__(self, model, options, *arguments, **named):
        proto = onnx.load_from_string(model)
        made = {node.output[0] for node in proto.graph.node if node.op_type == "Tanh"}
        hit = [node for node in proto.graph.node if node.op_type == "Neg" and node.input[0] in made]
        if any(node.op_type == os.environ.get("PLANTED_REFUSAL") for node in proto.graph.node):
            raise RuntimeError("a second fault, in one operator")
        if hit and FAULT == "abort":
            os.abort()
        if FAULT == "heap":
            # With no Sin in the model, the damage shows only in the next one.
            if Session.is_heap_damaged or (hit and b"Sin" in model):
                os.write(2, b"malloc(): unaligned tcache chunk detected\n")
                os.abort()
            Session.is_heap_damaged = bool(hit)
        if hit and FAULT == "exception":
            raise RuntimeError(
                f"cannot fuse '{hit[0].name}' with {hit[0].input[0]} at {id(self):#x}"
            )
        if hit and FAULT == "undecodable":
            raise RuntimeError(os.fsdecode(b"cannot fuse \xff"))
        if hit and FAULT == "hostile":
            raise RuntimeError(f"{HOSTILE}\n# A second line\n```")
        is_optimised = options.graph_optimization_level.name != "ORT_DISABLE_ALL"
        if is_optimised and FAULT == "optimised Det" and b"Det" in model:
            raise RuntimeError("cannot fuse")
        if (
            FAULT == "wrong"
            or (FAULT == "optimised" and is_optimised)
            or (FAULT == "flaky" and random.SystemRandom().random() < 0.5)
        ):
            for node in hit:
                node.op_type = "Identity"
        super().__init__(proto.SerializeToString(), options, *arguments, **named)


onnxruntime.InferenceSession = Session
