"""Reading what TVM's virtual machine returns. A reproducer takes this function's text as it is."""

from typing import Any

import numpy as np


def as_array(y: "Any", declared: "Any") -> "Any":
    # A shape or a number comes with no dtype, so the function's type must tell.
    dtype = str(getattr(declared, "dtype", "int64"))
    return y.numpy() if hasattr(y, "numpy") else np.array(y, dtype)
