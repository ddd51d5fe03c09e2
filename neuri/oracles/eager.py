"""The eager oracle: PyTorch with no compiler decides what a program must return."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from neuri.abstract.dtypes import DType
from neuri.abstract.graph import EAGER_ORACLE, Case, Graph, InvalidGraph
from neuri.abstract.intervals import BoundedValue, Undefined
from neuri.abstract.outputs import OutputKind, RunResult
from neuri.abstract.program_result import REFERENCE, CallResult, ProgramResult, Variant
from neuri.abstract.tensor import Array, TensorType
from neuri.abstract.writes import Write
from neuri.ops.recorded import recorded_node
from neuri.oracles.base import Eager, Oracle, Values
from neuri.oracles.compare import plain
from neuri.oracles.eager_compare import Difference, first_difference
from neuri.oracles.verdict import PASSED, Aspect, Outcome, Stage, Verdict


class Nondeterministic(Undefined):
    """The results depend on random numbers or on uninitialised memory."""


def _run(case: Case, eager: Eager, variant: Variant) -> ProgramResult:
    result = eager(case, variant)
    if isinstance(result, Outcome):
        raise InvalidGraph(f"it fails in eager mode: {result.message.partition(chr(10))[0]}")
    if result.program is None:
        raise InvalidGraph("it needs PyTorch's eager mode")
    return result.program


def _value(data: Array) -> BoundedValue:
    name = data.dtype.names[0] if data.dtype.names else data.dtype.name
    if name not in list(DType):
        raise InvalidGraph(f"it has a {name} tensor")
    return BoundedValue.finite(DType(name), plain(data))


def _exposed(graph: Graph) -> Graph:
    """Return the graph that first returns a copy of each result, taken before any later write.

    Its own outputs follow, so that their gradients are tried too.
    """
    nodes = []
    for node in graph.nodes:
        copies = [recorded_node("_0.detach().clone()", [n], [f"{n}_copy"]) for n in node.outputs]
        nodes += [node, *copies]
    outputs = tuple(f"{name}_copy" for node in graph.nodes for name in node.outputs)
    return replace(graph, nodes=tuple(nodes), outputs=(*outputs, *graph.outputs))


def observe(case: Case, eager: Eager) -> dict[str, BoundedValue]:
    """Run a program in eager mode, and return every tensor as it was made in the last call.

    Raises InvalidGraph if it fails there, and Undefined if no result can be demanded.
    """
    graph = case.graph
    result = _run(Case(_exposed(graph), case.inputs), eager, REFERENCE)
    if result.undefined:
        raise Undefined(result.undefined)
    if result.nondeterministic:
        raise Nondeterministic(result.nondeterministic)
    given = (case.inputs | graph.constants).items()
    values = {name: BoundedValue.finite(graph.types[name].dtype, data) for name, data in given}
    names = [name for node in graph.nodes for name in node.outputs]
    if len(result.calls[-1].outputs) != len(names) + len(graph.outputs):
        raise InvalidGraph("one of its results is not a tensor")
    return values | dict(zip(names, map(_value, result.calls[-1].outputs), strict=False))


def _program_result(case: Case, eager: Eager, variant: Variant) -> ProgramResult | None:
    result = eager(case, variant)
    return None if isinstance(result, Outcome) else result.program


def differs_when_decomposed(case: Case, eager: Eager) -> bool:
    """Whether torch.compile's decompositions or fake kernels get a valid program wrong."""
    rerun = partial(_program_result, case, eager)
    decomposed, reference = rerun(Variant(decomposed=True)), rerun(Variant())
    if decomposed is None or reference is None:
        return reference is not None
    difference = first_difference(decomposed, reference, rerun)
    # A compiler copies what a decomposition hands back unchanged.
    return difference is not None and difference.aspect is not Aspect.ALIASING


def with_types(case: Case, values: Values) -> Case:
    """Return the program with the types that its tensors were seen to have."""
    types = {name: TensorType(value.dtype, value.ref.shape) for name, value in values.items()}
    return Case(replace(case.graph, types=types), case.inputs)


def _outcome(graph: Graph, difference: Difference, calls: int) -> Outcome:
    kind, index = difference.kind, difference.index
    if graph.code:
        words = {OutputKind.RESULT: "result {}", OutputKind.GRADIENT: "the gradient of argument {}"}
        name = graph.outputs[0]
        label = words.get(kind, "argument {} after the call").format(index)
    else:
        # An input that is a Python number has no place among the tensors.
        given = graph.arguments[difference.call] if graph.arguments else {}
        tensors = [name for name in graph.inputs if not is_number(given.get(name, name))]
        names = graph.outputs if kind is OutputKind.RESULT else tensors
        name = names[min(index, len(names) - 1)]
        label = f"output {kind.label(name)}"
    when = f"in call {difference.call + 1}, " if calls > 1 else ""
    message = f"{when}{label} {difference.text}"
    return Outcome(Verdict.MISMATCH, Stage.COMPARE, message, name, difference.aspect, kind)


def is_number(argument: str) -> bool:
    """Whether an argument's expression is a Python number."""
    return argument in ("True", "False") or argument.lstrip("-")[:1].isdigit()


def _as_program(result: RunResult) -> ProgramResult:
    """Put the result of a back end that runs models, and not programs, in a program's terms."""
    after = None if result.inputs_after is None else list(result.inputs_after.values())
    return ProgramResult([CallResult(list(result.outputs.values()), after, {}, None)])


class EagerOracle(Oracle):
    name = EAGER_ORACLE

    def evaluate(self, case: Case, eager: Eager, reference: Values | None = None) -> Values:
        if not case.graph.code:
            return reference or observe(case, eager)
        # A user's function has no tensors that we know by name.
        if undefined := _run(case, eager, REFERENCE).undefined:
            raise Undefined(undefined)
        return {}

    def judge(
        self, case: Case, values: Values, result: RunResult, writes: Sequence[Write], eager: Eager
    ) -> Outcome:
        rerun = partial(_program_result, case, eager)
        if (reference := rerun(REFERENCE)) is None:
            return Outcome(Verdict.INVALID, Stage.ORACLE, "it fails in eager mode")
        difference = first_difference(result.program or _as_program(result), reference, rerun)
        # Eager mode may disagree with itself, whichever of its answers the compiler gives.
        if not difference and (strided := rerun(Variant())):
            difference = first_difference(strided, reference, rerun)
            difference = None if difference and difference.aspect is Aspect.ALIASING else difference
        if difference:
            return _outcome(case.graph, difference, len(reference.calls))
        reason = reference.nondeterministic
        return PASSED._replace(message=reason and f"only dtypes are compared, since {reason}")

    def expects_error(self, case: Case, eager: Eager) -> bool:
        # The reference runs in a dispatch mode, where functions such as quantile skip their checks.
        result = eager(case, Variant())
        return isinstance(result, Outcome) and result.verdict is Verdict.ERROR

    def describe(self, graph: Graph) -> str:
        return "eager mode"
