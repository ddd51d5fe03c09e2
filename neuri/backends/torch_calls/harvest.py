"""Turning the samples of PyTorch's `op_db` into entries.

Importing `op_db` changes PyTorch's global settings, so the process must do nothing else afterwards.
"""

from __future__ import annotations

import contextlib
import random
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice, zip_longest
from operator import attrgetter
from typing import Any

import numpy as np

from neuri.abstract.samples import Entry, Sample
from neuri.backends.torch_calls import foreach
from neuri.backends.torch_calls.printing import Printed, evaluate, function_name, print_call
from neuri.backends.torch_calls.recording import intercepted
from neuri.backends.torch_calls.tensors import (
    DTYPES,
    dtype_name,
    is_dense,
    rebuilt,
    stored,
    tensors_in,
)

_SAMPLED = ("float32", "int64", "bool", "complex64")
# For each dtype. A few entries have thousands of samples, and reading them all takes too long.
_MOST_READ, _MOST_KEPT = 300, 40
_MOST_ELEMENTS = 2048
_UNINITIALISED = re.compile(r"empty|^resize_")
_PRIVATE = re.compile(r"(^|\.)_(?!_)")
_NUMBER = re.compile(r"(?<![\w.])\d[\d.e]*")


class _Random(Exception):
    """The operator draws random numbers."""


@cache
def _op_db() -> dict[str, Any]:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except Exception as error:
        raise ImportError(f"{type(error).__name__}: {error}") from error
    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


def names() -> list[str]:
    """Name the entries to try, which are neither private nor known to be uninitialised."""
    public = [
        name
        for name, op in _op_db().items()
        if not _PRIVATE.search(op.name) and not _UNINITIALISED.search(op.name)
    ]
    return sorted([*public, *foreach.names()])


def _seed() -> None:
    """Seed all three sources that `op_db` draws from."""
    import torch

    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def _printed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Printed:
    """Print the call that a sample makes, looking through the entry's wrapper if it has one."""
    import torch

    if function_name(op.op):
        return print_call(op.op, args, kwargs)
    seen = []

    def record(*call: Any) -> Any:
        result = call[0](*call[1], **call[2])
        if tensors_in(result):
            seen.append(call)
        return result

    with contextlib.suppress(AttributeError):
        named = attrgetter(op.name)(torch)
        # This wrapper only seeds the call, which is slow and would hide that it is random.
        if "wrapper_set_seed" in op.op.__code__.co_names:
            return print_call(named, args, kwargs)
    with intercepted(record):
        op.op(*args, **kwargs)
    if len(seen) == 1:
        return print_call(*seen[0])
    return print_call(attrgetter(op.name)(torch), args, kwargs)


def _calls(op: Any, dtype: str) -> Iterator[Printed]:
    """Yield the samples that are small and can be printed."""
    import torch

    # Some entries fail part of the way through their samples.
    with contextlib.suppress(Exception):
        samples = op.sample_inputs_func(op, "cpu", getattr(torch, dtype), False)
        for sample in islice(samples, _MOST_READ):
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            is_small = all(t.numel() <= _MOST_ELEMENTS for t in tensors_in([args, kwargs]))
            # Attention is random only with dropout, and is too important to lose for that.
            if is_small and not kwargs.get("dropout_p"):
                with contextlib.suppress(Exception):
                    yield _printed(op, args, kwargs)


def _varied(calls: Iterator[Printed]) -> list[Printed]:
    """Drop duplicates, and order the rest so that each form and rank comes before any repeats."""
    distinct = {(c.expression, *[(t.dtype, t.shape) for t in c.tensors]): c for c in calls}
    shuffled = random.Random(0).sample(list(distinct.values()), len(distinct))
    forms: dict[str, dict[tuple[int, ...], list[Printed]]] = {}
    for call in shuffled:
        ranks = forms.setdefault(_NUMBER.sub("0", call.expression), {})
        ranks.setdefault(tuple(tensor.ndim for tensor in call.tensors), []).append(call)
    return _in_turn([_in_turn(list(ranks.values())) for ranks in forms.values()])


def _in_turn(groups: list[list[Printed]]) -> list[Printed]:
    return [call for row in zip_longest(*groups) for call in row if call]


def _checked(call: Printed, dtype: str) -> Sample | None:
    """Return the call as a sample, if its expression runs on its stored data."""
    import torch

    state = torch.get_rng_state()
    try:
        tensors = tuple(map(stored, call.tensors))
        result = evaluate(call.expression, [rebuilt(tensor) for tensor in tensors])
    except Exception:
        return None
    if not torch.equal(state, torch.get_rng_state()):
        raise _Random
    is_plain = all(map(is_dense, tensors_in(result)))
    return Sample(call.expression, tensors, dtype) if is_plain else None


def _from_op_db(name: str) -> Entry | None:
    import torch

    op = _op_db()[name]
    dtypes = sorted(map(dtype_name, op.supported_dtypes("cpu")))
    sampled = [d for d in _SAMPLED if d in dtypes] or [d for d in DTYPES if d in dtypes][:1]
    samples: dict[tuple[Any, ...], Sample] = {}
    functions: Counter[str] = Counter()
    for dtype in sampled:
        _seed()
        enough = len(samples) + _MOST_KEPT
        for call in _varied(_calls(op, dtype)):
            if len(samples) < enough and (sample := _checked(call, dtype)):
                samples.setdefault((sample.expression, *[t[:2] for t in sample.tensors]), sample)
                functions[call.function] += 1
    if not samples:
        return None
    in_place = getattr(op.inplace_variant, "__name__", "")
    return Entry(
        name,
        functions.most_common(1)[0][0],
        dtypes=tuple(dtypes),
        backward_dtypes=tuple(sorted(map(dtype_name, op.supported_backward_dtypes("cpu")))),
        has_out=bool(op.supports_out),
        in_place=in_place if in_place.endswith("_") and hasattr(torch.Tensor, in_place) else "",
        samples=tuple(samples.values()),
    )


def entry(name: str) -> Entry | None:
    """Harvest one of `names()`. Return nothing if it is random, or no sample prints and runs."""
    with warnings.catch_warnings(), contextlib.suppress(_Random):
        warnings.simplefilter("ignore")
        _seed()
        return foreach.entry(name) if name.startswith(foreach.PREFIX) else _from_op_db(name)
    return None
