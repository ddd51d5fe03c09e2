"""A differential fuzzer for deep-learning compilers. The README names the public API."""

import os

# ONNX Runtime's wheels upload telemetry unless this is set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
