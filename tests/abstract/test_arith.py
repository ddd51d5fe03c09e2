import itertools

import pytest
import z3

from neuri.abstract import arith
from neuri.abstract.smt_term import Term, smt

EXPRESSIONS = {
    **{
        name: getattr(arith, f"nnsmith_{name}")
        for name in ("add", "sub", "mul", "div", "mod", "min", "max")
    },
    **{name: getattr(arith, f"nnsmith_{name}") for name in ("eq", "neq", "lt", "le", "gt", "ge")},
    "and": lambda a, b: arith.nnsmith_and(a > 2, b > 2),
    "or": lambda a, b: arith.nnsmith_or(a > 2, b > 2, False),
    "not": lambda a, b: arith.nnsmith_not(a > b),
    "python": lambda a, b: (2 * a - b) // 3 + abs(-a) % 4 + a**2 - (7 - b),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_ints_terms_and_z3_agree(name):
    expression = EXPRESSIONS[name]
    for a, b in itertools.product((-7, 0, 3, 9), (1, 3, 4)):
        expected = expression(a, b)
        term = expression(Term("a", a), Term("b", b))
        assert term.value == expected
        solver = z3.Solver()
        solver.from_string(
            f"(declare-const a Int) (declare-const b Int) (assert (= a {smt(a)})) "
            f"(assert (= b {b})) (assert (distinct {term.text} {smt(expected)}))"
        )
        assert solver.check() == z3.unsat
