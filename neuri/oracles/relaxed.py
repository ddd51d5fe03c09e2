"""The second evaluation, after a mismatch: bounds that hold for legal rewrites of the graph too.

The first one, in `reference.py`, bounds the graph as it is written. It runs for every test and
guides the generator, so it stays quick and tight.
"""

from collections.abc import Sequence

import numpy as np

from neuri.abstract.binding import bind
from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.numerics import AS_DECLARED, Numerics
from neuri.abstract.op import Call
from neuri.abstract.tensor import Arrays
from neuri.ops import get_op
from neuri.oracles.base import Values
from neuri.oracles.compare import FinalBounds, allowed, judge_outputs
from neuri.oracles.fused_quantization import Origin, in_one_formula, in_one_kernel
from neuri.oracles.regrouping import Terms, combined, regrouped, selected, single_term
from neuri.oracles.stated_numerics import Operands, StatedNumerics, relabelled
from neuri.oracles.verdict import Aspect, Outcome


class _Traced(BoundedValue):
    """A result, with what a rewrite of the nodes that read it depends on."""

    __slots__ = ("origin", "terms")

    def __init__(self, value: BoundedValue, terms: Terms | None, origin: Origin) -> None:
        super().__init__(value.dtype, value.ref, value.lo, value.hi, value.special)
        self.terms, self.origin = terms, origin


def _terms(value: BoundedValue | None) -> Terms | None:
    if isinstance(value, _Traced) and value.terms:
        return value.terms
    return None if value is None else single_term(value)


def _origin(value: BoundedValue | None) -> Origin:
    return value.origin if isinstance(value, _Traced) else Origin.NONE


def _result_origin(call: Call, values: Operands, result: BoundedValue) -> Origin:
    is_float = result.dtype.is_float
    if call.op.step_size:
        return Origin.DEQUANTISED if is_float else Origin.QUANTISED
    alike = [value for value in values if value and value.dtype.is_float == is_float]
    origin = max(map(_origin, alike), default=Origin.NONE)
    if call.op.selects or origin is Origin.NONE:
        return origin
    return Origin.COMPUTED if is_float else Origin.NONE


class _AsWritten:
    """Evaluates a case node by node, with a back end's numerics."""

    def __init__(self, numerics: Numerics) -> None:
        self._stated = StatedNumerics(numerics)
        # Whether an index or a divisor may have left its range, or a size may have changed.
        self.may_trap = False

    def values(self, case: Case) -> Values:
        graph = case.graph
        given, static = graph.constants | case.inputs, graph.constants | case.inputs | graph.pinned
        values = {
            name: self._stated.held(BoundedValue.given(graph.types[name].dtype, data))
            for name, data in given.items()
        }
        for node in graph.nodes:
            call, names = bind(get_op(node.op), node, graph, static)
            results = self.results(call, [values[name] if name else None for name in names])
            values.update(zip(node.outputs, results, strict=True))
        return values

    def results(self, call: Call, values: Operands) -> Sequence[BoundedValue]:
        try:
            if call.op.is_composite:
                return _CallWithBody(call, self).evaluate(values)
            return self._plain_results(call, values)
        except (Undefined, InvalidGraph):
            # The wider intervals no longer settle an index, a divisor or a branch.
            self.may_trap |= any(call.op.operand(at).traps for at in range(len(values)))
            self.may_trap |= bool(call.op.counted_axis)
            zeros = [BoundedValue.finite(t, np.zeros(shape, t.numpy)) for t, shape in call.outputs]
            return [value.only_where(np.zeros(value.ref.shape, bool)) for value in zeros]

    def _plain_results(self, call: Call, values: Operands) -> Sequence[BoundedValue]:
        return self._stated.evaluate(call, values)


class _CallWithBody(Call):
    """A call whose steps or statements are evaluated as the graph's nodes are."""

    __slots__ = ("_evaluation",)

    def __init__(self, call: Call, evaluation: _AsWritten) -> None:
        super().__init__(call.op, call.attrs, call.inputs, call.opset)
        self._evaluation = evaluation

    def evaluate_statement(self, statement: Call, values: Operands) -> Sequence[BoundedValue]:
        return self._evaluation.results(statement, values)


class _Rewritten(_AsWritten):
    """Also allows for regrouped arithmetic and fused quantisation."""

    def _plain_results(self, call: Call, values: Operands) -> Sequence[BoundedValue]:
        results = self._fused(call, values) if call.op.step_size else None
        traced = []
        for position, result in enumerate(results or self._stated.evaluate(call, values)):
            terms = None
            if result.dtype.is_float and result.ref.size:
                result, terms = self._regrouped(call, values, position, result)
            traced.append(_Traced(result, terms, _result_origin(call, values, result)))
        return traced

    def _fused(self, call: Call, values: Operands) -> list[BoundedValue]:
        """Return the result of quantising or dequantising."""
        x, *others = values
        assert x is not None and call.op.step_size
        step = call.op.step_size(call, *values)
        if x.dtype.is_float:
            moved = in_one_formula(x, step, call.outputs[0].dtype)
            (result,) = self._stated.evaluate(call, [moved, *others])
            return [in_one_kernel(result) if _origin(x) is Origin.COMPUTED else result]
        (result,) = self._stated.evaluate(call, values)
        return [in_one_formula(result, step, x.dtype) if _origin(x) is Origin.QUANTISED else result]

    def _regrouped(
        self, call: Call, values: Operands, position: int, result: BoundedValue
    ) -> tuple[BoundedValue, Terms | None]:
        op = call.op
        if op.selects:
            return result, selected(call, values, list(map(_terms, values)), position, result)
        if not (algebra := op.algebra and op.algebra(call, *values)):
            if op.elementwise or result.exact:
                return result, None
            # A normalisation or an interpolation is a sum too, and a factor may be folded into it.
            return result, single_term(result)._replace(roundings=1, has_sum=True)
        terms = combined(call, algebra, values, list(map(_terms, values)))
        # With no arithmetic before it, all that can be done to a node is to take a reciprocal.
        if terms.roundings == algebra.roundings and not algebra.divisors:
            return result, terms
        narrow = relabelled(result, self._stated.float_type(result.dtype))
        return relabelled(regrouped(narrow, terms), result.dtype), terms


def _final(first: BoundedValue, written: BoundedValue, rewritten: BoundedValue) -> FinalBounds:
    """Add the margin of the graph as written to the bounds of its rewrites.

    Those get no margin of their own, which would turn one step of a quantised result into four.
    """
    lo, hi = rewritten.lo, rewritten.hi
    if first.dtype.is_float:
        low, high = allowed(written)
        lo, hi = lo - (written.lo - low), hi + (high - written.hi)
    low, high = allowed(first)
    special = None
    if first.special is not None and rewritten.special is not None:
        special = np.asarray(first.special & rewritten.special)
    return FinalBounds(first.dtype, first.ref, np.minimum(lo, low), np.maximum(hi, high), special)


def relaxed(case: Case, values: Values, numerics: Numerics) -> Values:
    """Return `values`, which may be some of the case's, with all that a back end may give them."""
    with np.errstate(all="ignore"):
        written = _AsWritten(numerics).values(case) if numerics.computes_in else values
        rewritten = _Rewritten(numerics).values(case)
        return {name: _final(x, written[name], rewritten[name]) for name, x in values.items()}


def rewrite_may_trap(case: Case, numerics: Numerics) -> bool:
    """Whether a legal rewrite may make an index or a divisor invalid, or change a size."""
    rewritten, written = _Rewritten(numerics), _AsWritten(AS_DECLARED)
    with np.errstate(all="ignore"):
        rewritten.values(case)
        if rewritten.may_trap:
            written.values(case)
    return rewritten.may_trap and not written.may_trap


def judge_relaxed(
    outputs: Arrays | Outcome, case: Case, values: Values, numerics: Numerics
) -> Outcome:
    """Judge a run's outputs by their intervals, and by the relaxed ones if values are off."""
    graph = case.graph
    if (outcome := judge_outputs(outputs, graph, values)).aspect is not Aspect.VALUES:
        return outcome
    expected = {name: values[name] for name in graph.outputs}
    return judge_outputs(outputs, graph, relaxed(case, expected, numerics))
