"""Calls that were recorded from PyTorch, as plain data.

A compiler's own environment imports this, so it needs no package. `neuri.abstract.expression`
describes the expressions.
"""

from __future__ import annotations

from typing import NamedTuple


class SampleTensor(NamedTuple):
    # As NumPy and PyTorch name it: `float32`, `bfloat16`, `complex64`, `bool`.
    dtype: str
    shape: tuple[int, ...]
    # Little-endian and row-major, with bfloat16 as float32.
    data: bytes


class Sample(NamedTuple):
    """One valid call. `_0`, `_1` and so on in the expression are its tensors."""

    expression: str
    tensors: tuple[SampleTensor, ...]
    # The dtype that the sample was asked for.
    dtype: str


class Entry(NamedTuple):
    """One operator of PyTorch's `op_db`, or one variant of it."""

    # Its name there, such as `nn.functional.pad.reflect`.
    name: str
    # What its samples call, such as `torch.nn.functional.pad` or `torch.Tensor.view`.
    function: str
    # Those that it has on the CPU, and those of them that it has a gradient in.
    dtypes: tuple[str, ...]
    backward_dtypes: tuple[str, ...]
    has_out: bool
    # The method of Tensor that is its in-place form, such as `add_`, or nothing.
    in_place: str
    samples: tuple[Sample, ...]


class TracedCall(NamedTuple):
    """One call that a function made. `_0`, `_1` and so on in the expression are its operands."""

    function: str
    expression: str
    operands: tuple[str, ...]
    # A name for each tensor that it returned. `x[i] = y` has one, which is `x` afterwards.
    results: tuple[str, ...]


class Trace(NamedTuple):
    """A user's function as straight-line calls, from the last time that it was called."""

    # The tensors that it starts from: arguments, parameters and captured tensors.
    inputs: dict[str, SampleTensor]
    # Further data, for `arguments`.
    constants: dict[str, SampleTensor]
    # For each time that it was called, an expression over those names for each input that is not
    # simply a contiguous tensor of its own data. In it a name is a contiguous tensor of the data,
    # made afresh for each call and shared within it.
    arguments: tuple[dict[str, str], ...]
    calls: tuple[TracedCall, ...]
    outputs: tuple[str, ...]
