"""Entries for the `torch._foreach_*` operators, found by trying each form of call on each."""

from __future__ import annotations

import contextlib
from typing import Any

from neuri.abstract.samples import Entry, Sample
from neuri.backends.torch_calls.printing import evaluate
from neuri.backends.torch_calls.tensors import DTYPES, rebuilt, stored, tensors_in

PREFIX = "_foreach_"
_SAMPLED = ("float32", "int64", "bool")
# The arguments after the first list. `L` is another list, and `T` a tensor of rank 0.
_FORMS = (
    *("", "L", "L, alpha=2", "2", "0.5", "True", "SCALARS", "T", "T, alpha=2"),
    *("L, L", "L, 0.25", "L, SCALARS", "L, L, 2", "L, L, value=-0.5", "L, L, SCALARS"),
    *("1", "float('inf')", "2, dtype=torch.float64"),
)
_SHAPES = (((5,),), ((3, 3), (3, 3)), ((2, 3), (4,), ()))
_SCALARS = (2, 3, 1)


def names() -> list[str]:
    import torch

    return sorted(name for name in vars(torch) if name.startswith(PREFIX))


def _tensor(shape: tuple[int, ...], dtype: str) -> Any:
    import torch

    kind = getattr(torch, dtype)
    if kind.is_floating_point or kind.is_complex:
        # Every function here is defined between 0 and 1, and none has a pole near these ends.
        return (torch.rand(shape) * 0.8 + 0.1).to(kind)
    low, high = (0, 2) if kind == torch.bool else (1, 6)
    return torch.randint(low, high, shape).to(kind)


def _sample(name: str, form: str, shapes: tuple[tuple[int, ...], ...], dtype: str) -> Sample:
    arguments: list[str] = []
    operands: list[tuple[int, ...]] = []
    for word in filter(None, ["L", *form.split(", ")]):
        if word == "L":
            arguments.append(f"[{', '.join(f'_{len(operands) + i}' for i in range(len(shapes)))}]")
            operands += shapes
        elif word == "T":
            arguments.append(f"_{len(operands)}")
            operands.append(())
        else:
            arguments.append(str(list(_SCALARS[: len(shapes)])) if word == "SCALARS" else word)
    tensors = tuple(stored(_tensor(shape, dtype)) for shape in operands)
    return Sample(f"torch.{name}({', '.join(arguments)})", tensors, dtype)


def _runs(sample: Sample) -> bool:
    with contextlib.suppress(Exception):
        evaluate(sample.expression, [rebuilt(tensor) for tensor in sample.tensors])
        return True
    return False


def _has_gradient(sample: Sample) -> bool:
    import torch

    with contextlib.suppress(Exception), torch.enable_grad():
        tensors = [rebuilt(tensor).requires_grad_().clone() for tensor in sample.tensors]
        results = tensors_in(evaluate(sample.expression, tensors)) or tensors
        results[0].abs().sum().backward()
        return True
    return False


def entry(name: str) -> Entry | None:
    forms = [form for form in _FORMS if _runs(_sample(name, form, _SHAPES[1], "float32"))]
    if not forms:
        return None
    tried = [_sample(name, f, shapes, d) for d in _SAMPLED for f in forms for shapes in _SHAPES]
    probes = list(filter(_runs, [_sample(name, forms[0], _SHAPES[1], d) for d in sorted(DTYPES)]))
    return Entry(
        name,
        f"torch.{name}",
        dtypes=tuple(probe.dtype for probe in probes),
        backward_dtypes=tuple(probe.dtype for probe in probes if _has_gradient(probe)),
        has_out=False,
        in_place="",
        samples=tuple(filter(_runs, tried)),
    )
