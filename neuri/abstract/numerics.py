"""How a back end's arithmetic may differ from the catalogue's, by its own or its format's word."""

from typing import NamedTuple

from neuri.abstract.dtypes import DType


class Accuracy(NamedTuple):
    """A result may be off by `relative * |result| + absolute`."""

    relative: float
    absolute: float


class Numerics(NamedTuple):
    # By dtype, the narrower one that it is computed in.
    computes_in: tuple[tuple[DType, DType], ...] = ()
    # By the name of an operator's record.
    accuracy: tuple[tuple[str, Accuracy], ...] = ()
    # Whether unsigned arithmetic must wrap around.
    wraps: bool = True
    # Whether a convolution may go through an FFT or Winograd's transform, as in cuDNN.
    transforms_convolutions: bool = False


AS_DECLARED = Numerics()
