"""Sibling operators: those that compilers usually implement with one piece of code."""

import re

# By family. Each is an expression for an ONNX type, or for the last part of a PyTorch name.
_FAMILIES = {
    "pooling": r"(Max|Average|Lp)Pool|(max|avg|lp)_pool\dd(_with_indices)?",
    "global pooling": r"Global\w+Pool|adaptive_(max|avg)_pool\dd(_with_indices)?",
    "reduction": r"Reduce\w+",
    "index of an extreme": r"Arg(Max|Min)|arg(max|min)",
    "extreme": r"a?(min|max)|aminmax",
    "variance": r"(var|std)(_mean)?",
    "variadic": r"Max|Min|Sum|Mean",
    "cumulative": r"Cum(Sum|Prod)|cum(sum|prod|max|min)",
    "softmax": r"(Log)?Softmax|(log_)?softm(ax|in)",
    "layer normalisation": r"(Layer|RMS)Normalization",
    "convolution": r"conv\dd",
    "transposed convolution": r"conv_transpose\dd",
    "padding": r"(CenterCrop)?Pad",
    "quantisation": r"(Quantize|Dequantize)Linear",
    "rounding": r"Floor|Ceil|Round",
    "trigonometry": r"Sin|Cos|Tan",
    "inverse trigonometry": r"Asin|Acos|Atan",
    "hyperbolic": r"Sinh|Cosh|Tanh",
    "inverse hyperbolic": r"Asinh|Acosh|Atanh",
    "comparison": r"(Greater|Less)(OrEqual)?|Equal|[gl][te]|eq|ne",
    "logic": r"And|Or|Xor|logical_(and|or|xor)",
    "bitwise": r"Bitwise(And|Or|Xor)|bitwise_(and|or|xor)",
    "space and depth": r"DepthToSpace|SpaceToDepth|pixel_(un)?shuffle",
    "indexed write": r"__setitem|index_put",
    "write to a view": r"(select|slice|diagonal|as_strided)_scatter",
    "pseudo-inverse": r"pinv(erse)?",
    "evenly spaced": r"(lin|log)space",
}
# These share code less often, so two of their failures are alike only if they need the same thing.
_LOOSE_FAMILIES = {
    "activation": r"(Leaky|Thresholded|P)?Relu|[SC]elu|Elu|Gelu|Mish|Shrink|Soft(plus|sign)"
    r"|(Hard)?(Sigmoid|Swish)",
    "arithmetic": r"Add|Sub|Mul|Div",
    "loss": r"\w+_loss",
    "foreach": r"_foreach_\w+",
}


def family(kind: str, loosely: bool = False) -> str:
    """Return the family of an ONNX type or a PyTorch function, or else its own short name."""
    name = kind.rpartition(".")[2].rstrip("_")
    families = _FAMILIES | _LOOSE_FAMILIES if loosely else _FAMILIES
    return next((each for each, names in families.items() if re.fullmatch(names, name)), name)
