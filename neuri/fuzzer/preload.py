"""The fork server imports this, so that no new child has to fill the generator's caches again."""

import numpy.ma
import numpy.random  # noqa: F401

from neuri.abstract.onnx_schema import OPSETS
from neuri.ops import CATALOGUE

for _op in CATALOGUE.values():
    for _opset in OPSETS:
        _op.schema(_opset)
