"""Using z3 to change as few of a shape graph's sizes as needed to meet every constraint."""

from functools import cached_property
from typing import Any

import z3

from neuri.abstract.draw import Draw
from neuri.abstract.op import Attrs, Call
from neuri.abstract.smt_term import Term, smt
from neuri.abstract.tensor import TensorType
from neuri.generators.shape_graph import ShapeGraph, ShapeNode
from neuri.generators.space import Space

# The limit counts z3's steps, not time, so that a seed gives one graph under any load.
_RLIMIT = 150_000
_ROUNDS = 40


class _Problem:
    """A shape graph with a variable for each size, and its constraints as SMT-LIB text."""

    def __init__(self, space: Space, opset: int, graph: ShapeGraph) -> None:
        self._space, self._opset = space, opset
        self.lines: list[str] = []
        # The value that each free variable was drawn with.
        self.drawn: dict[str, int] = {}
        # None if no choice of sizes can meet the constraints.
        self.lifted = self._lift(graph)

    def _declare(self, value: int, low: int) -> Term:
        name = f"n{len(self.lines)}"
        high = self._space.max_size
        self.lines.append(f"(declare-const {name} Int) (assert (<= {low} {name} {high}))")
        return Term(name, value)

    def _free(self, value: Any, low: int) -> Any:
        if isinstance(value, tuple):
            return tuple([self._free(item, low) for item in value])
        if value is None or not low <= value <= self._space.max_size:
            return value
        term = self._declare(value, low)
        self.drawn[term.text] = value
        return term

    def _require(self, condition: Any) -> bool:
        """Assert a condition. Return False if no choice of sizes can meet it."""
        if isinstance(condition, Term):
            self.lines.append(f"(assert {condition.text})")
            return True
        return bool(condition)

    def _attrs(self, step: ShapeNode) -> Attrs:
        attrs, free = step.attrs, step.attrs if step.free is None else step.free
        sizes = step.op.sizes.items()
        return attrs | {name: self._free(attrs[name], low) for name, low in sizes if name in free}

    def _named(self, dim: Any, least: int) -> Any:
        """Give a computed dimension a variable, so that terms stay short in a deep graph."""
        if not isinstance(dim, Term) or not dim.text.startswith("("):
            return dim
        term = self._declare(max(dim.value, least), least)
        self._require(term == dim)
        return term

    def _constrain(self, call: Call) -> bool:
        if not all(map(self._require, call.op.requires(call))):
            return False
        for each in self._space.partial_formats:
            if not all(map(self._require, each.requires(call))):
                return False
        patches = self._space.patches.get(call.op.name, ())
        return all(self._require(item) for patch in patches for item in patch.conditions(call))

    def _lift(self, graph: ShapeGraph) -> ShapeGraph | None:
        leaves = {
            name: tensor if name in graph.fixed else tensor.with_shape(self._free(tensor.shape, 1))
            for name, tensor in graph.leaves.items()
        }
        types, steps, least = dict(leaves), [], int(not graph.has_empty)
        for step in graph.steps:
            steps.append(step._replace(attrs=self._attrs(step)))
            call = steps[-1].call(types, self._opset)
            if not (self._constrain(call) and step.keeps_ranks(call)):
                return None
            for name, tensor in zip(step.results, call.outputs, strict=True):
                types[name] = tensor.with_shape([self._named(dim, least) for dim in tensor.shape])
        sizes = {smt(tensor.size): tensor.size for tensor in types.values()}
        if not all(self._require(size <= self._space.max_size) for size in sizes.values()):
            return None
        return ShapeGraph(leaves, tuple(steps), graph.fixed)


def _substituted(item: Any, answer: dict[str, int]) -> Any:
    if type(item) is tuple:
        return tuple([_substituted(part, answer) for part in item])
    return answer[item.text] if isinstance(item, Term) else item


class Solver:
    """Solves for sizes. Use one per graph: z3's answers depend on what its context has seen."""

    def __init__(self, space: Space, draw: Draw) -> None:
        self._space = space
        self._draw = draw

    @cached_property
    def _context(self) -> Any:
        return z3.Context()

    def repair(self, graph: ShapeGraph) -> ShapeGraph | None:
        """Return the graph with sizes that pass its check, or None if z3 finds none."""
        return self._solved(_Problem(self._space, self._draw.opset, graph))

    def sizes(self, graph: ShapeGraph) -> list[int]:
        """The dimensions and attributes that z3 may change."""
        return list(_Problem(self._space, self._draw.opset, graph).drawn.values())

    def shrink(self, graph: ShapeGraph, wishes: list[int], firm: int | None) -> ShapeGraph | None:
        """Move the `sizes` towards `wishes`, raising none. The one at `firm` must get there."""
        problem = _Problem(self._space, self._draw.opset, graph)
        for at, (name, size) in enumerate(problem.drawn.items()):
            problem.lines.append(f"(assert (<= {name} {wishes[at] if at == firm else size}))")
        problem.drawn = dict(zip(problem.drawn, wishes, strict=True))
        return self._solved(problem)

    def move(self, graph: ShapeGraph, name: str, axis: int, size: int) -> ShapeGraph | None:
        """Resize one dimension of a leaf, and change as few others as possible."""
        problem = _Problem(self._space, self._draw.opset, graph)
        if problem.lifted is None:
            return None
        dim = problem.lifted.leaves[name].shape[axis]
        problem.lines.append(f"(assert (= {smt(dim)} {size}))")
        problem.drawn[smt(dim)] = size
        return self._solved(problem)

    def _solved(self, problem: _Problem) -> ShapeGraph | None:
        if (lifted := problem.lifted) is None or (answer := self._solve(problem)) is None:
            return None
        leaves = {
            name: TensorType(tensor.dtype, _substituted(tensor.shape, answer))
            for name, tensor in lifted.leaves.items()
        }
        steps = [
            step._replace(attrs={key: _substituted(x, answer) for key, x in step.attrs.items()})
            for step in lifted.steps
        ]
        repaired = ShapeGraph(leaves, tuple(steps), lifted.fixed)
        # Check again: an `if` in an op def or a patch may go the other way at the new sizes.
        return None if isinstance(repaired.check(self._space, self._draw.opset), str) else repaired

    def _solve(self, problem: _Problem) -> dict[str, int] | None:
        """Solve with the drawn values as assumptions.

        A value in an unsat core is first relaxed to a range, and then left free.
        """
        lines = list(problem.lines)
        for name, value in problem.drawn.items():
            lines.append(
                f"(declare-const is_{name} Bool) (assert (=> is_{name} (= {name} {value})))"
                f"(declare-const near_{name} Bool)"
                f"(assert (=> near_{name} (<= {name} {2 * value + 20})))"
            )
        context = self._context
        solver = z3.SimpleSolver(ctx=context)
        solver.set("rlimit", _RLIMIT)
        # This procedure hardly counts its steps, so it can run for 20 s within the limit.
        solver.set("arith.nl.nra", False)
        solver.from_string("\n".join(lines))
        held = {name: z3.Bool(f"is_{name}", context) for name in problem.drawn}
        loosened: set[str] = set()
        for _ in range(_ROUNDS):
            outcome = self._check(solver, list(held.values()))
            if outcome == z3.Z3_L_TRUE:
                model = solver.model()
                return {
                    name: model.eval(z3.Int(name, context), True).as_long()
                    if name in loosened
                    else value
                    for name, value in problem.drawn.items()
                }
            if outcome != z3.Z3_L_FALSE:
                return None
            core = sorted(item.decl().name().partition("_")[2] for item in solver.unsat_core())
            if not core:
                return None
            core = [name for name in core if name not in loosened] or core
            for name in self._draw.sample(core, (len(core) + 2) // 3):
                if name in loosened:
                    del held[name]
                else:
                    loosened.add(name)
                    held[name] = z3.Bool(f"near_{name}", context)
        return None

    def _check(self, solver: Any, assumptions: list[Any]) -> int:
        # Solver.check spends longer casting each assumption than z3 does solving.
        array = (z3.Ast * len(assumptions))(*[literal.as_ast() for literal in assumptions])
        return z3.Z3_solver_check_assumptions(self._context.ref(), solver.solver, len(array), array)
