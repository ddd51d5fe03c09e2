"""Running PyTorch programs, as they are and in the variants that the eager oracle needs."""
