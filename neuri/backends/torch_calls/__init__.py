"""Recording PyTorch's calls as plain data: those of `op_db`, and those of a user's function.

It may run in a compiler's own environment, so it needs only NumPy and PyTorch.
"""

from neuri.backends.torch_calls.tracing import trace

__all__ = ["trace"]
