"""A back end in another Python environment (`backend.python`)."""
