"""Convolutions with kernels of at least 4 by 4, which take other code paths than 3 by 3 does."""

from neuri.abstract.extension import patch_requires


@patch_requires("global", "core.NCHWConv2d")
def large_kernels(self, _):
    return [self.kernel_h_size > 3, self.kernel_w_size > 3]
