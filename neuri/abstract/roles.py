"""How attributes refer to axes, so that the reducer can edit them."""

from enum import Enum, auto


class Role(Enum):
    AXIS = auto()
    AXES = auto()
    PERMUTATION = auto()
    # The result's shape.
    SHAPE = auto()
    # One entry for each axis. This and the next two may hold several such runs, as `pads` does.
    PER_AXIS = auto()
    # One for each axis in the AXES attribute, or for every axis if that is omitted.
    PER_LISTED_AXIS = auto()
    # One for each axis after the batch and the channel.
    PER_SPATIAL_AXIS = auto()


# By ONNX's naming conventions. `Op.role_overrides` holds the exceptions.
DEFAULT_ROLES = {
    "axis": Role.AXIS,
    "axes": Role.AXES,
    "perm": Role.PERMUTATION,
    "shape": Role.SHAPE,
    **dict.fromkeys(("repeats", "roi"), Role.PER_AXIS),
    **dict.fromkeys(("starts", "ends", "steps", "scales", "sizes"), Role.PER_LISTED_AXIS),
    **dict.fromkeys(
        ("kernel_shape", "strides", "dilations", "pads", "output_padding", "output_shape"),
        Role.PER_SPATIAL_AXIS,
    ),
}
