"""Programs: PyTorch functions that are made of recorded calls."""
