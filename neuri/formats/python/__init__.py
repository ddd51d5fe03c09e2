"""A Graph as PyTorch or TensorFlow source."""
