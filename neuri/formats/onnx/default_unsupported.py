"""What a model leaves out when it is meant for no back end in particular.

ONNX allows these uses, but its most common runtime has no kernel for them, and a first model that
cannot run helps nobody. The list is fixed, so that such a model depends on no cache.
"""

from neuri.abstract.dtypes import BF16, BOOL, F16, F64, I8, I16, I32, I64, U8, U16, U32, U64
from neuri.abstract.usage import Usage
from neuri.ops import CATALOGUE, select

# It has few kernels for these, so they are left out altogether.
_RARE = (BF16, U16, U32, U64)
_NO_KERNEL = {
    F64: "Acos Acosh Asin Asinh Atan Atanh AveragePool Conv Cosh Elu Erf Gelu GlobalAveragePool "
    "GlobalMaxPool HardSigmoid HardSwish LeakyRelu Mean Mish PRelu Resize Selu Sinh Softplus "
    "Softsign Tan ThresholdedRelu ConvTranspose GlobalLpPool Hardmax InstanceNormalization LpPool "
    "LRN RNN GRU LSTM Col2Im MaxUnpool NonZero",
    F16: "BlackmanWindow HammingWindow HannWindow",
    I8: "Col2Im EyeLike NonZero SplitToSequence TopK Trilu",
    U8: "Col2Im EyeLike SplitToSequence TopK Trilu Unique",
    I16: "ArgMax ArgMin CenterCropPad Clip DepthToSpace EyeLike If Loop Max Min Pad Relu "
    "SpaceToDepth TopK Trilu Where Col2Im NonZero Scan SplitToSequence Unique",
    I32: "Col2Im DepthToSpace Gemm OneHot PRelu SpaceToDepth Unique",
    I64: "Col2Im DepthToSpace Gemm PRelu Relu SpaceToDepth",
    BOOL: "DepthToSpace EyeLike SpaceToDepth Unique Where",
}


_REDUCTIONS = [f"reduction={name}" for name in ("add", "mul", "min", "max")]
_QUANTISED = ("QLinearConv", "QLinearMatMul")
_TRAITS = [
    ("EyeLike", None, [f"{dtype} result" for dtype in (F16, I8, I16, U8, BOOL, *_RARE)]),
    ("OneHot", None, [f"{dtype} values" for dtype in (F64, I8, I16, I32, U8, *_RARE)]),
    ("BatchNorm", None, ["mixed dtypes"]),
    ("LRN", None, ["even size"]),
    ("ScatterElements", F16, _REDUCTIONS),
    ("ScatterND", F16, _REDUCTIONS),
    *[(name, None, ["batch first"]) for name in ("RNN", "GRU", "LSTM")],
    ("Pow", None, [f"{dtype} exponent" for dtype in _RARE]),
    ("DequantizeLinear", None, [f"{BF16} result"]),
    ("MatMulInteger", None, ["zero point per row"]),
    ("QLinearMatMul", None, ["scale per row"]),
    *[(name, U8, ["int8 result"]) for name in _QUANTISED],
    *[(name, I8, ["uint8 weights", "uint8 result"]) for name in _QUANTISED],
]


def _resizes() -> list[Usage]:
    linear, cubic = "mode=linear", "mode=cubic"
    uses = [(1, [linear]), (1, [cubic]), (3, [cubic]), (5, [cubic])] + [
        (rank, [mode, f"resizes axis {axis}"])
        for rank in (4, 5)
        for mode in (linear, cubic)
        for axis in (0, 1)
    ]
    return [Usage("core.Resize", None, rank, frozenset(traits)) for rank, traits in uses]


def unportable() -> tuple[Usage, ...]:
    kernels = [
        Usage(op.name, dtype) for dtype, names in _NO_KERNEL.items() for op in select(names.split())
    ]
    kernels += [Usage(name, dtype) for name in CATALOGUE for dtype in _RARE]
    convolutions = [
        Usage(op.name, traits=frozenset({"dilated", f"auto_pad=SAME_{side}"}))
        for op in select(["Conv", "ConvInteger", "QLinearConv"])
        for side in ("UPPER", "LOWER")
    ]
    traits = [
        Usage(f"core.{name}", dtype, traits=frozenset({trait}))
        for name, dtype, listed in _TRAITS
        for trait in listed
    ]
    ranks = [Usage("core.LRN", rank=rank) for rank in (3, 5)]
    ranks += [Usage("core.GridSample", rank=3)]
    ranks += [Usage("core.GridSample", rank=5, traits=frozenset({"mode=cubic"}))]
    return (*kernels, *convolutions, *traits, *ranks, *_resizes())
