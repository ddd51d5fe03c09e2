"""A Graph to and from ONNX."""
