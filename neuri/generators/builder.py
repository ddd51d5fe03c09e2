"""A graph under construction, with the value of every tensor in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.binding import unbind
from neuri.abstract.draw import Draw
from neuri.abstract.graph import Case, Graph, Node
from neuri.abstract.intervals import Undefined, Value, largest, smallest
from neuri.abstract.op import Call, Param
from neuri.abstract.tensor import Array, Arrays, TensorType
from neuri.abstract.usage import Usage
from neuri.generators.quality import CONSTANT, flaw
from neuri.generators.space import NO_SUPPORT, Space, extra_cost
from neuri.generators.values import random_array

_OUT_OF_DOMAIN = "operands outside the operator's domain"
_INPUT_SHARE = 0.4
_EXPOSED_SHARE = 0.08


class Generated(NamedTuple):
    case: Case
    # The reference value of every tensor but the Params.
    values: dict[str, Value]


class Builder:
    """Use it with NumPy's warnings off."""

    def __init__(self, space: Space, draw: Draw, rng: np.random.Generator) -> None:
        self.space = space
        self.draw = draw
        self.rng = rng
        self.nodes: list[Node] = []
        self.types: dict[str, TensorType] = {}
        self.values: dict[str, Value] = {}
        self.constants: Arrays = {}
        self._inputs: Arrays = {}
        self._pinned: Arrays = {}
        self._results: list[str] = []
        # Results that no node consumes yet.
        self.loose: list[str] = []
        self._spent = 0
        # The shares of Params, and of operands that are usually constants, that become inputs.
        self.param_share, self.unusual_share = 0.04, 0.12

    def place(
        self,
        call: Call,
        operands: Sequence[str | None],
        as_input: int | None = None,
        picky: bool = True,
    ) -> str | None:
        """Add an allowed call as a node, or leave the graph as it is and say why not.

        An operand with a type and no name becomes a new input or constant, and an input for
        certain at position `as_input`. Unless `picky`, dull or loose results are accepted.
        """
        op, draw, space = call.op, self.draw, self.space
        cost = extra_cost(call)
        if self._spent + cost > space.budget:
            return "the graph's cost budget, which grows with mgen.max_elem_per_tensor"
        if picky and (lead := operands[op.lead]) and not self._in_domain(call, lead):
            return _OUT_OF_DOMAIN

        run_time, is_input = self._choose_inputs(call, operands, as_input)
        if op.name in space.gaps and space.lacks(Usage.of(call, run_time)):
            return NO_SUPPORT

        leaves: dict[int, Array] = {}
        values: list[Value | None] = []
        for index, (tensor, name) in enumerate(zip(call.inputs, operands, strict=True)):
            if index in is_input:
                domain = op.operand(index).domain
                leaves[index] = random_array(tensor, domain and domain(call), draw, self.rng)
                values.append(Value.finite(tensor.dtype, leaves[index]))
            else:
                values.append(None if name is None else self.values[name])
        try:
            results = call.evaluate(values)
        except Undefined:
            return _OUT_OF_DOMAIN
        for result in results if picky else ():
            if (reason := flaw(result)) and (reason is not CONSTANT or draw.chance(0.95)):
                return reason

        names = list(operands)
        for index, data in leaves.items():
            names[index] = leaf = self._leaf(call.inputs[index], data, is_input[index])
            self.values[leaf] = values[index]  # type: ignore[assignment]
        self._commit(call, names, results, run_time)
        self._spent += cost
        return None

    def _in_domain(self, call: Call, name: str) -> bool:
        """A cheap look that saves evaluating, say, the logarithm of negative numbers."""
        domain_of = call.op.operand(call.op.lead).domain
        if domain_of is None or (domain := domain_of(call)) is None:
            return True
        ref = self.values[name].ref
        return bool(domain.low <= smallest(ref) and largest(ref) <= domain.high)

    def _choose_inputs(
        self, call: Call, operands: Sequence[str | None], as_input: int | None
    ) -> tuple[list[str], dict[int, bool]]:
        """Return what is unusually not a constant, and for each new leaf whether it is an input."""
        op, draw, space = call.op, self.draw, self.space
        run_time = [
            param.name
            for param in op.params
            if param.name in call.attrs
            and param.since <= call.opset
            and not space.frameworks
            and draw.chance(self.param_share)
            and space.may_be_input(_param_type(param, call.attrs[param.name]))
        ]
        is_input = {}
        for index, (tensor, name) in enumerate(zip(call.inputs, operands, strict=True)):
            if tensor is None:
                continue
            operand = op.operand(index)
            if name is None:
                share = self.unusual_share if operand.usually_constant else _INPUT_SHARE
                chosen = draw.chance(share) and space.may_be_input(tensor)
                is_input[index] = index == as_input or chosen
            if operand.usually_constant and is_input.get(index, name not in self.constants):
                run_time.append(operand.name)
        return run_time, is_input

    def _leaf(self, tensor: TensorType, data: Array, is_input: bool) -> str:
        store = self._inputs if is_input else self.constants
        name = f"{'x' if is_input else 'c'}{len(store)}"
        store[name], self.types[name] = data, tensor
        return name

    def _commit(
        self, call: Call, names: list[str | None], results: list[Value], run_time: list[str]
    ) -> None:
        def define(param: Param, value: Any) -> str:
            data = np.array(value, param.dtype.numpy)
            name = self._leaf(_param_type(param, value), data, param.name in run_time)
            if param.name in run_time:
                self._pinned[name] = data
            return name

        outputs = tuple([f"v{len(self._results) + index}" for index in range(len(results))])
        for name, tensor, value in zip(outputs, call.outputs, results, strict=True):
            self.types[name], self.values[name] = tensor, value
        self.nodes.append(unbind(call, names, outputs, define))
        self._results += outputs
        self.loose = [name for name in self.loose if name not in names] + list(outputs)

    def finish(self) -> Generated:
        loose = set(self.loose)
        outputs = [
            name for name in self._results if name in loose or self.draw.chance(_EXPOSED_SHARE)
        ]
        graph = Graph(
            inputs=tuple(self._inputs),
            constants=self.constants,
            nodes=tuple(self.nodes),
            outputs=tuple(outputs),
            types=self.types,
            opset=self.draw.opset,
            pinned=self._pinned,
        )
        return Generated(Case(graph, self._inputs), self.values)


def _param_type(param: Param, value: Any) -> TensorType:
    return TensorType(param.dtype, (len(value),) if isinstance(value, tuple) else ())
