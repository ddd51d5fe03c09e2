"""What ONNX's own definitions allow of an operator at each opset."""

from functools import cache
from typing import NamedTuple

from onnx import TensorProto, defs, helper

from neuri.abstract.dtypes import ALL, BF16, DType

# The opsets that are generated. The records have been checked against none later than 29.
OPSETS = tuple(range(11, min(defs.onnx_opset_version(), 29) + 1))
ELEMENT_TYPES = {
    dtype: TensorProto.BFLOAT16 if dtype is BF16 else helper.np_dtype_to_tensor_dtype(dtype.numpy)
    for dtype in ALL
}
# The domains of ONNX Runtime's own operators, of ONNX-ML, and of a model's own functions.
MICROSOFT, MACHINE_LEARNING, LOCAL = "com.microsoft", "ai.onnx.ml", "local"
DOMAIN_VERSIONS = {MICROSOFT: 1, MACHINE_LEARNING: 4, LOCAL: 1}
_NAMED = {
    f"tensor({TensorProto.DataType.Name(number).lower()})": dtype
    for dtype, number in ELEMENT_TYPES.items()
}


class Schema(NamedTuple):
    # The opset in which the operator last changed.
    version: int
    attrs: frozenset[str]
    # The dtypes of each input and output. The last of each repeats if it is variadic.
    inputs: tuple[frozenset[DType], ...]
    outputs: tuple[frozenset[DType], ...]
    # The type variable of each input, and the greatest number of inputs.
    variables: tuple[str, ...]
    most: int


@cache
def schema(onnx_type: str, opset: int) -> Schema | None:
    try:
        found = defs.get_schema(onnx_type, opset)
    except defs.SchemaError:
        return None
    groups = {group.type_param_str: group.allowed_type_strs for group in found.type_constraints}

    def dtypes(slot: defs.OpSchema.FormalParameter) -> frozenset[DType]:
        names = groups.get(slot.type_str, [slot.type_str])
        return frozenset(_NAMED[name] for name in names if name in _NAMED)

    inputs, outputs = tuple(map(dtypes, found.inputs)), tuple(map(dtypes, found.outputs))
    variables = tuple(slot.type_str if slot.is_homogeneous else "" for slot in found.inputs)
    attrs = frozenset(found.attributes)
    return Schema(found.since_version, attrs, inputs, outputs, variables, found.max_input)


@cache
def ir_version(opset: int) -> int:
    """Return the opset's IR version, but at least 10, which ONNX Runtime 1.19 and later accept."""
    return max(helper.find_min_ir_version_for([helper.make_opsetid("", opset)], True), 10)
