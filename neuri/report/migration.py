"""Mending what earlier releases saved in a finding, as it is loaded."""

from dataclasses import replace

import numpy as np

from neuri.abstract.dtypes import I32
from neuri.abstract.graph import Case


def migrated(case: Case) -> Case:
    """Set int32 zero points to 0. ONNX allows no other, but the reducer once made them 1."""
    graph = case.graph
    nodes = [node for node in graph.nodes if node.op == "core.DequantizeLinear"]
    names = {name for node in nodes for name in node.inputs[2:] if name}
    zeros = {
        n: np.zeros(graph.types[n].shape, np.int32) for n in names if graph.types[n].dtype is I32
    }
    constants, inputs = (
        {name: zeros.get(name, data) for name, data in arrays.items()}
        for arrays in (graph.constants, case.inputs)
    )
    return Case(replace(graph, constants=constants), inputs) if zeros else case
