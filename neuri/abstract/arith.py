"""Arithmetic and logic for constraints, on Python ints and on the solver's terms alike.

Public: patch files import these names.
"""

import operator
from functools import reduce
from typing import Any

from neuri.abstract.smt_term import choose

__all__ = [
    "nnsmith_add",
    "nnsmith_and",
    "nnsmith_div",
    "nnsmith_eq",
    "nnsmith_ge",
    "nnsmith_gt",
    "nnsmith_le",
    "nnsmith_lt",
    "nnsmith_max",
    "nnsmith_min",
    "nnsmith_mod",
    "nnsmith_mul",
    "nnsmith_neq",
    "nnsmith_not",
    "nnsmith_or",
    "nnsmith_sub",
]

nnsmith_add = operator.add
nnsmith_sub = operator.sub
nnsmith_mul = operator.mul
nnsmith_div = operator.floordiv
nnsmith_mod = operator.mod
nnsmith_eq = operator.eq
nnsmith_neq = operator.ne
nnsmith_lt = operator.lt
nnsmith_le = operator.le
nnsmith_gt = operator.gt
nnsmith_ge = operator.ge


def nnsmith_min(left: Any, right: Any) -> Any:
    return choose(left <= right, left, right)


def nnsmith_max(left: Any, right: Any) -> Any:
    return choose(left >= right, left, right)


def nnsmith_and(*conditions: Any) -> Any:
    return reduce(operator.and_, conditions, True)


def nnsmith_or(*conditions: Any) -> Any:
    return reduce(operator.or_, conditions, False)


def nnsmith_not(condition: Any) -> Any:
    return choose(condition, False, True)
