"""Judging gradients against eager autograd in float64.

How far rounding may move a gradient is measured: the float64 model is run again with noise of that
size on every operand, forwards and backwards. At a kink or a tie the backward noise is NaN, which
marks every gradient that depends on the choice made there as not to be judged.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.binding import bind
from neuri.abstract.dtypes import BF16, F64, DType
from neuri.abstract.graph import Case, Node
from neuri.abstract.intervals import BoundedValue
from neuri.abstract.outputs import BFLOAT16, GRADIENT
from neuri.abstract.tensor import Arrays
from neuri.ops import get_op
from neuri.oracles.compare import within_intervals
from neuri.oracles.verdict import PASSED, Outcome, Verdict

Eager = Callable[[Case], Arrays | Outcome]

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
    """The case with every float in float64."""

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


def _instrumented(case: Case, values: Mapping[str, BoundedValue]) -> tuple[Case, list[_Use]]:
    """Each use gets two inputs: `blur` is added to it, and `tug` to its gradient."""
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
            for part in ("", "_blur", "_tug", "_pull"):
                types[use + part] = types[name]
            nodes.append(Node("core.Add", (name, f"{use}_blur"), (use,), {}))
            nodes.append(Node("core.Mul", (use, f"{use}_tug"), (f"{use}_pull",), {}))
        nodes.append(node._replace(inputs=tuple(operands)))
    still = {u.name + p: np.zeros(u.value.ref.shape) for u in uses for p in ("_blur", "_tug")}
    outputs = (*graph.outputs, *[f"{use.name}_pull" for use in uses])
    graph = replace(
        graph, inputs=(*graph.inputs, *still), nodes=tuple(nodes), outputs=outputs, types=types
    )
    return Case(graph, inputs | still), uses


def _noise(uses: list[_Use], exact: Arrays) -> dict[str, Any] | None:
    """The size of each use's backward rounding, or None if a gradient may overflow."""
    peaks = {use.name: np.abs(exact[f"{GRADIENT}{use.name}_blur"]).max() for use in uses}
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
    """A derivative such as 1 / (1 - x * x) rounds x again. A whole number may be an index."""
    ref = value.ref
    return value.radius() + np.abs(ref) * value.dtype.eps * (ref != np.rint(ref))


def _spread(case: Case, values: Mapping[str, BoundedValue], eager: Eager) -> Arrays | None:
    probe, uses = _instrumented(case, values)
    exact = eager(probe)
    if isinstance(exact, Outcome) or (sizes := _noise(uses, exact)) is None:
        return None
    spread = {name: np.zeros(data.shape) for name, data in exact.items() if GRADIENT in name}
    for number in range(_NOISY_RUNS):
        # Each pair of runs moves the operands to opposite ends of their intervals.
        ends, rng, noise = np.random.default_rng(number // 2), np.random.default_rng([number]), {}
        for use in uses:
            shape = use.value.ref.shape
            direction = ends.choice((-1.0, 1.0), shape) * (-1) ** number
            noise[f"{use.name}_blur"] = np.asarray(direction * _reach(use.value))
            tug = rng.standard_normal(shape) * sizes[use.name]
            noise[f"{use.name}_tug"] = np.where(use.nondifferentiable, np.nan, tug)
        noisy = eager(Case(probe.graph, probe.inputs | noise))
        if isinstance(noisy, Outcome):
            return None
        spread = {n: np.maximum(far, np.abs(noisy[n] - exact[n])) for n, far in spread.items()}
    return spread


def _settled(value: BoundedValue) -> bool:
    return bool(np.all(value.determined() if value.dtype.is_float else value.lo == value.hi))


def reference_gradients(case: Case, eager: Eager) -> Arrays | Outcome:
    """Each in its tensor's dtype, to be stored."""
    result, types = eager(widened(case)), case.graph.types
    if isinstance(result, Outcome):
        return result
    names = {GRADIENT + name: name for name in types if GRADIENT + name in result}
    with np.errstate(all="ignore"):
        return {key: types[name].dtype.cast(result[key]) for key, name in names.items()}


def gradients_differ(
    stored: Arrays, case: Case, values: Mapping[str, BoundedValue], eager: Eager
) -> bool:
    """Whether an oracle file's gradients are other than the reference's."""
    types = {GRADIENT + name: tensor for name, tensor in case.graph.types.items()}
    as_run = {
        name: data.view(BFLOAT16) if types[name].dtype is BF16 else data
        for name, data in stored.items()
    }
    return judge_gradients(as_run, case, values, eager).verdict is Verdict.MISMATCH


def judge_gradients(
    result: Arrays, case: Case, values: Mapping[str, BoundedValue], eager: Eager
) -> Outcome:
    """Judge the entries of `result` that are gradients. `eager` runs a case with autograd."""
    types = case.graph.types
    leaves = {GRADIENT + name: types[name].dtype for name in types if GRADIENT + name in result}
    # Where rounding decides an index or a condition, the gradient may take another path.
    if not leaves or not all(_settled(values[name]) for name in types if name in values):
        return PASSED
    reference = eager(widened(case))
    if isinstance(reference, Outcome):
        return reference

    def within(spread: Mapping[str, Any]) -> Outcome:
        expected = {}
        for name, dtype in leaves.items():
            ref = reference[name]
            radius = spread.get(name, 0) + np.abs(ref) * _PLAINLY_RIGHT_ULPS * dtype.eps
            expected[name] = BoundedValue(dtype, ref, ref - radius, ref + radius)
        return within_intervals(result, expected)

    with np.errstate(all="ignore"):
        if (outcome := within({})).verdict is Verdict.PASS or outcome.aspect != "values":
            return outcome
        spread = _spread(case, values, eager)
        return PASSED if spread is None else within(spread)
