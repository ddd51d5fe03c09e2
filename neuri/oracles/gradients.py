"""Judging gradients against eager autograd in float64.

How far rounding may move a gradient is measured: the float64 model is run again with noise of that
size on every operand, forwards and backwards. At a kink or a tie the backward noise is NaN, which
marks every gradient that depends on the choice made there as not to be judged.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.binding import bind
from neuri.abstract.dtypes import BF16, F64, DType
from neuri.abstract.graph import Case, InvalidGraph, Node
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.outputs import BFLOAT16, OutputKind
from neuri.abstract.tensor import Arrays
from neuri.ops import get_op
from neuri.oracles.base import Eager, Values
from neuri.oracles.compare import within_intervals
from neuri.oracles.verdict import PASSED, Aspect, Outcome, Verdict

_NOISY_RUNS = 8
# A backward formula takes several roundings and a library function or two.
_BACKWARD_ULPS = 16
# So close to the float64 gradient, an answer needs no further runs.
_PLAINLY_RIGHT_ULPS = 2


class _Use(NamedTuple):
    """One float operand of one node."""

    name: str
    source: str
    value: BoundedValue
    nondifferentiable: Any
    grad_scale: float
    results: tuple[str, ...]


def widened(case: Case) -> Case:
    """Return the case with every float in float64."""

    def wide(dtype: Any) -> Any:
        return F64 if isinstance(dtype, DType) and dtype.is_float else dtype

    def arrays(given: Arrays) -> Arrays:
        return {n: data.astype(wide(graph.types[n].dtype).numpy) for n, data in given.items()}

    graph = case.graph
    nodes = [n._replace(attrs={k: wide(v) for k, v in n.attrs.items()}) for n in graph.nodes]
    types = {name: t._replace(dtype=wide(t.dtype)) for name, t in graph.types.items()}
    changed = replace(
        graph, nodes=tuple(nodes), types=types, constants=arrays(graph.constants), idioms={}
    )
    return Case(changed, arrays(case.inputs))


def _instrumented(case: Case, values: Values) -> tuple[Case, list[_Use]]:
    """Give each use two inputs of noise: one is added to it, and one to its gradient."""
    graph, inputs = widened(case)
    uses: list[_Use] = []
    nodes, types = [], dict(graph.types)
    for original, node in zip(case.graph.nodes, graph.nodes, strict=True):
        call, data = bind(get_op(node.op), original, case.graph, graph.constants | graph.pinned)
        is_real = call.x.dtype.is_float
        given = [name and values[name] for name in data]
        masks = list(call.op.nondifferentiable(call, *given)) if is_real else []
        grad_scale = call.op.grad_scale(call, *given)
        operands, places = list(node.inputs), iter(range(len(node.inputs)))
        for index, name in enumerate(data):
            place = next((place for place in places if node.inputs[place] == name), None)
            if name is None or place is None or not values[name].dtype.is_float:
                continue
            use = operands[place] = f"use{len(uses)}"
            mask = masks[index] if index < len(masks) else False
            uses.append(_Use(use, name, values[name], mask, grad_scale, node.outputs))
            for part in ("", "_forward_noise", "_backward_noise", "_noise_term"):
                types[use + part] = types[name]
            nodes.append(Node("core.Add", (name, f"{use}_forward_noise"), (use,), {}))
            nodes.append(
                Node("core.Mul", (use, f"{use}_backward_noise"), (f"{use}_noise_term",), {})
            )
        nodes.append(node._replace(inputs=tuple(operands)))
    still = {
        u.name + p: np.zeros(u.value.ref.shape)
        for u in uses
        for p in ("_forward_noise", "_backward_noise")
    }
    outputs = (*graph.outputs, *[f"{use.name}_noise_term" for use in uses])
    graph = replace(
        graph, inputs=(*graph.inputs, *still), nodes=tuple(nodes), outputs=outputs, types=types
    )
    return Case(graph, inputs | still), uses


def _noise(uses: list[_Use], exact: Arrays) -> dict[str, Any] | None:
    """Return the size of each use's backward rounding, or None if a gradient may overflow."""
    peaks = {use.name: np.abs(exact[f"{use.name}_forward_noise"]).max() for use in uses}
    # An infinite slope times a zero one is NaN or zero, as the zero is multiplied or selected.
    if not np.isfinite(list(peaks.values())).all():
        return None
    sizes = {}
    for use in uses:
        # A derivative such as 1 - tanh(x) ** 2 errs by a share of the gradient that reaches it.
        arriving = sum(peaks[later.name] for later in uses if later.source in use.results)
        peak, dtype = max(peaks[use.name], max(arriving, 1.0) * use.grad_scale), use.value.dtype
        if not peak <= dtype.highest / 64:
            return None
        sizes[use.name] = _BACKWARD_ULPS * (peak * dtype.eps + dtype.tiny)
    return sizes


def _reach(value: BoundedValue) -> Any:
    """Return how far to move an operand. A whole number may be an index, and is not rounded."""
    # A derivative such as 1 / (1 - x * x) rounds x again.
    ref = value.ref
    return value.radius() + np.abs(ref) * value.dtype.eps * (ref != np.rint(ref))


def _spread(case: Case, values: Values, eager: Eager) -> Arrays | None:
    instrumented, uses = _instrumented(case, values)
    exact = eager(instrumented)
    if isinstance(exact, Outcome) or (sizes := _noise(uses, exact.gradients)) is None:
        return None
    spread = {name: np.zeros(data.shape) for name, data in exact.gradients.items()}
    for number in range(_NOISY_RUNS):
        # Each pair of runs moves the operands to opposite ends of their intervals.
        ends, rng, noise = np.random.default_rng(number // 2), np.random.default_rng([number]), {}
        for use in uses:
            shape = use.value.ref.shape
            direction = ends.choice((-1.0, 1.0), shape) * (-1) ** number
            noise[f"{use.name}_forward_noise"] = np.asarray(direction * _reach(use.value))
            backward = rng.standard_normal(shape) * sizes[use.name]
            noise[f"{use.name}_backward_noise"] = np.where(use.nondifferentiable, np.nan, backward)
        noisy = eager(Case(instrumented.graph, instrumented.inputs | noise))
        if isinstance(noisy, Outcome):
            return None
        for name, far in spread.items():
            spread[name] = np.maximum(far, np.abs(noisy.gradients[name] - exact.gradients[name]))
    return spread


def _is_determined(value: BoundedValue) -> bool:
    return bool(np.all(value.determined() if value.dtype.is_float else value.lo == value.hi))


def reference_gradients(case: Case, eager: Eager) -> Arrays | Outcome:
    """Compute the gradients in float64, and round each to its tensor's dtype."""
    result, types = eager(widened(case)), case.graph.types
    if isinstance(result, Outcome):
        return result
    found = result.gradients
    with np.errstate(all="ignore"):
        return {name: types[name].dtype.cast(found[name]) for name in types if name in found}


def gradients_differ(stored: Arrays, case: Case, values: Values, eager: Eager) -> bool:
    """Whether an oracle file's gradients are other than the reference's."""
    as_run = {
        name: data.view(BFLOAT16) if case.graph.types[name].dtype is BF16 else data
        for name, data in stored.items()
    }
    return judge_gradients(as_run, case, values, eager).verdict is Verdict.MISMATCH


def judge_gradients(gradients: Arrays, case: Case, values: Values, eager: Eager) -> Outcome:
    """Judge a run's gradients. `eager` runs a case with autograd."""
    types = case.graph.types
    leaves = {name: types[name].dtype for name in types if name in gradients}
    # Where rounding decides an index or a condition, the gradient may take another path.
    if not leaves or not all(_is_determined(values[name]) for name in types if name in values):
        return PASSED
    try:
        reference = eager(widened(case))
    except InvalidGraph:
        # The framework lacks one of the operators in float64.
        return PASSED
    if isinstance(reference, Outcome):
        return reference

    def within(spread: Mapping[str, Any]) -> Outcome:
        expected = {}
        for name, dtype in leaves.items():
            ref = reference.gradients[name]
            radius = spread.get(name, 0) + np.abs(ref) * _PLAINLY_RIGHT_ULPS * dtype.eps
            expected[name] = BoundedValue(dtype, ref, ref - radius, ref + radius)
        return within_intervals(gradients, expected, OutputKind.GRADIENT)

    with np.errstate(all="ignore"):
        if (outcome := within({})).verdict is Verdict.PASS or outcome.aspect is not Aspect.VALUES:
            return outcome
        spread = _spread(case, values, eager)
        return PASSED if spread is None else within(spread)
