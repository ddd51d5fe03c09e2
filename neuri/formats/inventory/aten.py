"""The roles and attributes of ATen operators, for both of PyTorch's formats."""

from collections.abc import Mapping
from typing import Any

from neuri.formats.inventory.entries import NO_OP, TRAINING

_NO_OPS = ("alias", "clone", "contiguous", "detach", "lift_fresh_copy")
_WINDOWS = {"stride": "strides", "dilation": "dilations", "kernel_size": "kernel_shape"}
_SCALARS = {"eps": "epsilon", "negative_slope": "alpha", "approximate": "approximate"}


def role_of(operator: str, is_training: Any) -> str:
    name = operator.partition("::")[2].rstrip("_")
    if "dropout" in name:
        return NO_OP if is_training is False else TRAINING
    if name.endswith(("_backward", "_loss")):
        return TRAINING
    return NO_OP if name in _NO_OPS or name.startswith("_assert") else ""


def onnx_attributes(operator: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the named arguments that have an equivalent ONNX attribute."""
    attrs = {new: arguments[old] for old, new in _SCALARS.items() if old in arguments}
    if "conv" in operator or "pool" in operator:
        attrs |= {new: tuple(arguments[old]) for old, new in _WINDOWS.items() if arguments.get(old)}
        if isinstance(padding := arguments.get("padding"), list):
            attrs["pads"] = tuple(padding) * 2
    elif isinstance(axes := arguments.get("dims", arguments.get("dim")), list):
        attrs["perm" if "permute" in operator else "axes"] = tuple(axes)
    elif isinstance(axes, int):
        attrs["axis"] = axes
    return attrs | ({"keepdims": int(arguments["keepdim"])} if "keepdim" in arguments else {})
