"""What the torch.compile back end knows of Inductor's settings, caches and C++ builds."""
