"""A program under construction. Eager mode decides whether each change to it is valid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from neuri.abstract.dtypes import DType
from neuri.abstract.expression import is_safe
from neuri.abstract.graph import EAGER_ORACLE, Case, Graph, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.onnx_schema import OPSETS
from neuri.abstract.program_result import Variant
from neuri.abstract.tensor import Array, TensorType
from neuri.generators.programs.settings import ProgramSettings
from neuri.ops.recorded import WRITES, needs_tensors, recorded_node
from neuri.oracles.base import Eager
from neuri.oracles.eager import observe, with_types
from neuri.oracles.verdict import Outcome

_MOST_RESULTS = 6


class Fresh(NamedTuple):
    """An operand that is to become a new input."""

    dtype: DType
    data: Array


# The name of one of the program's tensors, or a new input.
Operand = str | Fresh


def _with_outputs(graph: Graph, exposed: Sequence[str] = ()) -> Graph:
    """Return each result that nothing reads. That of a write is left to show in what it changes."""
    read = {name for node in graph.nodes for name in node.inputs}
    ends = [node for node in graph.nodes if read.isdisjoint(node.outputs)]
    ends = [node for node in ends if not node.attrs.get(WRITES)] or ends
    outputs = [*[name for node in ends for name in node.outputs], *exposed]
    return replace(graph, outputs=tuple(dict.fromkeys(outputs)))


class ProgramBuilder:
    """Grows a program. A method that cannot make its change returns False, and changes nothing."""

    def __init__(self, settings: ProgramSettings, eager: Eager) -> None:
        self.settings, self._eager = settings, eager
        self.case = Case(Graph((), {}, (), (), {}, OPSETS[-1], oracle=EAGER_ORACLE), {})
        self.values: Mapping[str, BoundedValue] = {}
        # Results that are returned though a later call reads them.
        self.exposed: list[str] = []

    @property
    def graph(self) -> Graph:
        return self.case.graph

    def name(self, letter: str, graph: Graph, count: int = 0) -> str:
        """Return an unused name, or the `count`th after it."""
        numbers = [int(n[1:]) for n in graph.types if n[0] == letter and n[1:].isdigit()]
        return f"{letter}{max(numbers, default=-1) + 1 + count}"

    def _is_too_large(self, case: Case) -> bool:
        return any(data.size > self.settings.max_size for data in case.inputs.values())

    def adopt(self, case: Case) -> bool:
        """Take the case as the program, if it runs and is within the user's limits."""
        settings = self.settings
        if self._is_too_large(case):
            return False
        if not settings.writes_inputs and needs_tensors(case.graph):
            return False
        case = Case(_with_outputs(case.graph, self.exposed), case.inputs)
        try:
            values = observe(case, self._eager)
        except (InvalidGraph, Undefined):
            return False
        for name, value in values.items():
            is_allowed = value.dtype in settings.result_dtypes or name in case.graph.constants
            if not is_allowed or value.ref.size > settings.max_size:
                return False
        self.case, self.values = with_types(case, values), values
        return True

    def with_inputs(self, operands: Sequence[Operand]) -> tuple[Case, list[str]]:
        """Return the program with each fresh operand as an input, and every operand's name."""
        graph, inputs, names = self.graph, dict(self.case.inputs), []
        for operand in operands:
            if isinstance(operand, Fresh):
                name, tensor = self.name("x", graph), TensorType(operand.dtype, operand.data.shape)
                inputs[name] = operand.data
                graph = replace(graph, inputs=tuple(inputs), types={**graph.types, name: tensor})
            names.append(name if isinstance(operand, Fresh) else operand)
        return Case(graph, inputs), names

    def add_node(self, case: Case, node: Node) -> bool:
        return self.adopt(Case(replace(case.graph, nodes=(*case.graph.nodes, node)), case.inputs))

    def add(self, expression: str, operands: Sequence[Operand]) -> bool:
        """Add a call, with as many results as it turns out to have."""
        case, names = self.with_inputs(operands)
        if not is_safe(expression) or self._is_too_large(case):
            return False
        results = [self.name("v", case.graph, count) for count in range(_MOST_RESULTS)]
        if self.add_node(case, node := recorded_node(expression, names, results[:1])):
            return True
        # It may have returned a list, or a Python number.
        graph = replace(case.graph, nodes=(*case.graph.nodes, node), outputs=node.outputs)
        trial = self._eager(Case(graph, case.inputs), Variant())
        if isinstance(trial, Outcome) or not trial.program or node.op.endswith("__setitem__"):
            return False
        count = len(trial.program.calls[-1].outputs)
        forms = [(f"({expression})[0]", 1), (f"torch.as_tensor({expression})", 1)]
        forms = [(expression, count), forms[0]] if 1 < count <= _MOST_RESULTS else forms
        return any(self.add_node(case, recorded_node(e, names, results[:n])) for e, n in forms)

    def with_arguments(
        self, arguments: Sequence[Mapping[str, str]], case: Case | None = None
    ) -> bool:
        graph, inputs = case or self.case
        return self.adopt(Case(replace(graph, arguments=tuple(arguments)), inputs))

    def finished(self) -> Case:
        """Return the program without the inputs that nothing reads."""
        return self.case.computing(self.graph.outputs)
