"""Making one call of a program, differentiating it and copying its results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from neuri.abstract.program_result import CallResult
from neuri.backends.torch_programs.dispatch import Handler, intercept
from neuri.backends.torch_programs.tensors import (
    Tensor,
    flatten,
    share_storage,
    snapshot,
    tensors_in,
)

_RESULT_TYPES = (torch.Tensor, int, float, complex, np.number, np.bool_)


def record_call(
    fn: Any,
    arguments: tuple[Any, ...],
    handlers: Sequence[Handler],
    read: Callable[[Tensor], Tensor],
) -> CallResult:
    """Call `fn` under the handlers. `read` gives the tensor to record for each result."""
    inputs = tensors_in(arguments)
    leaves = {}
    if any(tensor.requires_grad for tensor in inputs):
        parameters = fn.parameters() if isinstance(fn, torch.nn.Module) else ()
        leaves = {at: x for at, x in enumerate([*inputs, *parameters]) if x.requires_grad}
    histories = {at: leaf.grad_fn for at, leaf in leaves.items()}

    with intercept(handlers):
        returned = fn(*arguments)
    outputs: list[Any] = [leaf for leaf in flatten(returned) if isinstance(leaf, _RESULT_TYPES)]
    tensors = {at: y for at, y in enumerate(outputs) if isinstance(y, torch.Tensor)}
    result = CallResult(
        [snapshot(read(y)) if at in tensors else _number(y) for at, y in enumerate(outputs)],
        [snapshot(read(x)) for x in inputs],
        {},
        frozenset(
            (output, at)
            for output, y in tensors.items()
            for at, x in enumerate(inputs)
            if share_storage(y, x)
        ),
    )
    # An argument that was written to is a new node, which only eager mode links to the outputs.
    leaves = {at: leaf for at, leaf in leaves.items() if leaf.grad_fn is histories[at]}
    if not leaves:
        return result
    roots = {at: y for at, y in tensors.items() if y.requires_grad}
    gradients = _gradients(list(roots.values()), list(leaves.values()), handlers)
    return result._replace(
        gradients={at: snapshot(read(grad)) for at, grad in zip(leaves, gradients, strict=True)},
        differentiated=frozenset(roots),
    )


def _number(value: Any) -> Any:
    array = np.array(value)
    return array.astype(np.float64) if array.dtype == object else array


def _gradients(
    outputs: list[Tensor], leaves: list[Tensor], handlers: Sequence[Handler]
) -> list[Tensor]:
    gradients = [None] * len(leaves)
    if outputs:
        weights = [torch.linspace(-1, 2, y.numel()).reshape(y.shape).to(y) for y in outputs]
        with intercept(handlers):
            gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    return [
        torch.zeros_like(leaf) if gradient is None else gradient
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]
