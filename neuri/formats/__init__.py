"""A Graph as ONNX, as JSON and as a picture, and the files that hold a test."""
