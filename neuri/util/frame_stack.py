"""Giving Python's call stack room to grow without system calls.

CPython keeps frames in 16 kB blocks, and unmaps a block as soon as it is empty. A compiler that
recurses to and fro across a block's edge so maps and unmaps memory thousands of times a second,
which is a sixth of the time that torch.compile spends in Python.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
# A block's size is a power of two. A frame of just over 512 kB so leaves almost 512 kB free.
_SLOTS = 1 << 16


def call_with_room(function: Callable[[], T]) -> T:
    """Call a function above a large frame, whose block has room for all the frames of the call."""
    return function()


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_SLOTS)
