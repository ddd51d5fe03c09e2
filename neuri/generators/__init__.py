"""Growing random valid graphs, with their inputs and reference values."""
