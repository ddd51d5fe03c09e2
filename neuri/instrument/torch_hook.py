"""Instrumenting PyTorch through its dispatcher, which lies below autograd."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from neuri.formats.inventory.operator_names import onnx_type
from neuri.instrument.core import Context, Tensor, announce, run_with_hooks

# These have their bias first.
_BIAS_FIRST = ("aten::addmm", "aten::baddbmm")


def _places(leaves: list[Any]) -> list[int]:
    return [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]


def _described(tensor: Any) -> Tensor:
    base = tensor if tensor._base is None else tensor._base
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Tensor(dtype, tuple(tensor.shape), isinstance(base, torch.nn.Parameter))


class _Call:
    def __init__(self, function: Any, arguments: Any, options: Any) -> None:
        self._function, self.name = function, function._schema.name
        self._leaves, self._tree = tree_flatten((arguments, options))
        self._places = _places(self._leaves)
        if self.name in _BIAS_FIRST:
            self._places = [*self._places[1:], self._places[0]]
        self.operands = [self._leaves[index] for index in self._places]
        names = [argument.name for argument in function._schema.arguments]
        named = dict(zip(names, arguments, strict=False)) | options
        self.attrs = {key: v for key, v in named.items() if not _places(tree_flatten(v)[0])}
        self._returned: Any = None

    def to_numpy(self, tensor: Any) -> Any:
        tensor = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
        return tensor.numpy(force=True)

    def from_numpy(self, data: Any, like: Any) -> Any:
        tensor = torch.from_numpy(data.copy())
        if like is None:
            first = self.operands[0] if self.operands else tensor
            is_alike = first.is_floating_point() and tensor.is_floating_point()
            return tensor.to(first if is_alike else first.device)
        # A view that follows may rely on the layout in memory.
        is_fitting = tensor.shape == like.shape
        return torch.empty_like(like).copy_(tensor) if is_fitting else tensor.to(like)

    def run(self, operands: list[Any]) -> list[Any]:
        leaves = list(self._leaves)
        for index, tensor in zip(self._places, operands, strict=True):
            leaves[index] = tensor
        arguments, options = tree_unflatten(leaves, self._tree)
        self._returned = tree_flatten(self._function(*arguments, **options))
        results, _ = self._returned
        return [results[index] for index in _places(results)]

    def packed(self, results: list[Any]) -> Any:
        """Pack the results as the operator does. An in-place one returns its own operand."""
        returns = self._function._schema.returns
        if len(returns) == 1 and returns[0].alias_info and returns[0].alias_info.is_write:
            target = self.operands[0 if self.name.endswith("_") else -1]
            return target if results[0] is target else target.copy_(results[0])
        if self._returned is None:
            is_one = len(returns) == 1 and not isinstance(returns[0].type, torch.ListType)
            return results[0] if is_one else tuple(results)
        leaves, tree = self._returned
        for index, tensor in zip(_places(leaves), results, strict=True):
            leaves[index] = tensor
        return tree_unflatten(leaves, tree)


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        # Decompose operators such as `linear`, which only inference mode passes on whole.
        with self:
            parts = function.decompose(*arguments, **(options or {}))
        if parts is not NotImplemented:
            return parts
        call = _Call(function, arguments, options or {})
        kind = "ConvTranspose" if call.attrs.get("transposed") else onnx_type(call.name)
        context = Context(
            call.name if call.name.endswith("_backward") else kind or call.name,
            call.name,
            "torch",
            tuple(map(_described, call.operands)),
            call.attrs,
            backward=torch._C._current_autograd_node() is not None,
        )
        if not announce(context):
            return function(*arguments, **(options or {}))
        return call.packed(run_with_hooks(context, call.operands, call))
