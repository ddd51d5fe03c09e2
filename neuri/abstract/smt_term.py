"""Terms for z3 that behave like Python ints.

A term is SMT-LIB text plus the value it has under the current draw. z3's own Python classes lack
`//`, cannot stand in an `if`, and cost a hundred times more to build. A branch on a term follows
its current value, so whoever solves with terms must check the answer again on plain ints.
"""

import operator
from collections.abc import Callable
from typing import Any


def smt(item: Any) -> str:
    """Write a term or a Python number in SMT-LIB."""
    if isinstance(item, Term):
        return item.text
    if isinstance(item, bool):
        return "true" if item else "false"
    if isinstance(item, float):
        numerator, denominator = item.as_integer_ratio()
        return f"(/ {smt(numerator)} {denominator})"
    number = operator.index(item)
    return str(number) if number >= 0 else f"(- {-number})"


def current(item: Any) -> Any:
    """Return the value that a term has now, or the number itself."""
    return item.value if isinstance(item, Term) else item


def _binary(symbol: str, compute: Callable[[Any, Any], Any], swap: bool = False) -> Any:
    def method(self: "Term", other: Any) -> Any:
        if not isinstance(other, Term | int | float):
            return NotImplemented
        left, right = (other, self) if swap else (self, other)
        try:
            value = compute(current(left), current(right))
        except ZeroDivisionError:
            value = 0
        return Term(f"({symbol} {smt(left)} {smt(right)})", value)

    return method


class Term:
    """An integer or a condition that z3 may choose."""

    __slots__ = ("text", "value")

    def __init__(self, text: str, value: Any) -> None:
        self.text = text
        self.value = value

    __add__ = __radd__ = _binary("+", operator.add)
    __mul__ = __rmul__ = _binary("*", operator.mul)
    __and__ = __rand__ = _binary("and", operator.and_)
    __or__ = __ror__ = _binary("or", operator.or_)
    __sub__ = _binary("-", operator.sub)
    __rsub__ = _binary("-", operator.sub, swap=True)
    __floordiv__ = _binary("div", operator.floordiv)
    __rfloordiv__ = _binary("div", operator.floordiv, swap=True)
    __truediv__ = _binary("/", operator.truediv)
    __rtruediv__ = _binary("/", operator.truediv, swap=True)
    __mod__ = _binary("mod", operator.mod)
    __rmod__ = _binary("mod", operator.mod, swap=True)
    __eq__ = _binary("=", operator.eq)
    __ne__ = _binary("distinct", operator.ne)
    __lt__ = _binary("<", operator.lt)
    __le__ = _binary("<=", operator.le)
    __gt__ = _binary(">", operator.gt)
    __ge__ = _binary(">=", operator.ge)

    def __hash__(self) -> int:
        return hash(self.value)

    def __pow__(self, exponent: int) -> "Term":
        return Term(f"(* 1 {' '.join([self.text] * exponent)})", self.value**exponent)

    def __neg__(self) -> "Term":
        return Term(f"(- {self.text})", -self.value)

    def __abs__(self) -> "Term":
        return Term(f"(abs {self.text})", abs(self.value))

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return f"<{self.text} = {self.value}>"


def choose(condition: Any, then: Any, otherwise: Any) -> Any:
    """`then if condition else otherwise`, leaving the choice to z3 when it is a term."""
    if isinstance(condition, Term):
        text = f"(ite {condition.text} {smt(then)} {smt(otherwise)})"
        return Term(text, current(then if condition.value else otherwise))
    return then if condition else otherwise
