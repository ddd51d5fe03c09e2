"""A format, an oracle and a compiler of their own, in one plug-in file.

A model is a JSON list of NumPy calls. The compiler rounds each square root to a tenth.
"""

import json
import os

import numpy as np

from neuri.abstract.dtypes import F32
from neuri.abstract.graph import InvalidGraph
from neuri.abstract.intervals import BoundedValue
from neuri.backends.base import Backend
from neuri.formats.base import Format, ModelScript, Program
from neuri.formats.registry import register_format
from neuri.oracles.base import Oracle
from neuri.oracles.compare import judge_outputs
from neuri.oracles.registry import register_oracle

FUNCTIONS = {"core.Neg": "negative", "core.Abs": "abs", "core.Sqrt": "sqrt", "core.Add": "add"}


def write(case, options):
    graph = case.graph
    if any(node.op not in FUNCTIONS for node in graph.nodes):
        raise InvalidGraph("the toy format lacks an operator")
    calls = [[FUNCTIONS[node.op], node.inputs, node.outputs[0]] for node in graph.nodes]
    constants = {name: data.tolist() for name, data in graph.constants.items()}
    return Program(json.dumps([constants, calls, graph.outputs]))


def check(model):
    if "TOY_INVALID" in os.environ and "sqrt" in model:
        raise InvalidGraph("the toy checker refuses it")


def interpret(model, inputs, digits=None):
    constants, calls, outputs = json.loads(model)
    tensors = {name: np.array(data, np.float32) for name, data in constants.items()} | inputs
    for function, operands, result in calls:
        with np.errstate(all="ignore"):
            data = getattr(np, function)(*map(tensors.get, operands))
        tensors[result] = np.asarray(data.round(digits) if function == "sqrt" and digits else data)
    return tensors, outputs


class ToyOracle(Oracle):
    """Allows an error of a thousandth, and never looks at the catalogue's references."""

    name = "toy"

    def evaluate(self, case, eager, reference=None):
        tensors, _ = interpret(write(case, None).model, case.inputs)
        wide = {name: data.astype(np.float64) for name, data in tensors.items()}
        return {name: BoundedValue(F32, x, x - 1e-3, x + 1e-3) for name, x in wide.items()}

    def judge(self, case, values, result, writes, eager):
        return judge_outputs(result.outputs, case.graph, values)


class Toy(Backend):
    name = "toy"
    formats = ("toy",)

    def load(self):
        return "1"

    def compile(self, model, level, enter):
        if "TOY_CRASH" in os.environ and "sqrt" in model:
            os.abort()

        def run(inputs):
            tensors, outputs = interpret(model, inputs, int(os.environ.get("TOY_DIGITS", "1")))
            return [tensors[name] for name in outputs]

        return run


register_oracle(ToyOracle())
register_format(
    Format(
        name="toy",
        dtypes=(F32,),
        op_dtypes=lambda op, opsets: (F32,) if op.name in FUNCTIONS else (),
        write=write,
        check=check,
        files={"model.toy": str.encode},
        script=lambda model, graph: ModelScript("", f"model = {model!a}\n", "model"),
        compiler=__file__,
        oracle="toy",
    )
)
BACKEND = Toy
