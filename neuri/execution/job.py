"""A case in the form that a back end takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.graph import Case
from neuri.abstract.outputs import AFTERWARDS, GRADIENT
from neuri.abstract.source import Source
from neuri.abstract.tensor import Arrays
from neuri.backends.base import Backend
from neuri.formats.onnx.writer import to_onnx
from neuri.formats.python.codegen import as_variables
from neuri.formats.python.tensorflow_writer import to_tensorflow
from neuri.formats.python.torch_idioms import Write
from neuri.formats.python.torch_writer import to_torch


def _with_other_inputs(case: Case) -> Case:
    """Integers only change places, since they may be indices or divisors."""
    changes: dict[str, Any] = {"f": lambda data: data / 2, "b": np.logical_not}
    inputs = {
        name: np.array(changes.get(data.dtype.kind, np.flip)(data), data.dtype, order="C")
        for name, data in case.inputs.items()
    }
    return Case(case.graph, inputs)


class Job(NamedTuple):
    model: bytes | Source
    inputs: Arrays
    # The names of what a run returns: outputs, then any inputs afterwards, then any gradients.
    outputs: Sequence[str]
    writes: Sequence[Write] = ()

    @classmethod
    def of(cls, case: Case, backend: Backend) -> "Job":
        graph, spec = case.graph, backend.spec
        if spec.format == "onnx":
            return cls(to_onnx(graph).SerializeToString(), case.inputs, graph.outputs)
        case, before = as_variables(case)
        traced = _with_other_inputs(case) if spec.other_example else case
        if spec.format == "tensorflow":
            return cls(to_tensorflow(traced), case.inputs, graph.outputs)
        source, writes, leaves = to_torch(traced, spec.gradients, backend.writes_inputs)
        afterwards = [name + AFTERWARDS for name in graph.inputs] * backend.writes_inputs
        names = [*graph.outputs, *afterwards, *[GRADIENT + before.get(n, n) for n in leaves]]
        return cls(source, case.inputs, names, writes)
