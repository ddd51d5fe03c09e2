"""Einsum."""

from collections import Counter
from math import prod
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np

from neuri.abstract.algebra import sum_of
from neuri.abstract.draw import Draw
from neuri.abstract.dtypes import INTEGERS, WIDE_NUMBERS
from neuri.abstract.op import Call, Conditions, Drawn, Lowering
from neuri.abstract.tensor import MAX_RANK, Dim, TensorType
from neuri.ops._family import define, present
from neuri.ops._interval_rules import summing

_DOTS = "..."


def _draw(draw: Draw, x: TensorType) -> Drawn:
    fresh = draw.sample(ascii_lowercase[:12] + ("AB" if draw.chance(0.2) else ""), 10)
    first = [fresh.pop() for _ in x.shape]
    if x.rank > 1 and x.shape[-1] == x.shape[-2] and draw.chance(0.4):
        first[-1] = first[-2]
    sizes = dict(zip(first, x.shape, strict=True))
    batch = first[: draw.between(0, max(x.rank - 2, 0))] if draw.chance(0.25) else None
    free = [label for label in sizes if label not in (batch or ())]
    terms = [first[len(batch or ()) :]]
    for _ in range(draw.pick((0, 1, 1, 1, 2))):
        term = draw.sample(free, draw.between(0, min(len(free), 3)))
        if draw.chance(0.6):
            free.append(fresh.pop())
            sizes[free[-1]] = draw.dim()
            term.insert(draw.between(0, len(term)), free[-1])
        terms.append(term)
    others = [
        x.with_shape([sizes[label] for label in (*(batch or ()), *term)]) for term in terms[1:]
    ]
    dots = "" if batch is None else _DOTS
    equation = draw.pick((",", ", ")).join(dots + "".join(term) for term in terms)
    if draw.chance(0.8):
        kept = draw.sample(free, draw.between(max(len(free) - 2, 0), len(free)))
        equation += draw.pick(("->", " -> ")) + dots + "".join(kept)
    return {"equation": equation}, [x, *others]


class _Labels(NamedTuple):
    operands: list[list[str]]
    result: list[str]


def _labels(call: Call) -> _Labels:
    """Return the label of every axis. The axes under an ellipsis get numbers."""
    left, arrow, right = call["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    pairs = zip(call.inputs, terms, strict=True)
    hidden = max([t.rank - len(term) + len(_DOTS) for t, term in pairs if _DOTS in term], default=0)

    def expanded(term: str) -> list[str]:
        before, dots, after = term.partition(_DOTS)
        return [*before, *map(str, range(hidden if dots else 0)), *after]

    if not arrow:
        once = [label for label, count in Counter(left).items() if count == 1 and label.isalpha()]
        right = (_DOTS if _DOTS in left else "") + "".join(sorted(once))
    return _Labels([*map(expanded, terms)], expanded(right))


def _sizes(call: Call) -> dict[str, Dim]:
    pairs = zip(_labels(call).operands, call.inputs, strict=True)
    return {name: dim for term, t in pairs for name, dim in zip(term, t.shape, strict=True)}


def _requires(call: Call) -> Conditions:
    terms, result = _labels(call)
    yield all(len(term) == t.rank <= MAX_RANK for term, t in zip(terms, call.inputs, strict=True))
    sizes = _sizes(call)
    yield len(set(result)) == len(result) and sizes.keys() >= set(result)
    for term, tensor in zip(terms, call.inputs, strict=True):
        yield from (dim == sizes[name] for name, dim in zip(term, tensor.shape, strict=True))


def _terms(call: Call) -> Any:
    result = _labels(call).result
    summed = [dim for name, dim in _sizes(call).items() if name not in result]
    return prod(summed) + len(call.inputs)


def _traits(call: Call) -> list[str]:
    terms, equation = _labels(call).operands, call["equation"]
    found = {
        "ellipsis": _DOTS in equation,
        "implicit output": "->" not in equation,
        "diagonal": any(len(set(term)) < len(term) for term in terms),
    }
    return [f"{len(terms)} operands", *present(found)]


def _lowering(framework: str, **fields: Any) -> Lowering:
    return Lowering(
        lambda call, *names: f"{framework}.einsum({call['equation']!r}, {', '.join(names)})",
        **fields,
    )


OPS = (
    define(
        "Einsum",
        since=12,
        dtypes=WIDE_NUMBERS,
        attrs={"equation": None},
        draw=_draw,
        requires=_requires,
        infer=lambda call: call.x.with_shape(map(_sizes(call).get, _labels(call).result)),
        work=_terms,
        reference=lambda call, *arrays: np.einsum(call["equation"], *arrays),
        bounds=summing(_terms),
        algebra=sum_of(_terms, multiplies=True),
        traits=_traits,
        # PyTorch widens a sum of integers.
        torch=_lowering("torch", lacks=INTEGERS, view=None),
        tf=_lowering("tf"),
    ),
)
