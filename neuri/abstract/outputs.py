"""What a run returns. A compiler's own environment imports this, so it needs no package."""

# How a run returns bfloat16, which NumPy lacks: as float32 in a field of that name.
BFLOAT16 = [("bfloat16", "float32")]
AFTERWARDS = " after the call"
GRADIENT = "grad_"
